"""A worker whose messages are well formed, and make no sense. Each line is one, as JSON."""

import logging
from contextlib import suppress
from unittest.mock import patch

import msgspec
import trio
import trio.testing
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tercet.model_repo.ipc import link
from tercet.model_repo.repository.manager import open_repository
from tercet.scheduler.custom_metrics import Series
from tercet.scheduler.engine import open_engine
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Request, Response
from tercet.scheduler.tensors import Tensor
from tercet.server.telemetry import metrics
from tercet.server.workers.frontend.registry import Registry
from tercet.server.workers.frontend.worker_connection import WorkerConnection
from tercet.server.workers.protocol import messages
from tercet.server.workers.protocol.frames import LinkError
from tests.fuzz.support import Target
from tests.soak import catalog

_MODELS = ("add_one", "count", "accumulate")  # One batches, one streams, and one has sequences.
_CONFIGS = [
    text_format.Parse(catalog.LOCAL[name][1], ModelConfig(name="m")).SerializeToString()
    for name in _MODELS
]
_X, _Y, _STATE = (Tensor(name, "FP32", (1, 1), bytes(4)) for name in ("x", "y", "after"))
_decode = msgspec.json.Decoder(tuple[int, messages.FromWorker]).decode


class _FakeMultiplexer:
    def __init__(self, sent, attached):
        self._sent, self._attached = sent, attached

    async def run(self, handle):
        handle(*self._sent[0])
        handle(2, messages.InstanceAdded(1, 1))
        self._attached.set()
        for message in self._sent[1:]:
            await trio.sleep(0.01)
            handle(*message)
        await trio.sleep(0.01)
        return "it closed the connection"

    def send(self, *arguments):
        pass

    send_urgent = flush = close = send


async def _run_front_end(sent):
    answers, attached = [], trio.Event()

    async def infer(number):
        await attached.wait()
        parameters = {"sequence_id": number, "sequence_start": True} if is_sequence else {}
        with (
            suppress(InferenceError),
            engine.infer(engine.model("m", None), Request([_X], parameters=parameters)) as call,
        ):
            answers.extend([response async for response in call])

    is_sequence = sent[0][1].config == _CONFIGS[-1]
    # The repository's exit waits for a thread, while the mock clock would pass any deadline.
    async with open_engine() as engine, open_repository(engine, remote=True) as repository:
        with trio.fail_after(3600):
            async with trio.open_nursery() as background:
                async with trio.open_nursery() as callers:
                    for number in (1, 2, 3):
                        callers.start_soon(infer, number)
                    with suppress(LinkError, ExceptionGroup):  # The listener ends only this link.
                        await WorkerConnection(
                            Registry(repository, background), _FakeMultiplexer(sent, attached), ""
                        ).run()
                    metrics.render(engine.statistics())
                await trio.sleep(10)
                assert engine.statistics().live == 0
                background.cancel_scope.cancel()
    return answers


def check_messages(data):
    """The front end outlasts it, and answers and releases every request."""
    sent = [(1, messages.Offer(_CONFIGS[len(data) and data[0] % len(_CONFIGS)], 1))]
    for line in data.splitlines()[1:]:
        with suppress(ValueError, OverflowError, RecursionError):
            message = _decode(line)
            msgspec.msgpack.encode(message)  # JSON has larger numbers than the link does.
            sent.append(message)
    with patch.object(logging.getLogger("tercet"), "disabled", True):
        answers = trio.run(_run_front_end, sent, clock=trio.testing.MockClock(autojump_threshold=0))
    return any(answer.error is None for answer in answers)


def message_seeds():
    start, answer = (2, link.Started([1])), (2, link.Responded(1, Response([_Y, _STATE])))
    finish = [answer, (2, link.Released(1)), (2, link.Finished(1, 0.5))]
    middles = [
        [(2, link.Responded(1, Response([_Y], final=False))), (2, link.SendBlocked(1))],
        [
            (3, messages.InstanceAdded(1, 2)),
            (3, link.Started([1])),
            (3, messages.ChannelClosed(True)),
        ],
        [(2, link.Invoke(1, [1], "m", None, Request([_X]), False, True)), (2, link.Read(1))],
        [(2, link.Abandon(1, True)), (2, link.Manage(2, [1], "ready", "m"))],
        [(2, link.Measured("a", "b", 1)), (2, link.Recorded(Series("c", "d", "counter")))],
        [(2, messages.Busy(True)), (2, messages.RevokeInstance()), (1, messages.Outage("a"))],
        [(0, messages.Draining()), (0, messages.Hello("a"))],
    ]
    for model in range(len(_MODELS)):
        for middle in middles:
            lines = map(msgspec.json.encode, [start, *middle, *finish])
            yield b"\n".join([bytes([model]), *lines, b""])


TARGETS = {"worker-messages": Target(check_messages, message_seeds)}
