"""gzip and deflate, with a bound on what a body may grow to."""

import gzip
import io
import zlib

_WBITS = {"gzip": 31, "deflate": 15}
ENCODINGS = tuple(_WBITS)


def compress(data: bytes, encoding: str) -> bytes:
    return zlib.compress(data, 1, _WBITS[encoding])


def decompress(data: bytes | memoryview, encoding: str, limit: int) -> bytes:
    """Stops one byte past `limit`, for the caller to see. Raises `ValueError` for bad data."""
    try:
        if encoding == "gzip":
            with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
                return file.read(limit + 1)
        stream = zlib.decompressobj()
        result = stream.decompress(data, limit + 1)
    except (EOFError, OSError, zlib.error) as error:
        raise ValueError(str(error)) from None
    if len(result) <= limit and (stream.unused_data or not stream.eof):
        raise ValueError("the data does not end where its stream does")
    return result
