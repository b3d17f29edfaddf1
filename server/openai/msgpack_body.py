"""Reads the MessagePack bodies that TensorRT-LLM's proxy sends to its servers."""

import msgspec

from tercet.server.openai.errors import ApiError

MSGPACK_HEADER = b"x-trtllm-msgpack"

# For each first byte of a value, these give the width of the number that follows it.
_NUMBERS = dict(zip(range(0xCA, 0xD4), (4, 8, 1, 2, 4, 8, 1, 2, 4, 8), strict=True))
_STRINGS = {0xD9: 1, 0xDA: 2, 0xDB: 4}
_ARRAYS = {0xDC: 2, 0xDD: 4}
_MAPS = {0xDE: 2, 0xDF: 4}
_WIDTHS = _NUMBERS | _STRINGS | _ARRAYS | _MAPS
_NOT_IN_JSON = {*range(0xC4, 0xCA), *range(0xD4, 0xD9)}


def as_json(body: bytes, max_values: int) -> bytes:
    """Convert the body to JSON, so that one parser judges both. Raises `ApiError`."""
    _check_values(body, max_values)
    try:
        return msgspec.json.encode(msgspec.msgpack.decode(body))
    except (ValueError, TypeError, RecursionError) as error:
        raise ApiError(f"the body is not JSON's values in MessagePack: {error}") from None


def _check_values(body: bytes, most: int) -> None:
    """Count the values before they are decoded, since each byte could become a Python object."""
    at, seen, declared = 0, 0, 1
    while seen < declared and at < len(body):
        first = body[at]
        start, at = at + 1, at + 1 + _WIDTHS.get(first, 0)
        number = int.from_bytes(body[start:at])
        seen += 1
        if first in _NOT_IN_JSON:
            raise ApiError("the body has a MessagePack value that JSON has no type for")
        if 0x80 <= first <= 0x8F or first in _MAPS:
            declared += 2 * (number if first in _MAPS else first - 0x80)
        elif 0x90 <= first <= 0x9F or first in _ARRAYS:
            declared += number if first in _ARRAYS else first - 0x90
        elif 0xA0 <= first <= 0xBF or first in _STRINGS:
            at += number if first in _STRINGS else first - 0xA0
        if declared > most:
            raise ApiError(f"the body has over {most} values", 413)
