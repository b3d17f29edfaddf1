"""Large requests: decoded as protobuf would, in steps that a cancel can stop."""

import contextvars
import gc
import itertools
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc.service_pb2 import InferTensorContents

from tercet.scheduler.conversions import cancel_check
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.tensors import pack_strings
from tercet.server.grpc.requests import decode, decode_if_short
from tercet.server.grpc.transport.status import RpcError
from tests.fuzz.grpc import check_request, request_seeds
from tests.support.grpc_loads import MIB, field, swell, typed

LONG = {
    "strings": lambda: typed("BYTES", 500_000, field(8, b"") * 500_000),
    "one string": lambda: typed("BYTES", 1, field(8, bytes(100 * MIB))),
    "integers": lambda: typed("INT8", 4 * MIB, field(2, bytes(4 * MIB))),
    "unpacked integers": lambda: typed("INT64", 500_000, b"\x18\x01" * 500_000),
    "floats": lambda: typed("FP32", 25 * MIB, field(6, bytes(100 * MIB))),
    "fields": lambda: swell() + field(15, b"") * 65_000,
    "inputs": lambda: typed("INT8", 1, field(2, b"\1")) * 4096,
    "an id": lambda: swell(id="é" * (4 * MIB - 100)),
}


@pytest.mark.parametrize("case", LONG)
def test_a_long_decoding_looks_for_its_cancel_every_50_ms(case):
    payload = LONG[case]()
    gc.collect()
    times = [time.thread_time()]

    def convert():
        cancel_check.set(lambda: times.append(time.thread_time()))
        decode(payload).take_request()
        times.append(time.thread_time())

    gc.disable()  # A full collection of the test run's own objects takes longer.
    try:
        contextvars.copy_context().run(convert)
    finally:
        gc.enable()
    assert max(later - earlier for earlier, later in itertools.pairwise(times)) < 0.05


@pytest.mark.parametrize(
    ("datatype", "name", "dtype"),
    [("INT64", "int64", "i8"), ("INT16", "int", "i2"), ("UINT64", "uint64", "u8")],
)
def test_packed_numbers_of_any_length_are_cut_between_numbers(datatype, name, dtype):
    random = np.random.default_rng(0)
    values = np.frombuffer(random.bytes(800_000), dtype)
    values = values >> random.integers(0, 8 * values.itemsize, values.size).astype(dtype)
    contents = InferTensorContents(**{f"{name}_contents": values.tolist()}).SerializeToString()
    [tensor] = decode(typed(datatype, values.size, contents)).take_request().inputs
    assert tensor.data == values.tobytes()


def test_strings_of_any_length_keep_their_order():
    strings = [bytes([n % 256]) * (50_000 if n % 500 == 7 else n % 90) for n in range(5000)]
    contents = InferTensorContents(bytes_contents=strings).SerializeToString()
    [tensor] = decode(typed("BYTES", 5000, contents)).take_request().inputs
    assert tensor.data == pack_strings(strings)


def test_values_stop_being_unpacked_where_the_shape_ends():
    with pytest.raises(InferenceError, match="more values than its shape holds"):
        decode(typed("INT64", 1, field(3, bytes(MIB)))).take_request()


def test_text_has_a_limit_of_its_own():
    with pytest.raises(RpcError, match="over 8388608 bytes"):
        decode(swell(id="i" * 9 * MIB))


def test_a_tensor_is_a_view_only_of_a_message_that_it_fills():
    payload = swell(MIB)
    assert decode_if_short(payload).take_request().inputs[0].data.obj is payload
    padded = payload + field(7, bytes(4 * MIB))
    assert decode_if_short(padded) is None
    assert type(decode(padded).take_request().inputs[0].data) is bytes


@given(st.lists(st.sampled_from([*request_seeds()]) | st.binary(max_size=6), max_size=3))
def test_any_bytes_mean_what_they_mean_to_protobuf(parts):
    check_request(b"".join(parts))
