"""How a model's plain Python values travel as tensors.

The server never imports a model's code. So the host derives a `ModelSchema` from the annotations,
and stores it in the config's parameters, which reach front ends, workers and clients alike.
"""

import struct
from typing import Any, Literal

import msgspec

from tercet.scheduler.tensors import Shape, Tensor, pack_strings

JsonSchema = dict[str, Any]

PARAMETER = "tercet_schema"
REFERENCES = "#/components/schemas/"


class Field(msgspec.Struct, frozen=True, omit_defaults=True):
    """An input or output. Its tensor holds one value, a list, one JSON text, or a NumPy array."""

    form: Literal["value", "list", "json", "array"]
    schema: JsonSchema = {}
    binary: bool = False  # Its strings are `bytes`, which JSON carries in base64.
    nullable: bool = False  # The tensor is left out for None.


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
