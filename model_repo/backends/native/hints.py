"""Questions about type annotations, and the records that stand for parameters and results."""

import copy
import dataclasses
import inspect
import types
import typing
from collections.abc import Container, Iterator, Sequence
from enum import Enum
from functools import partial
from typing import Annotated, Any, get_args, get_origin

from tercet.model_repo.backends.native.signature import Declared, declared_by, is_array

EMPTY = inspect.Parameter.empty

_PYDANTIC = ("pydantic", "annotated_types", "fastapi")
_IMMUTABLE = (types.NoneType, bool, int, float, str, bytes, Enum)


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


def hint_of(parameter: inspect.Parameter) -> Any:
    if parameter.annotation is EMPTY and type(parameter.default) in (bool, int, float, str):
        return type(parameter.default)
    return parameter.annotation


def is_plain(hint: Any) -> bool:
    if hint in (None, EMPTY, Any):
        return False
    return is_record(unannotated(hint)) or not any(map(is_array, parts_of(hint)))


def arrays_among(hints: dict[str, Any]) -> dict[str, Declared]:
    """Pick the arrays. A tensor with no annotation is one too, and the config must list it."""
    return {
        name: declared_by(hint) for name, hint in hints.items() if hint is EMPTY or is_array(hint)
    }


def unannotated(hint: Any) -> Any:
    return get_args(hint)[0] if get_origin(hint) is Annotated else hint


def item_of(hint: Any) -> Any:
    if (get_origin(hint := unannotated(hint)) or hint) not in (list, Sequence):
        return None
    return next(iter(get_args(hint)), Any)


def is_error(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, Exception)


def parameters_record(hints: dict[str, Any], defaults: dict[str, Any]) -> Any:
    """Make a dataclass of the parameters, which msgspec and Pydantic both understand."""
    listed: list[Any] = []
    for name, hint in hints.items():
        if (default := defaults[name]) is EMPTY:
            listed.append((name, hint))
        elif default is None:  # Much code writes `seed: int = None`.
            listed.append((name, typing.Optional[hint], dataclasses.field(default=None)))  # noqa: UP045
        elif isinstance(default, _IMMUTABLE) or hasattr(default, "is_required"):  # Or a `Field()`.
            listed.append((name, hint, dataclasses.field(default=default)))
        else:
            listed.append(
                (name, hint, dataclasses.field(default_factory=partial(copy.copy, default)))
            )
    return dataclasses.make_dataclass("Parameters", listed, kw_only=True)


def result_record(hints: dict[str, Any], optional: Container[str]) -> Any:
    marks = (typing.Required, typing.NotRequired)
    hints = {n: get_args(h)[0] if get_origin(h) in marks else h for n, h in hints.items()}
    make: Any = typing.TypedDict
    if any(is_pydantic(part) for hint in hints.values() for part in parts_of(hint)):
        from typing_extensions import TypedDict  # Before Python 3.12, Pydantic takes no other.

        make = TypedDict
    return make(
        "Result", {n: typing.NotRequired[h] if n in optional else h for n, h in hints.items()}
    )
