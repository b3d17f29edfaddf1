"""The `Instance` protocol, which a local host and every kind of worker must keep alike."""

import runpy
import socket
from contextlib import asynccontextmanager

import numpy as np
import pytest
import trio
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tercet.model_repo.config.folder import read_folder
from tercet.model_repo.config.options import DEFAULT_OPTIONS
from tercet.model_repo.instances.launch import open_host
from tercet.model_repo.instances.loading import load_host, plan_instances
from tercet.model_repo.ipc import link
from tercet.scheduler.messages import Job, Request, Response
from tercet.scheduler.tensors import Tensor
from tercet.server.net.addresses import Address
from tercet.server.workers.frontend.remote_instance import RemoteInstance
from tercet.server.workers.protocol import messages, sockets
from tercet.server.workers.protocol.handshake import Terms, greet_worker
from tercet.server.workers.protocol.multiplexer import Multiplexer
from tercet.server.workers.worker.catalog import Catalog
from tercet.server.workers.worker.dialer import Dialer
from tercet.server.workers.worker.loader import Loader
from tests.server.workers.support import TOKEN, program
from tests.support.repos import DECOUPLED, X_TO_Y, parameter, write_model
from tests.support.server import PATIENCE

MODEL = """
import asyncio
import numpy as np
import trio
import tercet

ended = []

async def infer(x, context: tercet.Context):
    wishes = context.parameters
    if "call" in wishes:
        x = (await context.infer(wishes["call"], {"x": x}))["y"]
    for number in range(wishes.get("count", 1)):
        yield np.array([x[0] + number + 100 * len(ended)], np.float32)
    if "hold" in wishes:
        await (trio.sleep if trio.lowlevel.in_trio_task() else asyncio.sleep)(3600)
    if "fail" in wishes:
        raise tercet.InferenceError("as asked", tercet.Code.UNSUPPORTED)

def sequence_ended(sequence_id, why):
    ended.append(sequence_id)
"""
TERMS = Terms(PATIENCE, 1 << 30)


class Recorder:
    """Stands in for `InstanceState`, and fails on any report that the protocol does not allow."""

    def __init__(self):
        self.child_calls = []
        self.unfinished = {}  # Each batch's job ids, by its first.
        self.seconds = {}
        self.responses = {}
        self.starts = []
        self.gone = set()
        self._last_job_id = 0
        self._is_calling = False
        self._news = trio.lowlevel.ParkingLot()

    def __getattr__(self, method):
        """Call the instance."""

        def call(*arguments):
            self._is_calling = True
            getattr(self.instance, method)(*arguments)
            self._is_calling = False

        return call

    def send(self, *batch, credit=16, size=1):
        """Each member is a request's parameters. Returns their job ids."""
        x = Tensor.from_numpy("x", np.zeros(size, np.float32))
        jobs = []
        for parameters in batch:
            self._last_job_id += 1
            self.responses[self._last_job_id] = []
            jobs.append(
                Job(self._last_job_id, Request([x], ("y",), "", parameters), credit, 1 << 20)
            )
        job_ids = self.unfinished[jobs[0].job_id] = [job.job_id for job in jobs]
        self.submit(jobs)
        return job_ids

    def values(self, job_id):
        return [r.outputs[0].to_numpy().item() for r in self.responses[job_id] if r.outputs]

    async def until(self, condition):
        with trio.fail_after(PATIENCE):
            while not condition():
                await self._news.park()

    async def until_idle(self):
        await self.until(lambda: not self.unfinished and self.gone == self.responses.keys())

    def _note(self):
        assert not self._is_calling, "it reported before its method had returned"
        self._news.unpark_all()

    def started(self, job_ids):
        self._note()
        assert any(set(job_ids) <= set(batch) for batch in self.unfinished.values())
        assert min(job_ids) > max(self.starts, default=0), "batches start in order, and once"
        assert self.gone.isdisjoint(job_ids)
        self.starts += job_ids

    def responded(self, job_id, response):
        self._note()
        assert job_id in self.starts
        assert job_id not in self.gone
        assert not any(earlier.final for earlier in self.responses[job_id])
        self.responses[job_id].append(response)

    def released(self, job_id, rescheduled=False):
        self._note()
        assert job_id in self.responses.keys() - self.gone
        self.gone.add(job_id)

    def finished(self, first_job_id, seconds):
        self._note()
        has_run = any(job_id in self.starts for job_id in self.unfinished.pop(first_job_id))
        assert (seconds is not None) == has_run
        self.seconds[first_job_id] = seconds

    def child_call(self, child_call):
        self._note()
        self.child_calls.append(child_call)


@asynccontextmanager
async def local_host(root, recorder, slots):
    folder = read_folder(root / "model")
    async with open_host("model") as host, trio.open_nursery() as nursery:
        await load_host(host, folder, plan_instances(folder, 1)[0])
        recorder.instance, host.on_child_call = host, recorder.child_call
        nursery.start_soon(host.report_to, recorder)
        yield
        nursery.cancel_scope.cancel()


@asynccontextmanager
async def far_end(listener, recorder):
    def handle(channel, message):
        if isinstance(message, messages.Offer):
            mux.send(channel, messages.Accepted())
        elif isinstance(message, messages.InstanceAdded):
            recorder.instance = RemoteInstance(mux, channel, message.concurrency, lambda: None)
            recorder.instance.state, recorder.instance.on_child_call = (
                recorder,
                recorder.child_call,
            )
            joined.set()
        elif isinstance(message, messages.FromInstance):
            recorder.instance.report(message)

    await trio.lowlevel.wait_readable(listener)
    with listener.accept()[0] as accepted, sockets.adopt(accepted, None, None) as sock:
        await greet_worker(sock, TOKEN.encode(), TERMS)
        mux, joined = Multiplexer(sock, messages.FromWorker, TERMS), trio.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(mux.run, handle)
            await joined.wait()
            yield
            nursery.cancel_scope.cancel()


@asynccontextmanager
async def remote_host(root, recorder, slots):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with trio.open_nursery() as nursery:
            catalog = Catalog(nursery)
            await Loader(catalog, nursery, DEFAULT_OPTIONS).load([root], ())
            catalog.open(complete=True)
            dialer = Dialer([Address(*listener.getsockname())], None, TOKEN, None, 0)
            nursery.start_soon(dialer.run, catalog)
            async with far_end(listener, recorder):
                yield
            nursery.cancel_scope.cancel()


def on_loop(loop):
    @asynccontextmanager
    async def remote_program(root, recorder, slots):
        model = runpy.run_path(root / "model/1/model.py")

        async def handler(request, context):
            stream = model["infer"](request["tensors"]["x"], context)
            try:
                async for y in stream:
                    yield {"tensors": {"y": y}}
            finally:
                await stream.aclose()

        config = ModelConfig(sequence_batching={}, model_transaction_policy={"decoupled": True})
        options = {
            "config": config,
            "concurrency": slots,
            "sequence_ended": model["sequence_ended"],
        }
        with (
            socket.create_server(("127.0.0.1", 0)) as listener,
            program(str(Address(*listener.getsockname())), loop=loop) as worker,
        ):
            worker.register(handler, model="model", **options)
            worker.start()
            async with far_end(listener, recorder):
                yield

    return remote_program


KINDS = {
    "local host": local_host,
    "remote host": remote_host,
    "Trio program": on_loop("trio"),
    "asyncio program": on_loop("asyncio"),
}


async def answers_in_order(recorder):
    [one], [two, three] = recorder.send({"count": 3}), recorder.send({"count": 0}, {"fail": True})
    await recorder.until_idle()
    assert (recorder.values(one), recorder.values(two)) == ([0, 1, 2], [])
    assert all(recorder.responses[job_id][-1].final for job_id in (one, two, three))
    last = recorder.responses[three][-1]
    assert (last.error, last.code.name) == ("as asked", "UNSUPPORTED")


async def stops_what_is_cancelled_and_nothing_else(recorder):
    gone, kept = recorder.send({"hold": True}, {"count": 3}, credit=1)
    await recorder.until(lambda: recorder.values(gone) and recorder.values(kept))
    recorder.cancel(gone)
    recorder.credit(kept, 10, 0)
    await recorder.until_idle()
    assert (recorder.values(gone), recorder.values(kept)) == ([0], [0, 1, 2])


async def never_starts_what_a_cancel_has_overtaken(recorder):
    [large] = recorder.send({}, size=4 << 20)
    recorder.cancel(large)
    await recorder.until_idle()
    dropped, kept = recorder.send({}, {}, size=2 << 20)
    recorder.cancel(dropped)
    await recorder.until_idle()
    assert {large, dropped, kept} & set(recorder.starts) == {kept}


async def sends_only_what_it_has_credit_for(recorder):
    [job_id] = recorder.send({"count": 1000}, credit=2)
    for total in (2, 5):
        await recorder.until(lambda total=total: len(recorder.values(job_id)) >= total)
        await trio.sleep(0.02)
        assert recorder.values(job_id) == list(range(total))
        recorder.credit(job_id, 3, 0)
    recorder.cancel(job_id)
    await recorder.until_idle()


async def runs_as_many_batches_as_it_declares(recorder):
    slots = recorder.instance.concurrency
    held = [recorder.send({"hold": True})[0] for _ in range(slots)]
    await recorder.until(lambda: all(map(recorder.values, held)))
    if slots == 1:  # It may be sent more, which waits.
        [dropped], [kept] = recorder.send({}), recorder.send({})
        recorder.cancel(dropped)
        await trio.sleep(0.02)
        assert recorder.starts[-1] == held[0]
    for job_id in held:
        recorder.cancel(job_id)
    await recorder.until_idle()
    assert slots > 1 or recorder.starts[-2:] == [held[0], kept]


async def asks_for_calls_under_its_job_ids(recorder):
    [job_id] = recorder.send({"call": "other"})
    await recorder.until(lambda: recorder.child_calls)
    invoke = recorder.child_calls.pop()
    assert (invoke.model, invoke.job_ids) == ("other", [job_id])
    y = Tensor.from_numpy("y", np.array([7], np.float32))
    recorder.reply(link.Reply(invoke.number, Response([y])))
    await recorder.until_idle()
    assert (recorder.values(job_id), recorder.child_calls) == ([7], [])


async def abandons_the_calls_of_what_is_cancelled(recorder):
    [job_id] = recorder.send({"call": "other"})
    await recorder.until(lambda: recorder.child_calls)
    recorder.cancel(job_id)
    await recorder.until(lambda: len(recorder.child_calls) == 2)
    invoke, abandon = recorder.child_calls
    assert abandon == link.Abandon(invoke.number, for_good=True)
    recorder.reply(link.Reply(invoke.number, Response.failure("cancelled")))
    await recorder.until_idle()


async def hears_of_a_sequences_end_before_later_work(recorder):
    recorder.end_sequence(5, "timeout")
    [job_id] = recorder.send({})
    await recorder.until_idle()
    assert recorder.values(job_id) == [100]


async def reports_on_work_that_came_with_a_sequences_end(recorder):
    [held] = recorder.send({"hold": True})
    await recorder.until(lambda: recorder.values(held))
    [job_id] = recorder.send({})
    recorder.end_sequence(6, "timeout")
    await trio.sleep(0.02)  # A busy host then finds both at once.
    recorder.cancel(held)
    await recorder.until_idle()
    assert recorder.responses[job_id][-1].final


@pytest.mark.parametrize("slots", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
async def test_the_contract(tmp_path, kind, slots):
    config = X_TO_Y + DECOUPLED + "sequence_batching {}\n" + parameter("max_concurrency", slots)
    write_model(tmp_path, "model", config, MODEL)
    async with KINDS[kind](tmp_path, recorder := Recorder(), slots):
        assert recorder.instance.concurrency == slots
        await answers_in_order(recorder)
        await stops_what_is_cancelled_and_nothing_else(recorder)
        await never_starts_what_a_cancel_has_overtaken(recorder)
        await sends_only_what_it_has_credit_for(recorder)
        await runs_as_many_batches_as_it_declares(recorder)
        await asks_for_calls_under_its_job_ids(recorder)
        await abandons_the_calls_of_what_is_cancelled(recorder)
        await hears_of_a_sequences_end_before_later_work(recorder)
        await reports_on_work_that_came_with_a_sequences_end(recorder)
