"""Compare two answers to one request, allowing for the rounding that batching changes."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Values: TypeAlias = dict[str, list[Array]]  # Each output has an array for each response it was in.

TOLERANCE = 0.01
_BFLOAT16_FACTOR = 5  # One step of a bfloat16 is already 0.8%.


def differing(
    expected: Values, got: Values, tolerance: float, floors: Mapping[str, float] | None = None
) -> list[str]:
    """Name the outputs that differ.

    Floats may differ by `tolerance` times the largest magnitude in their output, or its floor.
    """
    names = dict.fromkeys([*expected, *got])
    floors = floors or {}
    return [
        n
        for n in names
        if not _same(expected.get(n, []), got.get(n, []), tolerance, floors.get(n, 0))
    ]


def describe(name: str, expected: Values, got: Values) -> str:
    """Show an output of two answers, from just before its first difference."""
    old, new = (_flat(values.get(name, [])).tolist() for values in (expected, got))
    pairs = enumerate(zip(old, new, strict=False))
    first = next((i for i, (a, b) in pairs if repr(a) != repr(b)), min(len(old), len(new)))
    start = first if first >= 6 else 0
    shown = reprlib.Repr()
    shown.maxother = shown.maxstring = 200

    def show(values: Values, elements: list[Any]) -> str:
        if name not in values:
            return "missing"
        size = f" of shape {list(values[name][0].shape)}" if len(values[name]) == 1 else ""
        return shown.repr(elements[start:]) + size * (old == new or len(old) != len(new))

    part = f"output {name!r}" + (f", from element {start}," if start else "")
    return f"{part} is {show(got, new)}; expected {show(expected, old)}"


def _same(expected: Sequence[Array], got: Sequence[Array], tolerance: float, floor: float) -> bool:
    if not expected or not got:
        return not expected and not got
    if len(expected) == len(got) == 1 and expected[0].shape != got[0].shape:
        return False
    # How a stream is divided into responses may depend on timing.
    old, new = _flat(expected), _flat(got)
    if old.dtype == object:
        if len(expected) + len(got) > 2 and b"".join(old) == b"".join(new):
            return True
        pairs = zip(old, new, strict=True)
        return len(old) == len(new) and all(_same_text(a, b, tolerance, floor) for a, b in pairs)
    if old.shape != new.shape or old.dtype.kind in "biu":
        return np.array_equal(old, new)
    factor = _BFLOAT16_FACTOR if old.dtype.name == "bfloat16" else 1
    return _close(old, new, factor * tolerance, floor)


def _flat(arrays: Sequence[Array]) -> Array:
    return np.concatenate([array.ravel() for array in arrays]) if arrays else np.empty(0)


def _close(expected: Any, got: Any, tolerance: float, floor: float) -> bool:
    with np.errstate(all="ignore"):
        old, new = np.asarray(expected, np.float64), np.asarray(got, np.float64)
        scale = np.abs(old[np.isfinite(old)]).max(initial=floor)
        return np.allclose(old, new, rtol=0, atol=tolerance * scale, equal_nan=True)


def _same_text(expected: bytes, got: bytes, tolerance: float, floor: float) -> bool:
    """Compare texts exactly, except for the floats in those that are JSON."""
    if expected == got:
        return True
    old: list[str] = []
    new: list[str] = []
    try:
        alike = json.loads(expected, parse_float=old.append) == json.loads(
            got, parse_float=new.append
        )
    except (ValueError, RecursionError):
        return False
    return alike and len(old) == len(new) and _close(old, new, tolerance, floor)
