"""The link to a host, the link to a worker, and the models that a worker offers."""

import struct

import msgspec
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tercet.model_repo.ipc import framing, link
from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.scheduler.custom_metrics import Series
from tercet.scheduler.messages import Job, Request, Response
from tercet.scheduler.tensors import Tensor
from tercet.server.workers.protocol import messages
from tercet.server.workers.protocol.frames import LinkError, Packer, Unpacker
from tercet.server.workers.protocol.offers import differences, spec_of
from tests.fuzz.support import Target, pieces
from tests.soak import catalog
from tests.support.repos import X_TO_Y, step

_LIMIT = 1 << 16
_TENSORS = [Tensor(f"t{size}", "UINT8", (size,), b"x" * size) for size in (40, 2, 50)]
_REQUEST = Request(_TENSORS, ("y",), "id", {"a": 1, "b": 1.5, "c": "d"})
_BOTH_LINKS = [
    link.Submit([Job(1, _REQUEST), Job(2, _REQUEST, slot=3)]),
    link.Reply(1, Response(_TENSORS)),
    link.EndSequence("s", "timeout"),
    link.Credit(1, 2, 3),
    link.Started([1, 2]),
    link.Responded(1, Response(_TENSORS, parameters={"a": True})),
    link.Responded(1, Response.failure("no")),
    link.Finished(1, 0.5),
    link.Recorded(Series("a", "b", "histogram", (("c", "d"),), (1.0, 2.0), [0, 1, 0])),
    link.Invoke(1, [1], "m", None, _REQUEST, False, True),
    link.Manage(1, [], "load", "m", files={"1/model.py": b""}),
]


def _read(feed, refusal, chunks):
    """The messages, encoded so that NaN equals NaN; or None if the link would end."""
    try:
        return msgspec.msgpack.encode([message for chunk in chunks for message in feed(chunk)])
    except refusal:
        return None


def _check_link(data, new_feed, refusal, framed):
    """The bytes are read as a stream, whole and in pieces, and then as the inside of one frame."""
    whole = _read(new_feed(), refusal, [data[1:]])
    assert _read(new_feed(), refusal, pieces(data)) == whole
    inside = _read(new_feed(), refusal, [framed(data[1:])])
    return any(read not in (None, b"\x90") for read in (whole, inside))


def check_host_link(data):
    def new_feed():
        return framing.Reader(link.Report | link.Command | link.Signal | link.Reply, 1).feed

    return _check_link(
        data, new_feed, msgspec.DecodeError, lambda body: struct.pack("<QI", len(body), 0) + body
    )


def host_link_seeds():
    described = link.Described({"name": "m", "input": [{"dims": [1]}]}, notes=[Problem("a")])
    for message in [*_BOTH_LINKS, described]:
        yield b"\x07" + b"".join([*framing.encode([message]), *framing.encode([link.Released(1)])])
        yield b"\xff" + msgspec.msgpack.encode([message])


def check_worker_link(data):
    def new_feed():
        return Unpacker(messages.FromWorker | messages.ToWorker, _LIMIT).feed

    return _check_link(
        data, new_feed, LinkError, lambda body: struct.pack("<BI", 0, len(body)) + body
    )


def worker_link_seeds():
    others = [messages.Hello("a"), messages.Offer(b"config", 1), messages.InstanceAdded(1, 2)]
    for message in [*_BOTH_LINKS, *others]:
        (packer := Packer(_LIMIT)).add(1, message)
        yield b"\x07" + packer.take()
        yield b"\xff" + msgspec.msgpack.encode([(1, message)])
        data = msgspec.msgpack.encode((1, message))
        parts = enumerate([data[:4], data[4:]], 1)
        yield b"\x07" + b"".join(struct.pack("<BI", kind, len(part)) + part for kind, part in parts)


def check_offer(data):
    """A worker's config is refused with a reason, or agrees with itself."""
    endpoint = "generate" if data[:1] == b"\1" else None
    try:
        one, other = (spec_of(messages.Offer(data[1:], 1, endpoint=endpoint)) for _ in range(2))
    except LoadError:
        return False
    assert not differences(one, other)
    return True


def offer_seeds():
    batching = """max_batch_size: 8 dynamic_batching { preferred_batch_size: 4 priority_levels: 2
        default_priority_level: 1 priority_queue_policy { key: 1 value { max_queue_size: 3 } } }"""
    controls = """sequence_batching { direct { minimum_slot_utilization: 0.5 } control_input {
        name: "start" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] } } }"""
    ensemble = f'platform: "ensemble" ensemble_scheduling {{ {step("a", "x", "y")} }}'
    configs = [config for _, config in catalog.LOCAL.values()]
    for text in [*configs, *(X_TO_Y + extra for extra in (batching, controls, ensemble))]:
        config = text_format.Parse(text, ModelConfig(name="m"))
        for kind in (b"\0", b"\1"):
            yield kind + config.SerializeToString(deterministic=True)


TARGETS = {
    "host-link": Target(check_host_link, host_link_seeds),
    "worker-link": Target(check_worker_link, worker_link_seeds),
    "worker-offer": Target(check_offer, offer_seeds),
}
