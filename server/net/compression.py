"""gzip and deflate, in steps that can be cancelled, with a bound on what a body may grow to."""

import io
import zlib
from collections.abc import Iterable, Iterator

from tercet.scheduler.conversions import check_cancelled
from tercet.scheduler.tensors import Data
from tercet.server.net.memory import Claim
from tercet.server.net.offload import SHORT, offload

_WBITS = {"gzip": 31, "deflate": 15}
ENCODINGS = tuple(_WBITS)
_STEP = 64 << 10
_INPUT_STEP = 8 << 10  # Each gzip member copies the rest of it, and a member may be 20 bytes.
_UNCOUNTED = 1 << 20  # Decompression may run this far ahead of its claim.


def compress_parts(parts: Iterable[Data], encoding: str) -> list[bytes]:
    """Compress the parts as one stream, and return it in pieces."""
    stream, pieces = zlib.compressobj(1, wbits=_WBITS[encoding]), []
    for part in parts:
        for start in range(0, len(part), _STEP):
            check_cancelled()
            if piece := stream.compress(memoryview(part)[start : start + _STEP]):
                pieces.append(piece)
    return [*pieces, stream.flush()]


async def inflate(data: Data, encoding: str, limit: int, claim: Claim) -> bytes:
    """Decompress, and add the result to `claim` as it grows. Raises `InferenceError` if it cannot.

    Stops a little past `limit`, for the caller to see. Raises `ValueError` for bad data.
    """
    result, pieces = io.BytesIO(), _inflated(data, encoding)
    before, goal = claim.size, SHORT
    while True:
        has_ended = await offload(max(goal, len(data)), _fill, result, pieces, min(goal, limit))
        if result.tell() > limit:
            return result.getvalue()
        claim.resize(before + result.tell())
        if has_ended:
            return result.getvalue()
        goal = min(4 * goal, goal + _UNCOUNTED)


def _fill(result: io.BytesIO, pieces: Iterator[bytes], goal: int) -> bool:
    """Return whether the data ended before `result` had passed `goal`."""
    try:
        for piece in pieces:
            check_cancelled()
            result.write(piece)
            if result.tell() > goal:
                return False
    except zlib.error as error:
        raise ValueError(str(error)) from None
    return True


def _inflated(data: Data, encoding: str) -> Iterator[bytes]:
    stream = zlib.decompressobj(_WBITS[encoding])
    for start in range(0, len(data), _INPUT_STEP):
        rest = bytes(data[start : start + _INPUT_STEP])
        while rest:
            if stream.eof:
                if encoding != "gzip":
                    raise ValueError("the data does not end where its stream does")
                if not (rest := rest.lstrip(b"\0")):  # Zeros may pad a gzip member.
                    yield b""
                    break
                stream = zlib.decompressobj(_WBITS[encoding])
            yield stream.decompress(rest, _STEP)
            rest = stream.unused_data if stream.eof else stream.unconsumed_tail
    if not stream.eof and (data or encoding != "gzip"):
        raise ValueError("the data does not end where its stream does")
