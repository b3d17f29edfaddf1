"""Our side of HTTP/2, against RFC 9113 and beside the `h2` library."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tercet.server.grpc.transport.frames import ErrorCode
from tests.fuzz.http2 import _Listener, compare, ours
from tests.support import grpc_wire as h2
from tests.support.grpc_wire import frame, number

OPENING = h2.GREETING + h2.headers(1, "ModelInfer")
BLOCK = h2.headers(3, "A")[9:]

frames = st.one_of(
    st.builds(h2.headers, st.sampled_from([1, 3, 5]), st.just("ModelInfer")),
    st.builds(
        h2.frame,
        st.integers(0, 11),
        st.sampled_from([0, 1, 4, 5, 8, 0x24, 0x2D]),
        st.sampled_from([0, 1, 2, 3]),
        st.binary(max_size=12) | st.integers(0, 2**32 - 1).map(h2.number),
    ),
)


STREAMS = st.sampled_from([1, 3, 5, 7])
plain_frames = st.one_of(
    st.builds(h2.headers, STREAMS, st.just("ModelInfer")),
    st.builds(
        h2.frame,
        st.just(h2.DATA),
        st.sampled_from([0, h2.END_STREAM]),
        STREAMS,
        st.sampled_from([0, 5, 40_000]).map(bytes),
    ),
    st.builds(
        h2.frame,
        st.just(h2.WINDOW_UPDATE),
        st.just(0),
        st.just(0) | STREAMS,
        st.sampled_from([0, 1, 2**30, 2**31 - 65536, 2**31]).map(h2.number),
    ),
    st.builds(h2.frame, st.just(h2.PING), st.integers(0, 1), st.integers(0, 1), st.just(bytes(8))),
    # Blocks that only name entries of the table, and one that adds an entry.
    st.builds(
        h2.frame,
        st.just(h2.HEADERS),
        st.just(h2.END_HEADERS),
        st.sampled_from([5, 7, 9, 11]),
        st.sampled_from([b"\x83", b"\x83\xbe", b"\x40\x01a\x01b", b"\x40\x01c\x01d"]),
    ),
    st.builds(h2.frame, st.just(h2.RST_STREAM), st.just(0), STREAMS, st.just(h2.number(8))),
)


@given(st.lists(plain_frames | plain_frames | frames, max_size=10), st.integers(1, 200))
def test_any_frames_however_cut_mean_what_they_mean_to_h2(sent, step):
    data = OPENING + b"".join(sent)
    step *= 1 + len(data) // 10_000
    compare([data[start : start + step] for start in range(0, len(data), step)])


def setting(name, value):
    return frame(h2.SETTINGS, 0, 0, name.to_bytes(2) + number(value))


BREACHES = {
    "data on an idle stream": (frame(h2.DATA, 0, 3), ErrorCode.PROTOCOL),
    "data after the end": (frame(h2.DATA, 1, 1) + frame(h2.DATA, 0, 1), ErrorCode.STREAM_CLOSED),
    "past the window": (frame(h2.DATA, 0, 1, bytes(120_000)) * 9, ErrorCode.FLOW_CONTROL),
    "no room for the pad's length": (frame(h2.DATA, 8, 1), ErrorCode.FRAME_SIZE),
    "no room for a priority": (frame(h2.HEADERS, 0x24, 3, b"abc"), ErrorCode.FRAME_SIZE),
    "ids that fall": (h2.headers(5, "A") + h2.headers(3, "A"), ErrorCode.PROTOCOL),
    "a ping inside a block": (
        frame(h2.HEADERS, 0, 3) + frame(6, 0, 0, bytes(8)),
        ErrorCode.PROTOCOL,
    ),
    "another's continuation": (frame(h2.HEADERS, 0, 3) + frame(9, 4, 1, BLOCK), ErrorCode.PROTOCOL),
    "no such table entry": (frame(h2.HEADERS, 4, 3, b"\xfe"), ErrorCode.COMPRESSION),
    "a block that ends early": (frame(h2.HEADERS, 4, 3, b"\x40\x05a"), ErrorCode.COMPRESSION),
    "a larger table": (frame(h2.HEADERS, 4, 3, b"\x3f\xe2\x1f"), ErrorCode.COMPRESSION),
    "endless table sizes": (
        frame(h2.HEADERS, 4, 3, b"\x20\x3f\xe1\x1f" * 5),
        ErrorCode.COMPRESSION,
    ),
    "a block that expands": (frame(h2.HEADERS, 4, 3, b"\x83" * 9000), ErrorCode.ENHANCE_YOUR_CALM),
    "a reset of the connection": (frame(h2.RST_STREAM, 0, 0, number(8)), ErrorCode.PROTOCOL),
    "a short reset": (frame(h2.RST_STREAM, 0, 1, b"x"), ErrorCode.FRAME_SIZE),
    "an empty grant": (frame(h2.WINDOW_UPDATE, 0, 1, number(0)), ErrorCode.PROTOCOL),
    "too much window": (frame(h2.WINDOW_UPDATE, 0, 1, number(2**31 - 1)), ErrorCode.FLOW_CONTROL),
    "the same by a setting": (
        frame(8, 0, 1, number(1)) + setting(4, 2**31 - 1),
        ErrorCode.FLOW_CONTROL,
    ),
    "frames too small": (setting(5, 100), ErrorCode.PROTOCOL),
    "an ack with settings": (frame(h2.SETTINGS, h2.ACK, 0, bytes(6)), ErrorCode.FRAME_SIZE),
    "a ping on a stream": (frame(h2.PING, 0, 1, bytes(8)), ErrorCode.PROTOCOL),
    "a push": (frame(5, 4, 1, number(2)), ErrorCode.PROTOCOL),
}


@pytest.mark.parametrize("case", BREACHES)
def test_a_breach_has_the_code_that_the_rfc_gives(case):
    sent, fault = BREACHES[case]
    assert ours([OPENING + sent]).fault == fault


@pytest.mark.parametrize("sent", [b"GET / HTTP/1.1\r\n", h2.PREFACE + h2.headers(1, "A")])
def test_a_connection_begins_with_the_preface_and_settings(sent):
    assert ours([sent]).fault == ErrorCode.PROTOCOL


def test_what_grpc_has_no_use_for_is_passed_over():
    padded = frame(h2.HEADERS, 0x28, 3, b"\x01\0\0\0\x01\x09" + BLOCK[:9] + b"\0")
    sent = [
        OPENING + frame(2, 0, 9, bytes(5)) + frame(77, 255, 4, b"?") + setting(99, 1),
        padded + frame(h2.CONTINUATION, h2.END_HEADERS, 3, BLOCK[9:]),
        frame(h2.DATA, 8, 3 | 1 << 31, b"\x02ab\0\0") + frame(h2.HEADERS, 5, 3, b"\x83"),
    ]
    assert compare(sent)
    assert ours(sent).streams[3][1:3] == (b"ab", True)


def test_a_call_that_is_cancelled_before_its_headers_leave_harms_no_other():
    """As grpcio 1.67 sends it. The reset may also overtake the headers of an earlier call."""
    sent = [OPENING + frame(h2.RST_STREAM, 0, 5, number(8)) + h2.headers(3, "A")]
    assert compare(sent)
    assert list(ours(sent).streams) == [1, 3]


def test_a_block_may_begin_with_two_table_sizes():
    assert compare([OPENING + frame(h2.HEADERS, 4, 3, b"\x20\x3f\xe1\x1f" + BLOCK)])


def test_others_get_a_turn_after_each_long_header_block():
    http2 = _Listener().http2
    calls = [h2.headers(stream, "A", {"note": str(stream) * 8000}) for stream in (1, 3, 5)]
    assert [http2.newest for _ in http2.receive(h2.GREETING + b"".join(calls))] == [1, 3, 5]


def test_no_turn_ends_between_a_call_s_headers_and_its_message():
    http2 = _Listener().http2
    calls = b"".join(h2.call(stream, "A") for stream in range(1, 400, 2))
    ended = [http2.streams[http2.newest].ended for _ in http2.receive(h2.GREETING + calls)]
    assert set(ended) == {True}
