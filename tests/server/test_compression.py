"""Decompression stops at its limit, and takes memory only for what is there."""

import pytest

from tercet.server.compression import ENCODINGS, compress, decompress


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_limit_larger_than_memory(encoding):
    assert decompress(compress(b"small", encoding), encoding, 2**60) == b"small"


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("limit", [10, 1 << 20, 3 << 20])
def test_it_stops_one_byte_past_the_limit(encoding, limit):
    data = bytes(range(256)) * (3 << 12)
    assert decompress(compress(data, encoding), encoding, limit) == data[: limit + 1]
