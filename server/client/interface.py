"""A model's inputs and outputs, read from its config or from its KServe metadata."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from tercet.scheduler.schema import PARAMETER, ModelSchema
from tercet.scheduler.spec import TensorSpec
from tercet.scheduler.tensors import DATATYPES, from_config_type

_Dims = tuple[Annotated[int, msgspec.Meta(ge=-1)], ...]


class _Described(msgspec.Struct):
    name: str
    datatype: str
    shape: _Dims = ()  # Protobuf's JSON leaves out a scalar's shape.


class _Configured(msgspec.Struct):
    name: str
    data_type: str
    dims: _Dims = ()
    optional: bool = False


class _Description(msgspec.Struct):
    inputs: list[_Described] | None = None
    outputs: list[_Described] | None = None
    input: list[_Configured] = []
    output: list[_Configured] = []
    max_batch_size: Annotated[int, msgspec.Meta(ge=0)] = 0
    parameters: dict[str, Any] = {}


@dataclass(frozen=True, slots=True)
class Interface:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    max_batch_size: int
    schema: ModelSchema | None = None


def read_interface(description: Mapping[str, Any], *, may_be_empty: bool = False) -> Interface:
    """Read a config, metadata, or the two merged, where metadata wins. Raises `ValueError`."""
    try:
        # This is not strict, because protobuf's JSON has 64-bit integers as strings.
        given = msgspec.convert(description, _Description, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"not a model's config or metadata: {error}") from None
    batch = (-1,) if given.max_batch_size else ()

    def specs(
        described: list[_Described] | None, configured: list[_Configured]
    ) -> tuple[TensorSpec, ...]:
        optional = {tensor.name for tensor in configured if tensor.optional}
        described = described or [
            _Described(t.name, from_config_type(t.data_type), batch + t.dims) for t in configured
        ]
        for tensor in described:
            if tensor.datatype not in DATATYPES:
                raise ValueError(f"{tensor.name!r} has the unknown data type {tensor.datatype!r}")
        return tuple(TensorSpec(t.name, t.datatype, t.shape, t.name in optional) for t in described)

    inputs, outputs = specs(given.inputs, given.input), specs(given.outputs, given.output)
    if not (inputs or outputs or may_be_empty):
        raise ValueError("the model's description lists no inputs and no outputs")
    text = given.parameters[PARAMETER]["string_value"] if PARAMETER in given.parameters else ""
    return Interface(
        inputs, outputs, given.max_batch_size, ModelSchema.parse(text) if text else None
    )
