"""JSON to tensor bytes and back. No value is wrapped, truncated or guessed on the way.

`parse_object` is the standard library's, because Triton's clients write NaN and Infinity, which
faster parsers refuse. Each function raises `ValueError`, and its caller names the model and tensor.
"""

import codecs
import json
import math
import reprlib
import struct
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import chain
from typing import Any, TypeVar

import msgspec
import numpy as np

from tercet.scheduler.conversions import check_cancelled
from tercet.scheduler.messages import Parameters, Request
from tercet.scheduler.tensors import Data, Tensor, dtype_of, joined, pack_strings, split_strings
from tercet.server.http.replies import HttpError

S = TypeVar("S")
Aside = list[Iterator[bytes]]  # Each yields a long tensor's text, which is made as it is written.

MAX_DEPTH = 100
MAX_ENTRIES = 16384
_MAX_EXTRAS = 16 << 20
RUN = 16384  # This many elements are written without letting go of the GIL.
_RUN_BYTES = 256 << 10  # So are this many bytes of strings.
TOO_DEEP = f"JSON nesting depth exceeds maximum allowed limit ({MAX_DEPTH})"


class Spelled(float):
    """NaN or an infinity that was written as one. A plain infinite float is one that overflowed."""


_SIGNED = (frozenset([int]), "signed-integer")
_UNSIGNED = (frozenset([int]), "unsigned-integer")
_NUMBER = (frozenset([int, float, Spelled]), "number")
# Each datatype has its code for `struct`, the types allowed, and Triton's name for them.
_FORMS = {
    "BOOL": ("?", frozenset([bool]), "boolean"),
    "UINT8": ("B", *_UNSIGNED),
    "UINT16": ("H", *_UNSIGNED),
    "UINT32": ("I", *_UNSIGNED),
    "UINT64": ("Q", *_UNSIGNED),
    "INT8": ("b", *_SIGNED),
    "INT16": ("h", *_SIGNED),
    "INT32": ("i", *_SIGNED),
    "INT64": ("q", *_SIGNED),
    "FP16": ("e", *_NUMBER),
    "FP32": ("f", *_NUMBER),
    "FP64": ("d", *_NUMBER),
    "BF16": ("f", *_NUMBER),
    "BYTES": ("", frozenset([str]), "string"),
}
# `struct` refuses a wrong value of these, unless it is a boolean, and `memoryview` can read them.
PLAIN = {
    name: form[0] for name, form in _FORMS.items() if name not in ("BOOL", "FP16", "BF16", "BYTES")
}


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    check_cancelled()
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"key '{key}' is given twice")
    return result


_decoder = json.JSONDecoder(parse_constant=Spelled, object_pairs_hook=_unique)


def check_size(size: int, limit: int) -> None:
    if size > limit:  # Parsed, it may take twenty times its size.
        raise HttpError(
            f"request JSON exceeds the maximum allowed size of {limit} bytes. Send tensors as "
            "binary data, or use --http-max-json-size to increase the limit.",
            413,
        )


def check_extras(request: Request) -> None:
    """The event loop handles all of a request but its tensors' data, so that must be small."""
    entries = {"inputs": request.inputs, "outputs": request.outputs}
    for what, listed in (entries | {"parameters": request.parameters}).items():
        if len(listed) > MAX_ENTRIES:
            raise HttpError(
                f"the request has {len(listed)} {what}; the limit is {MAX_ENTRIES}", 413
            )
    texts = [request.id, *request.outputs, *(tensor.name for tensor in request.inputs)]
    texts += [f"{name}{value}" for name, value in request.parameters.items()]
    if sum(map(len, texts)) > _MAX_EXTRAS:
        raise HttpError(
            f"the request's id, names and parameters exceed {_MAX_EXTRAS} characters: "
            "send long values as tensors",
            413,
        )


def parse_plain(
    text: bytes, decoder: "msgspec.json.Decoder[S]", fewest_keys: Callable[[S], int]
) -> S | None:
    """Parse standard JSON of just that type, with no repeated key, or else return None."""
    try:
        value = decoder.decode(text)
        # Each key has a colon. One that was dropped, as unknown or repeated, takes its own along.
        if (colons := text.count(b":")) == fewest_keys(value):
            return value
        is_whole = msgspec.json.encode(value).count(b":") == colons
    except (ValueError, RecursionError):
        return None
    return value if is_whole and b"\\u003" not in text else None


def parse_object(text: bytes, decoder: json.JSONDecoder = _decoder) -> Any:
    """Parse a JSON object, as a dict or as the tuple that another `decoder` makes of it."""
    try:
        value = decoder.decode(text.removeprefix(codecs.BOM_UTF8).decode())
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except ValueError as error:
        raise ValueError(f"failed to parse the request JSON buffer: {error}") from None
    if not isinstance(value, dict | tuple):
        raise ValueError("the request must be a JSON object")
    return value


def flatten(data: Any) -> list[Any]:
    values = data if type(data) is list else [data]
    if list not in map(type, values):
        return values
    _extend(flat := list[Any](), values, 1)
    return flat


def _extend(flat: list[Any], values: list[Any], depth: int) -> None:
    if depth == MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    for value in values:
        if type(value) is not list:
            flat.append(value)
            continue
        check_cancelled()
        if list in map(type, value):
            _extend(flat, value, depth + 1)
        else:
            flat += value


def pack(values: list[Any], datatype: str) -> bytes:
    code, allowed, kind = _FORMS[datatype]
    if not allowed.issuperset(map(type, values)):
        index = next(index for index, value in enumerate(values) if type(value) not in allowed)
        problem = f"attempt to access JSON non-{kind} as {'double' if kind == 'number' else kind}"
        raise ValueError(f"{problem}: element {index} is {_shown(values[index])}")
    if datatype == "BYTES":
        return pack_strings([value.encode() for value in values])
    try:
        return _pack_numbers(values, code, datatype)
    except (OverflowError, struct.error):
        index = _first_unfit(values, code, datatype)
        shown = _shown(values[index])
        raise ValueError(f"element {index} is {shown}, which does not fit {datatype}") from None


@lru_cache(256)
def packer(datatype: str, shape: tuple[int, ...]) -> Callable[..., bytes]:
    """Return a function that packs what `parse_plain` read from text with no booleans.

    It refuses any wrong value. A type or shape that needs `pack` raises `KeyError`.
    """
    if not (count := math.prod(shape)):  # Data that is no list might pass for an empty one.
        raise KeyError(shape)
    return struct.Struct(f"<{count}{PLAIN[datatype]}").pack


def unpack(tensor: Tensor, bare_scalar: bool = False) -> object:
    """Return a tensor's elements, flat, ready for msgspec."""
    if len(tensor.data) > RUN:
        return msgspec.Raw(joined(long_text(tensor, bare_scalar=bare_scalar)))
    if tensor.datatype == "BYTES":
        values = [str(string, "utf-8") for string in split_strings(tensor.data)]
    else:
        values = np.frombuffer(tensor.data, dtype_of(tensor.datatype)).tolist()
    return _writable(values, tensor.datatype, bare_scalar)


def long_text(tensor: Tensor, *, bare_scalar: bool = False) -> Iterator[bytes]:
    """Yield what `unpack` gives, as JSON, in pieces that each take a few milliseconds."""
    is_bare = bare_scalar and math.prod(tensor.shape) == 1
    yield b"" if is_bare else b"["
    separator = b""
    for run in _string_runs(tensor.data) if tensor.datatype == "BYTES" else _number_runs(tensor):
        yield separator
        separator = b","
        if isinstance(run, list):
            yield msgspec.json.encode(_writable(run, tensor.datatype, False))[1:-1]
        else:
            yield from string_text(run)
    yield b"" if is_bare else b"]"


def string_text(string: Data) -> Iterator[bytes]:
    """Yield UTF-8 text as a JSON string, in pieces that each take a few milliseconds."""
    steps = (string[at : at + _RUN_BYTES] for at in range(0, len(string), _RUN_BYTES))
    texts = codecs.iterdecode(map(bytes, steps), "utf-8")
    return chain([b'"'], (msgspec.json.encode(text)[1:-1] for text in texts), [b'"'])


def _number_runs(tensor: Tensor) -> Iterator[list[Any]]:
    array = np.frombuffer(tensor.data, dtype_of(tensor.datatype))
    return (array[start : start + RUN].tolist() for start in range(0, array.size, RUN))


def _string_runs(data: Data) -> Iterator[list[Any] | Data]:
    """Yield lists of short strings, and each long one by itself, still to be decoded."""
    run: list[str] = []
    size = 0
    for string in split_strings(memoryview(data)):
        if run and (size + len(string) > _RUN_BYTES or len(run) == RUN):
            yield run
            run, size = [], 0
        if len(string) > _RUN_BYTES:
            yield string
        else:
            run.append(str(string, "utf-8"))
            size += len(string)
    if run:
        yield run


def put_aside(text: Iterator[bytes], aside: Aside) -> object:
    """Return a placeholder for a long tensor in the message that `write` gets."""
    aside.append(text)
    return msgspec.Raw(b"\0%d\0" % (len(aside) - 1))  # JSON has no such byte.


def write(message: object, aside: Aside) -> bytes:
    """Encode a message. Long tensors are written in steps, since msgspec would hold the GIL."""
    text = msgspec.json.encode(message)
    if not aside:
        return text
    parts = enumerate(text.split(b"\0"))
    return joined(chain.from_iterable(aside[int(p)] if odd % 2 else [p] for odd, p in parts))


def _writable(values: list[Any], datatype: str, bare_scalar: bool) -> object:
    result = values[0] if bare_scalar and len(values) == 1 else values
    if _FORMS[datatype][1] is _NUMBER[0] and not math.isfinite(sum(values)):
        return msgspec.Raw(json.dumps(result, separators=(",", ":")))  # msgspec would write null.
    return result


def parameters(given: dict[str, Any]) -> Parameters:
    for name, value in given.items():
        check_cancelled()
        if not isinstance(value, bool | int | float | str):
            raise ValueError(
                f"parameter '{name}' has invalid type. It should be either 'int', 'bool', or "
                "'string'. A 'double' is allowed too"
            )
        if type(value) is Spelled:
            given[name] = float(value)
        elif not isinstance(value, str) and not (
            -(2**63) <= value < 2**64 if isinstance(value, int) else math.isfinite(value)
        ):
            raise ValueError(f"parameter '{name}' does not fit in 64 bits")
        text(f"{name}{value}", f"parameter '{name}'")
    return given


def text(value: object, what: str) -> str:
    """Check that a value is text. JSON can spell half a surrogate pair, which is not."""
    if not isinstance(value, str):
        raise ValueError(f"Unable to parse {what}: {_shown(value)} is not a string")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"Unable to parse {what}: {error}") from None
    return value


def _pack_numbers(values: list[Any], code: str, datatype: str) -> bytes:
    data = struct.pack(f"<{len(values)}{code}", *values)
    if code not in "efd" or (datatype != "BF16" and math.isfinite(sum(values, 0.0))):
        return data
    array = np.frombuffer(data, f"<{code}")
    if datatype == "BF16":
        with np.errstate(all="ignore"):
            array = array.astype(dtype_of(datatype))
        data = array.tobytes()
    if any(type(values[index]) is not Spelled for index in np.isinf(array).nonzero()[0]):
        raise OverflowError
    return data


def _first_unfit(values: list[Any], code: str, datatype: str) -> int:
    start, end = 0, len(values)
    while end - start > 1:
        middle = (start + end) // 2
        try:
            _pack_numbers(values[start:middle], code, datatype)
        except (OverflowError, struct.error):
            end = middle
        else:
            start = middle
    return start


def _shown(value: object) -> str:
    if type(value) is float and math.isinf(value):
        return "a number beyond 1.8e308"
    return json.dumps(value) if value is None or type(value) is bool else reprlib.repr(value)
