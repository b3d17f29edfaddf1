"""Decompression stops at its limits, and takes memory only for what is there."""

import gzip

import pytest

from tercet.scheduler.errors import InferenceError
from tercet.server.net.compression import ENCODINGS, compress_parts, inflate
from tercet.server.net.memory import RequestBudget

DATA = bytes(range(256)) * (3 << 12)


def compress(data, encoding):
    return b"".join(compress_parts([data[:3], memoryview(data)[3:]], encoding))


async def decompress(data, encoding, limit=2**60):
    return await inflate(data, encoding, limit, RequestBudget(0).claim())


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("data", [b"", b"small", DATA], ids=len)
async def test_a_limit_larger_than_memory(encoding, data):
    assert await decompress(compress(data, encoding), encoding) == data


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("limit", [10, 1 << 20, len(DATA) - 1])
async def test_it_stops_just_past_the_limit(encoding, limit):
    plain = await decompress(compress(DATA, encoding), encoding, limit)
    assert DATA.startswith(plain)
    assert limit < len(plain) <= limit + (64 << 10)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("harm", [lambda data: data[:-1], lambda data: data + b"more"])
async def test_data_must_end_with_its_stream(encoding, harm):
    with pytest.raises(ValueError, match=r"does not end|incorrect header"):
        await decompress(harm(compress(DATA, encoding)), encoding)


async def test_gzip_may_have_several_members_and_padding():
    data = gzip.compress(DATA) + bytes(20_000) + gzip.compress(b"end") + bytes(3)
    assert await decompress(data, "gzip") == DATA + b"end"


async def test_the_result_is_claimed_as_it_grows():
    budget = RequestBudget(1 << 20)
    budget.claim().resize(1)
    with budget.claim() as claim, pytest.raises(InferenceError, match="try again"):
        await inflate(compress(DATA, "gzip"), "gzip", 2**60, claim)
    assert budget.held == 1
