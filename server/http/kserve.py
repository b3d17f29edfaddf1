"""The bodies of `/infer`: KServe v2's JSON, with Triton's binary tensor extension."""

import math
import re
import struct
from collections.abc import Iterator
from typing import Annotated, Any, Generic, TypeVar

import msgspec

from tercet.scheduler.conversions import check_cancelled
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Parameters, Request, Response
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.tensors import (
    DATATYPES,
    ITEM_SIZES,
    LARGE,
    Data,
    Tensor,
    data_of,
    description_of,
    format_shape,
    joined,
)
from tercet.scheduler.validation import MAX_RANK, input_spec
from tercet.server.extensions.options import TensorOptions
from tercet.server.http import json_values, schemas

S = TypeVar("S")
In = TypeVar("In")
Out = TypeVar("Out")
_Size = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_Parameters = Annotated[dict[str, Any], msgspec.Meta(extra_json_schema=schemas.REQUEST_PARAMETERS)]
_NONE: frozenset[str] = frozenset()
_FIELD = re.compile(r"(?:field `|at `\$\.)(\w+)")  # It finds what a msgspec error blames.


class _InRegion(msgspec.Struct, omit_defaults=True, gc=False):
    shared_memory_region: str | None = None
    shared_memory_offset: _Size | None = None
    shared_memory_byte_size: _Size | None = None


class InputParameters(_InRegion):
    binary_data_size: _Size | None = None


class Input(msgspec.Struct, omit_defaults=True, gc=False):
    """An input has one of `data`, `binary_data_size` and `shared_memory_region`."""

    name: str
    datatype: Annotated[str, msgspec.Meta(extra_json_schema=schemas.DATATYPE)]
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=MAX_RANK)]
    data: Annotated[Any, msgspec.Meta(extra_json_schema=schemas.or_null(schemas.DATA))] = None
    parameters: InputParameters | None = None


class OutputParameters(_InRegion):
    """`classification` asks for that many of the best classes, as `value:index:label`."""

    binary_data: bool | None = None
    classification: _Size | None = None


class RequestedOutput(msgspec.Struct, omit_defaults=True, gc=False):
    name: str
    parameters: OutputParameters | None = None


class _Body(msgspec.Struct, Generic[In, Out], omit_defaults=True, gc=False):
    inputs: list[In]
    outputs: list[Out] | None = None
    id: Annotated[Any, msgspec.Meta(extra_json_schema={"type": ["string", "null"]})] = None
    parameters: _Parameters | None = None


class InferenceRequest(_Body[Input, RequestedOutput]):
    """A request that lists no `outputs` gets all of them."""


class _Output(msgspec.Struct, omit_defaults=True, gc=False):
    name: str
    datatype: str
    shape: tuple[int, ...]
    parameters: dict[str, int] | None = None
    data: object = None


class _Answer(msgspec.Struct, omit_defaults=True, gc=False):
    id: str = ""
    model_name: str = ""
    model_version: str = ""
    parameters: Parameters = {}
    outputs: list[_Output] | None = None


_decoder = msgspec.json.Decoder(InferenceRequest)


class Decoded(msgspec.Struct):
    request: Request
    binary_outputs: frozenset[str] = _NONE
    all_binary: bool = False  # This also covers outputs that the config does not list.
    options: TensorOptions | None = None

    def is_binary(self, output: str) -> bool:
        return self.all_binary or output in self.binary_outputs


def json_size(spec: ModelSpec, body: Data, header_length: bytes) -> int:
    """Parse Inference-Header-Content-Length. Raises `InferenceError`."""
    value = header_length.strip()
    if not (value.isdigit() and len(value) < 20 and int(value) <= len(body)):
        raise InferenceError(
            f"inference header size should be in range (0, {len(body)}), "
            f"got: {value.decode('latin-1')} for model '{spec.name}'"
        )
    return int(value)


def decode(spec: ModelSpec, body: Data, length: int | None) -> Decoded:
    """`length` is the JSON's length, if binary data may follow. Raises `InferenceError`."""
    try:
        if length == 0:
            return Decoded(Request([_raw_input(spec, body)]), frozenset(spec.outputs))
        text = bytes(body[:length])
        given = json_values.parse_plain(text, _decoder, _fewest_keys)
        is_plain = given is not None and b"true" not in text and b"false" not in text
        return _decode(spec, given or _parse(text), body, len(text), is_plain)
    except ValueError as error:
        raise InferenceError(f"{error} for model '{spec.name}'") from None


def _fewest_keys(request: InferenceRequest) -> int:
    """Count the keys that the request's JSON must have had. In most requests those are all."""
    count = 1 + (request.id is not None) + 4 * len(request.inputs)
    return count - [*map(data_of, request.inputs)].count(None)


def encode(spec: ModelSpec, decoded: Decoded, response: Response) -> list[Data]:
    """Return the JSON, followed by each output that was wanted in binary."""
    outputs, binary = [], []
    aside: json_values.Aside = []
    for tensor in response.outputs or ():
        name, datatype, shape = description_of(tensor)
        if decoded.options is not None and name in decoded.options.targets:
            outputs.append(_Output(name, datatype, shape))
        elif decoded.all_binary or name in decoded.binary_outputs:
            outputs.append(_Output(name, datatype, shape, {"binary_data_size": len(tensor.data)}))
            binary.append(tensor.data)
        else:
            outputs.append(_Output(name, datatype, shape, None, output_values(spec, tensor, aside)))
    message = _Answer(
        decoded.request.id, spec.name, str(spec.version), response.parameters, outputs
    )
    return [json_values.write(message, aside), *binary]


def envelope(spec: ModelSpec, request: Request) -> dict[str, Any]:
    model = {"model_name": spec.name, "model_version": str(spec.version)}
    return {"id": request.id} | model if request.id else model


def output_values(
    spec: ModelSpec, tensor: Tensor, aside: json_values.Aside, bare_scalar: bool = False
) -> object:
    if len(data := tensor.data) > json_values.RUN:
        return json_values.put_aside(_long_text(spec, tensor, bare_scalar), aside)
    if code := json_values.PLAIN.get(tensor.datatype):
        values = memoryview(data).cast(code).tolist()  # type: ignore[call-overload]
        if code not in "fd" or math.isfinite(sum(values)):  # Otherwise some must be spelt out.
            return values[0] if bare_scalar and len(values) == 1 else values
    try:
        return json_values.unpack(tensor, bare_scalar)
    except UnicodeDecodeError:
        raise _not_text(spec, tensor) from None


def _long_text(spec: ModelSpec, tensor: Tensor, bare_scalar: bool) -> Iterator[bytes]:
    try:
        yield from json_values.long_text(tensor, bare_scalar=bare_scalar)
    except UnicodeDecodeError:
        raise _not_text(spec, tensor) from None


def _not_text(spec: ModelSpec, tensor: Tensor) -> InferenceError:
    return InferenceError(
        f"output '{tensor.name}' of model '{spec.name}' is not UTF-8 text, so JSON cannot "
        "carry it: ask /infer for it with the parameter binary_data"
    )


def _parse(text: bytes) -> InferenceRequest:
    """Parse the body one tensor at a time, so that an error can name it."""
    body = _convert(
        json_values.parse_object(text), _Body[dict[str, Any], dict[str, Any]], "the request"
    )
    inputs = [_convert(item, Input, "input") for item in body.inputs]
    outputs = [_convert(item, RequestedOutput, "output") for item in body.outputs or ()]
    for name in [given.name for given in inputs] + [wanted.name for wanted in outputs]:
        json_values.text(name, "a tensor's name")
    return InferenceRequest(inputs, outputs, body.id, body.parameters)


def _decode(
    spec: ModelSpec, given: InferenceRequest, body: Data, offset: int, is_plain: bool
) -> Decoded:
    inputs = []
    options: TensorOptions | None = None
    for entry in given.inputs:
        if is_plain and entry.parameters is None and entry.name in spec.inputs:
            try:
                data = json_values.packer(entry.datatype, entry.shape)(*entry.data)
            except (KeyError, OverflowError, TypeError, struct.error):
                pass  # `_input` takes what is unusual, and explains what is wrong.
            else:
                inputs.append(Tensor(entry.name, entry.datatype, entry.shape, data))
                continue
        if len(body) > LARGE:
            check_cancelled()
        tensor, offset = _input(spec, entry, body, offset)
        inputs.append(tensor)
        if entry.parameters and entry.parameters.shared_memory_region is not None:
            options = options or TensorOptions()
            options.note_input(entry.name, msgspec.structs.asdict(entry.parameters))
    if offset < len(body):
        raise ValueError("unexpected additional input data")

    request_id = "" if given.id is None else json_values.text(given.id, "'id'")
    if not (given.parameters or given.outputs):
        return Decoded(Request(inputs, (), request_id), _NONE, False, options)
    parameters = json_values.parameters(given.parameters) if given.parameters else {}
    all_binary = parameters.pop("binary_data_output", False)
    if not isinstance(all_binary, bool):
        raise ValueError("Unable to parse 'binary_data_output': it must be true or false")
    outputs: dict[str, bool] = {}
    for output in given.outputs or ():
        wanted = output.parameters or OutputParameters()
        if wanted.classification or wanted.shared_memory_region is not None:
            options = options or TensorOptions()
            options.note_output(output.name, msgspec.structs.asdict(wanted))
        outputs[output.name] = bool(wanted.binary_data)
    request = Request(inputs, tuple(outputs), request_id, parameters)
    if outputs:  # As in Triton, `binary_data_output` is only for a request that lists none.
        binary_outputs = frozenset(name for name, binary in outputs.items() if binary)
        return Decoded(request, binary_outputs, False, options)
    return Decoded(request, frozenset(spec.outputs if all_binary else ()), all_binary, options)


def _convert(value: dict[str, Any], kind: type[S], what: str) -> S:
    try:
        return msgspec.convert(value, kind)
    except ValueError as error:
        name = f" '{value['name']}'" if isinstance(value.get("name"), str) else ""
        found = _FIELD.search(str(error))
        field = f" '{found[1]}'" if found else ""
        raise ValueError(f"Unable to parse{field}: {error}, in {what}{name}") from None


def _input(spec: ModelSpec, given: Input, body: Data, offset: int) -> tuple[Tensor, int]:
    """Return the tensor, and where in the body the next binary one starts."""
    name, size, region = input_spec(spec, given.name, given.datatype).name, None, None
    if given.datatype not in ITEM_SIZES and given.datatype != "BYTES":
        raise ValueError(f"invalid datatype for input {name}: use one of {', '.join(DATATYPES)}")
    if given.parameters is not None:
        size, region = given.parameters.binary_data_size, given.parameters.shared_memory_region
    if (sources := 3 - [given.data, size, region].count(None)) != 1:
        raise ValueError(
            "Input must set only one of the following fields: 'data', 'binary_data_size' in "
            "'parameters', 'shared_memory_region' in 'parameters'. But "
            f"{'two fields are' if sources else 'no field is'} set in input '{name}'"
        )
    if region is not None:
        return Tensor(name, given.datatype, given.shape, b""), offset
    if size is not None:
        if (lacking := offset + size - len(body)) > 0:
            raise ValueError(
                f"unexpected size for input '{name}', expecting {lacking} additional bytes"
            )
        end = offset + size
        # A small part is copied, so that it does not keep a large whole.
        part = memoryview(body)[offset:end] if size >= LARGE else bytes(body[offset:end])
        return Tensor(name, given.datatype, given.shape, part), end
    try:
        values = json_values.flatten(given.data)
        if len(values) != math.prod(given.shape):
            raise ValueError(
                "Shape does not match true shape of 'data' field: the shape is "
                f"{format_shape(given.shape)}, and there are {len(values)} elements"
            )
        data = json_values.pack(values, given.datatype)
    except ValueError as error:
        raise ValueError(f"Unable to parse 'data': {error}, in input '{name}'") from None
    return Tensor(name, given.datatype, given.shape, data), offset


def _raw_input(spec: ModelSpec, body: Data) -> Tensor:
    """Read a body that is nothing but the one input's bytes, as a batch of one."""
    if len(spec.inputs) != 1:
        raise ValueError(f"a raw request needs a model with 1 input, not {len(spec.inputs)}")
    [tensor] = spec.inputs.values()
    shape = tensor.published_shape
    if spec.max_batch_size:
        shape = (1, *shape[1:])
    if shape.count(-1) > 1:
        raise ValueError(f"a raw request cannot tell the variable dimensions of '{tensor.name}'")
    if tensor.datatype == "BYTES":
        data: Data = joined([len(body).to_bytes(4, "little"), body])
        free = 1
    else:
        data, free = body, len(body) // (abs(math.prod(shape)) * ITEM_SIZES[tensor.datatype])
    return Tensor(tensor.name, tensor.datatype, tuple(free if d == -1 else d for d in shape), data)
