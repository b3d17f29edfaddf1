"""Match a config's tensors with a model's arguments and results.

A tensor is matched by a name or by the index in NAME__INDEX. Its place in the config never counts,
so a config that leaves any doubt is refused.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

TENSOR, TEXT = "a tensor", "a list of strings"
REQUIRED: Any = object()
OMITTED: Any = object()  # With this default, a key that has no value is left out of its dict.

_INDEXED = re.compile(r".*?__([0-9]{1,9})", re.DOTALL)


@dataclass(eq=False, frozen=True, slots=True)
class Slot:
    """The place of one tensor in a model's arguments or results, and what the file says of it."""

    default: Any = REQUIRED
    takes: tuple[str, ...] = (TENSOR,)
    datatype: str = ""
    shape: tuple[int, ...] = ()  # This is known only if `datatype` is.


class Leaf(NamedTuple):
    value: Any
    label: str  # This is the name of its argument, field or key, if it has one.
    path: str  # This is Triton's name for it, such as ARGS[0][mask] or RESULT[1].


class Mismatch(Exception):
    def __init__(self, name: str, message: str, hint: str) -> None:
        super().__init__(f"{message}; {hint}")
        self.name, self.message, self.hint = name, message, hint


def leaves(value: Any, path: str = "RESULT", label: str = "") -> Iterator[Leaf]:
    """Walk tuples, lists and dicts in order. A list of strings is one leaf."""
    if isinstance(value, Mapping) or hasattr(value, "_asdict"):
        items = value if isinstance(value, Mapping) else value._asdict()
        for key, item in items.items():
            yield from leaves(item, f"{path}[{key}]", str(key))
    elif isinstance(value, tuple | list) and not is_text(value):
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]")
    else:
        yield Leaf(value, label, path)


def is_text(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str | bytes) for item in value)


@dataclass(frozen=True, slots=True)
class Arguments:
    """A call of `forward`, with a `Slot` in place of each value."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    names: Sequence[str] = ()  # These are the names of `args`, as far as the file keeps them.

    def leaves(self) -> Iterator[Leaf]:
        for index, value in enumerate(self.args):
            label = self.names[index] if index < len(self.names) else ""
            yield from leaves(value, f"ARGS[{index}]", label)
        yield from leaves(self.kwargs, "KWARGS")


def filled(template: Any, values: Mapping[Slot, Any]) -> Any:
    """Return `template` with a value, or else the default, in place of each `Slot`."""
    if isinstance(template, Slot):
        return values.get(template, template.default)
    if isinstance(template, Mapping):
        items = ((key, filled(item, values)) for key, item in template.items())
        return {key: item for key, item in items if item is not OMITTED}
    parts = [filled(item, values) for item in template]
    return template._make(parts) if hasattr(template, "_make") else type(template)(parts)


def dict_of(names: Sequence[str], arguments: Sequence[str]) -> dict[str, Slot]:
    """Return a dict argument, whose keys are the config's inputs that name no other argument."""
    if arguments:
        names = [name for name in names if not (_INDEXED.fullmatch(name) or "ARGS[" in name)]
    return {name: Slot(OMITTED) for name in names if name not in arguments}


def best_names(kind: str, found: Sequence[Leaf]) -> list[str]:
    """Return a name for each leaf that `bind` takes: its own, or else one with its index."""
    counts = Counter(leaf.label for leaf in found)
    return [
        leaf.label if leaf.label and counts[leaf.label] == 1 else f"{kind.upper()}__{index}"
        for index, leaf in enumerate(found)
    ]


def bind(kind: str, names: Sequence[str], found: Sequence[Leaf]) -> dict[str, Leaf]:
    """Find the leaf of each of the config's inputs or outputs, or raise `Mismatch`."""
    usual = best_names(kind, found)
    named = {leaf.path: index for index, leaf in enumerate(found)}
    named |= {name: index for index, name in enumerate(usual) if name == found[index].label}
    indexed = {name: int(match[1]) for name in names if (match := _INDEXED.fullmatch(name))}
    # As in Triton, names win if all match, and otherwise indices win if all have one.
    by_index = len(indexed) == len(names) and not named.keys() >= set(names)
    places = indexed if by_index else indexed | named
    needed = [i for i, leaf in enumerate(found) if kind == "output" or is_required(leaf)]
    if len(names) == len(needed) == 1:  # One tensor for one place leaves no doubt.
        places.setdefault(names[0], needed[0])
    hint = f"the model's {kind}s are {', '.join(usual) or 'none'}; use such a name, or NAME__INDEX"
    hint += ", counting from 0"
    taken: dict[int, str] = {}
    for name in names:
        if (place := places.get(name, len(found))) >= len(found):
            raise Mismatch(name, f"{kind} '{name}' matches none of the model's {kind}s", hint)
        if taken.setdefault(place, name) != name and kind == "input":
            message = f"inputs '{taken[place]}' and '{name}' are both the model's '{usual[place]}'"
            raise Mismatch(name, message, hint)
    return {name: found[places[name]] for name in names}


def is_required(leaf: Leaf) -> bool:
    return leaf.value.default is REQUIRED
