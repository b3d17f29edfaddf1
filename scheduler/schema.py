"""How a model's plain Python values travel as tensors.

The server never imports a model's code. So the host derives a `ModelSchema` from the annotations,
and stores it in the config's parameters, which reach front ends, workers and clients alike.
"""

import re
import struct
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import msgspec

from tercet.scheduler.tensors import Shape, Tensor, pack_strings

JsonSchema = dict[str, Any]

PARAMETER = "tercet_schema"
REFERENCES = "#/components/schemas/"
MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+(; ?[\w-]+=[\w.-]+)*", re.ASCII)


class Field(msgspec.Struct, frozen=True, omit_defaults=True):
    """An input or output. Its tensor holds one value, a list, one JSON text, or a NumPy array."""

    form: Literal["value", "list", "json", "array"]
    schema: JsonSchema = {}
    binary: bool = False  # Its strings are `bytes`, which JSON carries in base64.
    nullable: bool = False  # The tensor is left out for None.
    optional: bool = False  # The tensor may be left out, for None or for another reason.
    media_type: str = ""  # A `bytes` result is sent as a file of this type.


class ModelSchema(msgspec.Struct, frozen=True, omit_defaults=True):
    inputs: dict[str, Field]
    outputs: dict[str, Field]
    bare: bool = False  # The one output is the whole result, and not a field of it.
    description: str = ""
    definitions: dict[str, JsonSchema] = {}  # A `$ref` is `REFERENCES` and one of these names.

    @classmethod
    def parse(cls, text: str) -> "ModelSchema":
        """Raises `ValueError`."""
        return msgspec.json.decode(text, type=cls)


def resolved(schema: JsonSchema, definitions: Mapping[str, JsonSchema]) -> JsonSchema:
    return definitions[schema["$ref"].removeprefix(REFERENCES)] if "$ref" in schema else schema


def ensemble_schema(
    inputs: Iterable[str],
    outputs: Iterable[str],
    steps: Iterable[tuple[Mapping[str, str], Mapping[str, str], ModelSchema | None]],
) -> ModelSchema | None:
    """Give an ensemble's tensors their steps' types. A step is its two maps and its schema."""
    taken: dict[str, Field] = {}
    given: dict[str, Field] = {}
    definitions: dict[str, JsonSchema] = {}
    for input_map, output_map, schema in steps:
        if schema is not None:
            taken |= {input_map[n]: field for n, field in schema.inputs.items() if n in input_map}
            given |= {output_map[n]: f for n, f in schema.outputs.items() if n in output_map}
            definitions |= schema.definitions
    taken = {name: taken[name] for name in inputs if name in taken}
    given = {name: given[name] for name in outputs if name in given}
    if all(field.form == "array" for field in (*taken.values(), *given.values())):
        return None
    return ModelSchema(taken, given, definitions=definitions)


def fitted(tensor: Tensor, field: Field | None, datatype: str, shape: Shape) -> Tensor:
    """Accept the tensor that NumPy makes of a plain value, such as `3` for a `float`, or `[]`."""
    if field is None or field.form == "array":
        return tensor
    name, given, dims, data = tensor.name, tensor.datatype, tensor.shape, tensor.data
    if dims == (0,) and not data:
        given = datatype
        if field.form == "json":
            dims, data = (), pack_strings([b"[]"])
    elif (given, datatype, len(data)) == ("INT64", "FP64", 8):
        given, data = datatype, struct.pack("<d", *struct.unpack("<q", data))
    return Tensor(name, given, (1,) * (len(shape) - len(dims)) + dims, data)
