"""Check a value against its annotation, and describe that in JSON Schema.

msgspec does both, unless the annotation uses Pydantic, which is then already imported.
"""

import dataclasses
import typing
from collections.abc import Iterator
from typing import Any, get_args, get_origin

import msgspec
import numpy as np

from tercet.scheduler.schema import REFERENCES, JsonSchema

_PYDANTIC = ("pydantic", "annotated_types", "fastapi")
_KEPT = (bytes, bytearray, memoryview)


class MsgspecConverter:
    def __init__(self, hint: Any) -> None:
        self._hint = hint

    def describe(self, prefix: str, *, is_result: bool) -> tuple[JsonSchema, dict[str, JsonSchema]]:
        """Return the schema, and the definitions that it refers to, whose names get `prefix`."""
        (schema,), named = msgspec.json.schema_components(
            [self._hint], schema_hook=_array_schema, ref_template=f"{REFERENCES}{prefix}{{name}}"
        )
        return schema, {prefix + name: each for name, each in named.items()}

    def load(self, value: Any) -> Any:
        """Make the annotated type from JSON's types and `bytes`. Raises `ValueError`."""
        return msgspec.convert(value, self._hint, dec_hook=_array, str_keys=True)

    def dump(self, value: Any) -> Any:
        """Check a result, and return it in JSON's types and `bytes`."""
        return _builtins(self.load(_builtins(value)))


class PydanticConverter:
    def __init__(self, hint: Any) -> None:
        from pydantic import TypeAdapter

        self._adapter = TypeAdapter[Any](hint)
        self._has_bytes = any(part is bytes for part in parts_of(hint))

    def describe(self, prefix: str, *, is_result: bool) -> tuple[JsonSchema, dict[str, JsonSchema]]:
        from pydantic.json_schema import GenerateJsonSchema

        class Generator(GenerateJsonSchema):
            def is_instance_schema(self, schema: Any) -> JsonSchema:
                return _array_schema(schema["cls"])

        schema = self._adapter.json_schema(
            ref_template=f"{REFERENCES}{prefix}{{model}}",
            schema_generator=Generator,
            mode="serialization" if is_result else "validation",
        )
        named = schema.pop("$defs", {})
        return schema, {prefix + name: each for name, each in named.items()}

    def load(self, value: Any) -> Any:
        from pydantic import ValidationError

        try:
            return self._adapter.validate_python(value)
        except ValidationError as error:
            faults = (f"{fault['msg']} - at `{_path(fault['loc'])}`" for fault in error.errors())
            raise ValueError("; ".join(faults)) from None

    def dump(self, value: Any) -> Any:
        from pydantic_core import to_jsonable_python

        # In JSON mode Pydantic would decode `bytes` as UTF-8, which fails for a file.
        mode: Any = "python" if self._has_bytes else "json"
        dumped = self._adapter.dump_python(self.load(value), mode=mode, by_alias=True)
        return msgspec.to_builtins(dumped, builtin_types=_KEPT, enc_hook=to_jsonable_python)


Converter = MsgspecConverter | PydanticConverter


def converter_for(hint: Any) -> Converter:
    return (
        PydanticConverter(hint) if any(map(is_pydantic, parts_of(hint))) else MsgspecConverter(hint)
    )


def is_pydantic(part: object) -> bool:
    """Whether a type, a constraint in `Annotated` or a default value comes from Pydantic."""
    classes = (part if isinstance(part, type) else type(part)).__mro__
    return hasattr(part, "__pydantic_validator__") or any(
        each.__module__.startswith(_PYDANTIC) for each in classes
    )


def is_record(hint: Any) -> bool:
    """Whether a type has named fields."""
    cls = get_origin(hint) or hint
    if not isinstance(cls, type) or getattr(cls, "__pydantic_root_model__", False):
        return False
    marks = ("__dataclass_fields__", "__struct_fields__", "__required_keys__", "model_fields")
    return any(hasattr(cls, mark) for mark in (*marks, "_fields"))


def field_hints(record: Any) -> dict[str, Any]:
    cls = get_origin(record) or record
    if hasattr(cls, "model_fields"):
        return {name: field.rebuild_annotation() for name, field in cls.model_fields.items()}
    hints = typing.get_type_hints(cls, include_extras=True)
    return {name: hint for name, hint in hints.items() if get_origin(hint) is not typing.ClassVar}


def parts_of(hint: Any, seen: tuple[Any, ...] = ()) -> Iterator[Any]:
    """Yield an annotation and everything inside it, the fields of records included."""
    yield hint
    inner = list(get_args(hint))
    if type(hint).__name__ == "TypeAliasType" and hint not in seen:
        inner.append(hint.__value__)
    if is_record(hint) and hint not in seen:
        inner += field_hints(hint).values()
        if dataclasses.is_dataclass(hint):
            inner += (field.default for field in dataclasses.fields(hint))
    for each in inner:
        yield from parts_of(each, (*seen, hint))


def _builtins(value: Any) -> Any:
    return msgspec.to_builtins(value, builtin_types=_KEPT, str_keys=True, enc_hook=_builtin)


def _builtin(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's arrays and scalars have this.
        return value.tolist()
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    raise TypeError(f"JSON cannot carry a {type(value).__name__}")


def _array(hint: Any, value: Any) -> Any:
    """Convert an array. One that is not a tensor of its own arrives as JSON's nested lists."""
    if isinstance(value, np.ndarray):
        return value
    scalars = [part for part in parts_of(hint) if isinstance(part, type)]
    return np.asarray(value, next((s for s in scalars if issubclass(s, np.generic)), None))


def _array_schema(cls: type) -> JsonSchema:
    if cls is not np.ndarray:
        raise TypeError(f"`{cls.__name__}` is not a plain type or a NumPy array")
    return {"type": "array", "items": {}}


def _path(location: tuple[int | str, ...]) -> str:
    return "$" + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location)
