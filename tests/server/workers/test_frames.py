"""The link's framing: what is packed comes out, and whatever else arrives is a clear error."""

import struct
import zlib
from itertools import pairwise

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tercet.model_repo.ipc import link
from tercet.scheduler.messages import Response
from tercet.scheduler.tensors import Tensor
from tercet.server.workers.protocol import handshake, messages
from tercet.server.workers.protocol.frames import (
    FRAME_SIZE,
    LinkError,
    Packer,
    TooLongError,
    Unpacker,
)

LIMIT = 4 * FRAME_SIZE
INNER = ("types", "item_type", "item_types", "key_type", "value_type")
UNIONS = st.sampled_from([messages.FromWorker, messages.ToWorker])


def responded(size, job_id=1):
    return link.Responded(job_id, Response([Tensor("y", "UINT8", (size,), bytes(size))]))


def frames(packer):
    return b"".join(iter(lambda: packer.take() if packer else None, None))


def whole(value):
    data = msgspec.msgpack.encode(value)
    return struct.pack("<BI", 0, len(data)) + data


sizes = st.integers(0, 100) | st.builds(
    lambda frames, rest: frames * FRAME_SIZE + rest, st.integers(1, 3), st.integers(-60, 10)
)


@given(st.lists(st.tuples(st.sampled_from(["work", "signal", "take"]), sizes)), st.data())
def test_work_and_urgent_messages_keep_their_order_however_the_bytes_are_cut(steps, data):
    packer, unpacker, stream = Packer(LIMIT), Unpacker(messages.FromWorker, LIMIT), b""
    sent = {link.Responded: [], link.Started: []}
    for number, (step, size) in enumerate(steps):
        if step == "take":
            stream += packer.take() if packer else b""
        else:
            message = responded(size, number) if step == "work" else link.Started([number])
            (packer.add if step == "work" else packer.add_urgent)(number, message)
            sent[type(message)].append((number, message))
    stream += frames(packer)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(stream))))), len(stream)]
    received = [m for start, end in pairwise(cuts) for m in unpacker.feed(stream[start:end])]
    assert {kind: [m for m in received if type(m[1]) is kind] for kind in sent} == sent


def test_a_signal_passes_a_tensor_that_is_half_sent():
    packer, unpacker = Packer(LIMIT), Unpacker(messages.FromWorker, LIMIT)
    packer.add(1, responded(3 * FRAME_SIZE))
    assert unpacker.feed(packer.take()) == []
    packer.add_urgent(1, link.Started([2]))
    assert unpacker.feed(packer.take()) == [(1, link.Started([2]))]
    assert unpacker.feed(frames(packer)) == [(1, responded(3 * FRAME_SIZE))]


def read_or_refuse(union, data):
    try:
        received = Unpacker(union, LIMIT).feed(data)
    except LinkError as error:
        received, refusal = [], str(error)
        assert refusal.startswith("it sent a")
    assert all(isinstance(message, union) for _, message in received)


@given(UNIONS, st.lists(st.tuples(st.integers(0, 3), st.binary())), st.binary())
def test_any_bytes_are_read_or_refused(union, pieces, tail):
    framed = b"".join(struct.pack("<BI", kind, len(data)) + data for kind, data in pieces)
    read_or_refuse(union, framed + tail)


scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text()
values = st.recursive(
    scalars | st.binary(), lambda v: st.lists(v) | st.dictionaries(st.text(), v), max_leaves=12
)


@given(UNIONS, st.lists(values, max_size=5), st.data())
def test_any_fields_under_a_known_tag_are_read_or_refused(union, fields, data):
    kind = data.draw(st.sampled_from(union.__args__))
    read_or_refuse(union, whole([[1, [kind.__name__, *fields]]]))


@given(st.data())
def test_a_damaged_frame_is_read_or_refused(data):
    frame = bytearray(whole([(1, responded(8)), (2, messages.Offer(b"config", 1))]))
    for _ in range(data.draw(st.integers(1, 3))):
        frame[data.draw(st.integers(0, len(frame) - 1))] = data.draw(st.integers(0, 255))
    read_or_refuse(messages.FromWorker, bytes(frame))


def test_deep_nesting_in_a_field_that_is_skipped_is_refused():
    data = b"\x91\x92\x01\x92" + msgspec.msgpack.encode("Draining") + b"\x91" * 200_000 + b"\x00"
    with pytest.raises(LinkError, match="cannot be read"):
        Unpacker(messages.FromWorker, LIMIT).feed(struct.pack("<BI", 0, len(data)) + data)


def test_sizes_are_refused_from_the_header_alone():
    with pytest.raises(LinkError, match="4294967295 bytes"):
        Unpacker(messages.FromWorker, LIMIT).feed(b"\x00\xff\xff\xff\xff")
    unpacker, header = Unpacker(messages.FromWorker, LIMIT), struct.pack("<BI", 1, FRAME_SIZE)
    assert unpacker.feed((header + bytes(FRAME_SIZE)) * 4) == []
    with pytest.raises(LinkError, match=f"over {LIMIT} bytes"):
        unpacker.feed(header)


def test_a_message_that_would_be_refused_is_not_sent():
    packer = Packer(LIMIT)
    with pytest.raises(TooLongError, match="--worker-max-message-size"):
        packer.add(1, responded(LIMIT))
    assert not packer


def test_a_front_end_cannot_tell_a_worker_what_to_load():
    with pytest.raises(LinkError, match="Invalid value 'Initialize'"):
        Unpacker(messages.ToWorker, LIMIT).feed(whole([(1, link.Initialize({}))]))


def test_the_links_version_changes_with_its_messages():
    """Note the new sum here, and raise the version if a released peer would misread a message."""

    def shape(kind):
        if isinstance(kind, msgspec.inspect.StructType):
            return [kind.cls.__name__, *([field.name, shape(field.type)] for field in kind.fields)]
        if isinstance(kind, tuple):
            return [shape(each) for each in kind]
        inner = [getattr(kind, name) for name in INNER if hasattr(kind, name)]
        return [type(kind).__name__, *map(shape, inner)]

    schema = shape(msgspec.inspect.multi_type_info([messages.FromWorker, messages.ToWorker]))
    assert (handshake.VERSION, zlib.crc32(repr(schema).encode())) == (2, 2419173692)
