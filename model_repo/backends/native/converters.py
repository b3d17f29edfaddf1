"""Check a value against its annotation, and describe that in JSON Schema.

msgspec does both, unless the annotation uses Pydantic, which is then already imported.
"""

import dataclasses
import inspect
from collections.abc import Collection, ItemsView, KeysView, Mapping, Sequence, ValuesView
from functools import partial
from pathlib import PurePath
from typing import Any

import msgspec
import numpy as np

from tercet.model_repo.backends.native.hints import is_pydantic, parts_of
from tercet.scheduler.schema import REFERENCES, JsonSchema

_KEPT = (bytes, bytearray, memoryview)
_SCALARS = {bool, int, float, str, bytes, type(None)}


class MsgspecConverter:
    def __init__(self, hint: Any) -> None:
        self._hint = hint
        # Checking a result makes it anew, which would run a `__post_init__` a second time.
        self._checks_results = not any(hasattr(part, "__post_init__") for part in parts_of(hint))
        self._has_dataclasses = any(map(dataclasses.is_dataclass, parts_of(hint)))

    def describe(self, prefix: str, *, is_result: bool) -> tuple[JsonSchema, dict[str, JsonSchema]]:
        """Return the schema, and the definitions that it refers to, whose names get `prefix`."""
        (schema,), named = msgspec.json.schema_components(
            [self._hint], schema_hook=_array_schema, ref_template=f"{REFERENCES}{prefix}{{name}}"
        )
        return schema, {prefix + name: each for name, each in named.items()}

    def load(self, value: Any, *, strict: bool = False) -> Any:
        """Make the annotated type from JSON's types and `bytes`. Raises `ValueError`.

        Like Pydantic, this takes `1.0` or `"1"` for an `int`, unless it is `strict`.
        """
        loaded = msgspec.convert(value, self._hint, strict=strict, dec_hook=_array, str_keys=True)
        if self._has_dataclasses:
            _set_defaults(loaded)
        return loaded

    def dump(self, value: Any, binary: set[str]) -> Any:
        """Check a record, and return it in JSON's types. The `binary` fields stay `bytes`."""
        if self._checks_results:
            value = self.load(_builtins(value), strict=True)
        return _builtins(value)


class PydanticConverter:
    def __init__(self, hint: Any) -> None:
        from pydantic import TypeAdapter

        if any(getattr(part, "__name__", "") == "UploadFile" for part in parts_of(hint)):
            raise TypeError("a file is `bytes` here, not an `UploadFile`")
        self._adapter = TypeAdapter[Any](hint)
        has_fallback = "fallback" in inspect.signature(TypeAdapter.dump_python).parameters
        self._options: dict[str, Any] = {"fallback": _builtin} if has_fallback else {}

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

    def dump(self, value: Any, binary: set[str]) -> Any:
        record = self.load(value)
        # In JSON mode Pydantic would decode `bytes` as UTF-8, which fails for a file.
        fields = getattr(type(record), "model_fields", {})
        names = binary | {n for n, field in fields.items() if field.serialization_alias in binary}
        dump = partial(self._adapter.dump_python, record, by_alias=True, **self._options)
        return dump(mode="json", exclude=names) | (dump(include=names) if names else {})


Converter = MsgspecConverter | PydanticConverter


def converter_for(hint: Any) -> Converter:
    return (
        PydanticConverter(hint) if any(map(is_pydantic, parts_of(hint))) else MsgspecConverter(hint)
    )


def _set_defaults(value: Any) -> None:
    """Give each dataclass inside the value its defaults.

    msgspec leaves a default on the class, where neither `vars` nor its own encoder finds it.
    """
    inner: Collection[Any] = ()
    if hasattr(value, "__dataclass_fields__"):
        own = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        getattr(value, "__dict__", {}).update(own)
        inner = own.values()
    elif isinstance(value, msgspec.Struct):
        inner = msgspec.structs.astuple(value)
    elif isinstance(value, dict):
        inner = value.values()
    elif isinstance(value, list | tuple | set | frozenset):
        inner = value
    if not _SCALARS.issuperset(map(type, inner)):
        for each in inner:
            _set_defaults(each)


def _builtins(value: Any) -> Any:
    return msgspec.to_builtins(value, builtin_types=_KEPT, str_keys=True, enc_hook=_builtin)


def _builtin(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's arrays and scalars have this.
        return value.tolist()
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Mapping):  # A tokenizer's result is one.
        return dict(value)
    if isinstance(value, Sequence | KeysView | ValuesView | ItemsView):
        return list(value)
    raise TypeError(f"JSON cannot carry a value of type `{type(value).__name__}`")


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
