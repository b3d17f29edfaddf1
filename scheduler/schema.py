"""How a model's plain Python values travel as tensors.

The server never imports a model's code. So the host derives a `ModelSchema` from the annotations,
and stores it in the config's parameters, which reach front ends, workers and clients alike.
"""

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import msgspec
import numpy as np

from tercet.scheduler.tensors import ITEM_SIZES, Shape, Tensor, pack_strings

JsonSchema = dict[str, Any]

PARAMETER = "tercet_schema"
REFERENCES = "#/components/schemas/"
MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+(; ?[\w-]+=[\w.-]+)*", re.ASCII)
TEXT_OR_NULL = {"string", "null"}
_MAX_FITTED = 1 << 16  # Converting more elements than this would hold up the event loop.


class Field(msgspec.Struct, frozen=True, omit_defaults=True):
    """An input or output. Its tensor holds one value, a list, one JSON text, or a NumPy array."""

    form: Literal["value", "list", "json", "array"]
    schema: JsonSchema = {}
    binary: bool = False  # Its strings are `bytes`, which JSON carries in base64.
    nullable: bool = False  # The tensor is left out for None.
    optional: bool = False  # The tensor may be left out, for None or for another reason.
    media_type: str = ""  # A `bytes` result is sent as a file of this type.

    @property
    def json_types(self) -> set[str]:
        """The types that the value may have in JSON Schema, or "any" where it does not say."""
        return {str(each.get("type", "any")) for each in self.schema.get("anyOf", [self.schema])}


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
    elif given != datatype and _is_small_array(tensor):
        if field.form == "json":
            text = json.dumps(tensor.to_numpy().tolist()).encode()  # This keeps NaN.
            given, dims, data = datatype, (), pack_strings([text])
        elif (given, datatype) == ("INT64", "FP64"):
            given, data = datatype, tensor.to_numpy().astype(np.float64).tobytes()
    return Tensor(name, given, (1,) * (len(shape) - len(dims)) + dims, data)


def _is_small_array(tensor: Tensor) -> bool:
    """Whether a tensor that nothing has checked yet is a few numbers, which fill its shape."""
    if tensor.datatype not in ("BOOL", "INT64", "FP64") or len(tensor.shape) > 8:
        return False
    lists = math.prod(max(dim, 1) for dim in tensor.shape)  # Empty lists take time too.
    size = math.prod(tensor.shape) * ITEM_SIZES[tensor.datatype]
    return min(tensor.shape, default=0) >= 0 and lists <= _MAX_FITTED and len(tensor.data) == size
