"""Triton's inference requests as the engine's. Errors start with Triton's words."""

import re
from typing import Any

from tritonclient.grpc.service_pb2 import ModelInferRequest

from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Parameters, Request
from tercet.scheduler.tensors import LARGE, Data, Tensor, portion
from tercet.server.extensions.options import REGION, TensorOptions
from tercet.server.grpc import contents

_EMPTY_FINAL = "triton_enable_empty_final_response"
_RAW_TAG: int = ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER << 3 | 2
_FIELD = re.compile(rb"(?s)(.)([\x80-\xff]{0,4}[\x00-\x7f])")  # A tag, and a length as a varint.
_INTEGER = re.compile(r"-?[0-9]{1,18}")
# A message can hold millions of entries at two bytes each, and here each would become an object.
_MAX_ENTRIES = 4096


class Decoded:
    """A `ModelInferRequest`. Even a wrong one has its id, to go with its error on a stream."""

    __slots__ = (
        "_request",
        "id",
        "model_name",
        "model_version",
        "options",
        "size",
        "wants_empty_final",
    )

    def __init__(self, payload: Data) -> None:
        rest, raw = _without_raw_contents(payload) if len(payload) >= LARGE else (payload, [])
        message = ModelInferRequest.FromString(rest)
        self.id: str = message.id
        self.model_name: str = message.model_name
        self.model_version: str = message.model_version
        self.size = len(payload)
        self.wants_empty_final = False
        self.options: TensorOptions | None = None
        self._request: Request | str
        try:
            parameters = _parameters(message) if message.parameters else {}
            self.wants_empty_final = parameters.pop(_EMPTY_FINAL, False) is True
            self._request = Request(
                self._inputs(message, raw), self._outputs(message), self.id, parameters
            )
        except InferenceError as error:
            self._request = error.message

    def request(self) -> Request:
        """Raises `InferenceError`."""
        if isinstance(self._request, str):
            raise InferenceError(self._request)
        return self._request

    def _inputs(self, message: Any, raw: list[Data]) -> list[Tensor]:
        raw, tensors = raw or message.raw_input_contents[:_MAX_ENTRIES], []
        unread = iter(raw)
        for given in _entries(message.inputs, "inputs"):
            name, datatype = given.name, given.datatype
            data: Data | None
            is_shared = REGION in given.parameters
            if given.HasField("contents"):
                where = f"'{name}' for model '{message.model_name}'"
                if raw or is_shared:
                    other = "shared memory" if is_shared else "raw_input_contents"
                    raise InferenceError(
                        f"contents field must not be specified when using {other} for {where}"
                    )
                data = contents.pack(given.contents, datatype, f"input tensor {where}")
            elif is_shared:
                self.options = self.options or TensorOptions()
                self.options.note_input(name, _parameters(given))
                data = b""
            elif (data := next(unread, None)) is None:
                raise InferenceError(
                    f"unable to find data for input tensor '{name}' for model "
                    f"'{message.model_name}' in request."
                )
            shape = tuple(_entries(given.shape, "dimensions in a shape")[:])
            tensors.append(Tensor(name, datatype, shape, data))
        return tensors

    def _outputs(self, message: Any) -> tuple[str, ...]:
        names: dict[str, None] = {}
        for output in _entries(message.outputs, "outputs"):
            if output.parameters:
                self.options = self.options or TensorOptions()
                self.options.note_output(output.name, _parameters(output))
            names[output.name] = None
        return tuple(names)


def parse_version(text: str) -> int | None:
    """Raises `InferenceError`."""
    if not text:
        return None
    if not _INTEGER.fullmatch(text):
        problem = f"failed to get model version from specified version string '{text}',"
    elif (version := int(text)) < 0:
        problem = f"invalid model version specified '{text}' ,"
    else:
        return version
    raise InferenceError(f"{problem} version should be an integral value > 0")


def _without_raw_contents(payload: Data) -> tuple[Data, list[Data]]:
    """Take tensors out as views, which protobuf would copy twice. Anything odd is left to it."""
    others: list[Data] = []
    raw: list[Data] = []
    end = 0
    while end < len(payload):
        found = _FIELD.match(payload, end)
        if not found or found[1][0] & 0x87 != 2 or len(others) + len(raw) > _MAX_ENTRIES:
            return payload, []
        start, tag = found.end(), found[1][0]
        end = start + sum((byte & 0x7F) << 7 * place for place, byte in enumerate(found[2]))
        if tag == _RAW_TAG and end <= len(payload):
            raw.append(portion(payload, start, end))
        else:
            others.append(memoryview(payload)[found.start() : end])
    return (b"".join(others), raw) if raw else (payload, [])


def _parameters(message: Any) -> Parameters:
    parameters = {}
    for name in _entries(message.parameters, "parameters"):
        parameter = message.parameters[name]
        kind = parameter.WhichOneof("parameter_choice")
        if kind is None or (name == _EMPTY_FINAL and kind != "bool_param"):
            expected = "bool_param" if name == _EMPTY_FINAL else "a value"
            raise InferenceError(f"invalid value type for '{name}' parameter, expected {expected}.")
        parameters[name] = getattr(parameter, kind)
    return parameters


def _entries(field: Any, what: str) -> Any:
    if len(field) > _MAX_ENTRIES:
        raise InferenceError(f"the request has {len(field)} {what}; the limit is {_MAX_ENTRIES}")
    return field
