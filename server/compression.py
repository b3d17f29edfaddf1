"""gzip and deflate, with a bound on what a body may grow to."""

import gzip
import io
import zlib

_WBITS = {"gzip": 31, "deflate": 15}
ENCODINGS = tuple(_WBITS)
_STEP = 1 << 20


def compress(data: bytes, encoding: str) -> bytes:
    return zlib.compress(data, 1, _WBITS[encoding])


def decompress(data: bytes | memoryview, encoding: str, limit: int) -> bytes:
    """Stops one byte past `limit`, for the caller to see. Raises `ValueError` for bad data."""
    try:
        if encoding == "gzip":
            return _gunzip(data, limit + 1)
        stream = zlib.decompressobj()
        result = stream.decompress(data, limit + 1)
    except (EOFError, OSError, zlib.error) as error:
        raise ValueError(str(error)) from None
    if len(result) <= limit and (stream.unused_data or not stream.eof):
        raise ValueError("the data does not end where its stream does")
    return result


def _gunzip(data: bytes | memoryview, most: int) -> bytes:
    """In steps, because `read` allocates all that it is asked for, however little there is."""
    result = io.BytesIO()
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
        while part := file.read(min(_STEP, most - result.tell())):
            result.write(part)
    return result.getvalue()
