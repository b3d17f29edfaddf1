"""Decodes Triton's inference requests into the engine's. Errors start with Triton's words."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from tritonclient.grpc.service_pb2 import ModelInferRequest

from tercet.scheduler.conversions import check_cancelled
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Parameters, Request
from tercet.scheduler.tensors import LARGE, Data, Tensor, joined
from tercet.server.extensions.options import REGION, TensorOptions
from tercet.server.grpc import contents
from tercet.server.grpc.transport.limits import MAX_DESCRIPTION, MAX_FIELDS
from tercet.server.grpc.transport.status import RpcError
from tercet.server.grpc.wire import Splitter

_EMPTY_FINAL = "triton_enable_empty_final_response"
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_MAX_ENTRIES = 4096
_SHOWN_NAME = 256
_BULK = (
    ModelInferRequest.DESCRIPTOR.fields_by_name["raw_input_contents"],
    ModelInferRequest.InferInputTensor.DESCRIPTOR.fields_by_name["contents"],
)
# A request within these takes a few milliseconds at most to decode.
_SHORT_FIELDS = 256
_SHORT_UNCOUNTED = 16 << 10  # The fields in this many bytes need no counting.
_SHORT_DESCRIPTION = 256 << 10
_USUAL_DESCRIPTION = 1024
_SHORT_COPY = 1 << 20
_INPUT_EFFORT = 1024


def decode_if_short(payload: Data) -> "Decoded | None":
    """Decode a request, or return None if that needs a thread. Raises `DecodeError`."""
    size = len(payload)
    if size < LARGE:
        message = ModelInferRequest.FromString(payload)
        raw = message.raw_input_contents[:_MAX_ENTRIES]
        if raw and size - sum(map(len, raw)) <= _USUAL_DESCRIPTION:
            return _decode_usual(message, raw, size)
        if size <= 4 * _SHORT_FIELDS or (
            len(message.inputs) <= _SHORT_FIELDS and size - sum(map(len, raw)) <= _SHORT_UNCOUNTED
        ):
            return Decoded(message, raw, size)
    splitter = Splitter(_BULK, _SHORT_FIELDS, _SHORT_DESCRIPTION)
    try:
        message = splitter.parse(ModelInferRequest, payload)
    except RpcError:
        return None
    raw = [splitter.views[key] for key in message.raw_input_contents]
    if size > _SHORT_COPY and _must_copy(raw[: len(message.inputs)], size):
        return None
    return Decoded(message, raw, size, splitter.views)


def decode(payload: Data) -> "Decoded":
    """Decode a request of any size. Raises `DecodeError` or `RpcError`."""
    splitter = Splitter(_BULK, MAX_FIELDS, MAX_DESCRIPTION)
    message = splitter.parse(ModelInferRequest, payload)
    raw = [splitter.views[key] for key in message.raw_input_contents]
    return Decoded(message, raw, len(payload), splitter.views)


def _decode_usual(message: Any, raw: list[bytes], size: int) -> "Decoded":
    """A client's requests mostly differ only in their ids and data, so the rest is decoded once."""
    if request_id := message.id:
        message.ClearField("id")
    message.ClearField("raw_input_contents")
    if layout := _layout(message.SerializeToString(), len(raw)):
        template, columns, outputs, parameters = layout
        request = Request([*map(Tensor, *columns, raw)], outputs, request_id, parameters.copy())
        return template.with_request(request, size)
    message.id = request_id
    return Decoded(message, raw, size)


@lru_cache(256)
def _layout(
    description: bytes, count: int
) -> "tuple[Decoded, list[tuple[Any, ...]], tuple[str, ...], Parameters] | None":
    """Decode a request without its data, unless it is wrong or has more than plain tensors."""
    template = Decoded(ModelInferRequest.FromString(description), [b""] * count, 0)
    try:
        request = template.take_request()
    except InferenceError:
        return None
    if template.options is not None or not request.inputs:
        return None
    columns = zip(*((t.name, t.datatype, t.shape) for t in request.inputs), strict=True)
    return template, list(columns), request.outputs, request.parameters


class _Typed(NamedTuple):
    """An input whose contents are still encoded."""

    position: int
    messages: list[memoryview]
    where: str
    most: int


class Decoded:
    """A `ModelInferRequest`. Even a wrong one has its id, to go with its error on a stream."""

    def __init__(
        self,
        message: Any,
        raw: Sequence[Data],
        size: int,
        views: dict[bytes, memoryview] | None = None,
    ) -> None:
        """`views` are those of the `Splitter` that parsed the message, if one did."""
        self.id: str = message.id
        self.model_name: str = message.model_name
        self.model_version: str = message.model_version
        self.size = size
        self.growth: int | None = None  # It bounds what `take_request` allocates, if that is slow.
        self.wants_empty_final = False
        self.options: TensorOptions | None = None
        self._typed: list[_Typed] = []
        self._request: Request | str
        try:
            parameters = _parameters(message) if message.parameters else {}
            self.wants_empty_final = parameters.pop(_EMPTY_FINAL, False) is True
            self._request = Request(
                self._inputs(message, raw, views), self._outputs(message), self.id, parameters
            )
        except InferenceError as error:
            self._request, self._typed, self.growth = error.message, [], None

    def with_request(self, request: Request, size: int) -> "Decoded":
        other = Decoded.__new__(Decoded)
        other.id, other.model_name, other.model_version = (
            request.id,
            self.model_name,
            self.model_version,
        )
        other.size, other.growth = size, None
        other.wants_empty_final, other.options = self.wants_empty_final, None
        other._typed, other._request = [], request
        return other

    def take_request(self) -> Request:
        """Return the request, and keep none of it. Raises `InferenceError` or `DecodeError`."""
        request, typed = self._request, self._typed
        self._request, self._typed = "", []
        if isinstance(request, str):
            raise InferenceError(request)
        for position, messages, where, most in typed:
            tensor = request.inputs[position]
            data = contents.pack_encoded(messages, tensor.datatype, where, most)
            request.inputs[position] = msgspec.structs.replace(tensor, data=data)
        return request

    @property
    def effort(self) -> int:
        """The cost of `take_request`, as a size for `offload`."""
        return self.size + (self.growth or 0) + _INPUT_EFFORT * len(self._typed)

    def drop_request(self) -> None:
        self._request, self._typed = "", []

    def _inputs(
        self, message: Any, raw: Sequence[Data], views: dict[bytes, memoryview] | None
    ) -> list[Tensor]:
        tensors: list[Tensor] = []
        unread = iter(raw)
        for given in _entries(message.inputs, "inputs"):
            name, datatype = given.name, given.datatype
            shape = tuple(_entries(given.shape, "dimensions in a shape")[:])
            data: Data | None = b""
            is_shared = REGION in given.parameters
            if given.HasField("contents"):
                where = f"'{name}' for model '{self.model_name[:_SHOWN_NAME]}'"
                if raw or is_shared:
                    other = "shared memory" if is_shared else "raw_input_contents"
                    raise InferenceError(
                        f"contents field must not be specified when using {other} for {where}"
                    )
                where = f"input tensor {where}"
                if views is None:
                    data = contents.pack(given.contents, datatype, where)
                else:
                    encoded = [views[key] for key in given.contents.bytes_contents]
                    most = contents.most_packed(sum(map(len, encoded)), datatype, shape)
                    self._typed.append(_Typed(len(tensors), encoded, where, most))
                    self.growth = (self.growth or 0) + most
            elif is_shared:
                self.options = self.options or TensorOptions()
                self.options.note_input(name, _parameters(given))
            else:
                data = next(unread, None)
            if data is None:
                raise InferenceError(
                    f"unable to find data for input tensor '{name}' for model "
                    f"'{message.model_name}' in request."
                )
            tensors.append(Tensor(name, datatype, shape, data))
            if views is not None:
                check_cancelled()
        return tensors if views is None else _detached(tensors, self.size)

    def _outputs(self, message: Any) -> tuple[str, ...]:
        names: dict[str, None] = {}
        for output in _entries(message.outputs, "outputs"):
            if output.parameters:
                self.options = self.options or TensorOptions()
                self.options.note_output(output.name, _parameters(output))
            names[output.name] = None
        return tuple(names)


def parse_version(text: str) -> int | None:
    """Parse a model's version, where "" means the latest. Raises `InferenceError`."""
    if not text:
        return None
    if not _INTEGER.fullmatch(text):
        problem = f"failed to get model version from specified version string '{text}',"
    elif (version := int(text)) < 0:
        problem = f"invalid model version specified '{text}' ,"
    else:
        return version
    raise InferenceError(f"{problem} version should be an integral value > 0")


def _must_copy(used: Sequence[Data], size: int) -> bool:
    """Whether views would keep a message that is much larger than what a model's budget counts."""
    return 0 < sum(map(len, used)) < size - size // 8


def _detached(tensors: list[Tensor], size: int) -> list[Tensor]:
    """Large tensors stay views of a message that they nearly fill. Any other is copied."""
    must_copy = _must_copy([tensor.data for tensor in tensors], size)
    for position, tensor in enumerate(tensors):
        if must_copy or len(tensor.data) < LARGE:
            tensors[position] = msgspec.structs.replace(tensor, data=joined([tensor.data]))
    return tensors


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
