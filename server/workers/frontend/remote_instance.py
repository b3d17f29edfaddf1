"""A worker's instance as a front end sees it: an `Instance` on one channel of the link.

The scheduler trusts its instances, so each report is checked here before it is passed on.
"""

import math
import re
from collections.abc import Callable
from contextlib import ExitStack

import trio
from msgspec.structs import astuple

from tercet.model_repo.instances.child_calls import ChildCallServer
from tercet.model_repo.ipc import link
from tercet.scheduler.dynamic_batcher import DynamicBatcher
from tercet.scheduler.errors import Code
from tercet.scheduler.messages import Job, Response, SequenceId
from tercet.scheduler.tensors import ITEM_SIZES, Tensor
from tercet.scheduler.window import Window
from tercet.server.workers.protocol import messages
from tercet.server.workers.protocol.frames import LinkError, TooLongError
from tercet.server.workers.protocol.multiplexer import Multiplexer

_INSTANCES = ("tercet_remote_instances", "Instances that workers have attached")
_GAUGE_NAME = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]*")
_MAX_GAUGES = 64
_MAX_SECONDS = 1e9


class RemoteInstance:
    on_child_call: Callable[[link.ChildCallMessage], None]
    is_attached = True

    def __init__(
        self,
        mux: Multiplexer[messages.FromWorker],
        channel: int,
        slots: int,
        on_busy_change: Callable[[], None],
    ) -> None:
        self._slots = slots
        self._mux = mux
        self._channel = channel
        self._on_busy_change = on_busy_change
        self._busy = False
        self._unfinished: set[int] = set()  # This holds each batch's first job id.
        self._gauges: set[tuple[str, str]] = set()
        self._unstarted: set[int] = set()
        self._windows: dict[int, Window] = {}
        self._attachment = ExitStack()

    def attach(self, model: DynamicBatcher, child_calls: ChildCallServer) -> None:
        self._attachment.callback(child_calls.abandon_all)
        self.state = child_calls.instance_state = self._attachment.enter_context(model.attach(self))
        self.state.measured(*_INSTANCES, 1)

    async def drain(self) -> None:
        """Stop giving the instance work, and wait until it is idle or detached."""
        with trio.CancelScope() as scope:
            self._attachment.callback(scope.cancel)
            if self.is_attached:
                await self.state.drain().wait()

    def detach(self) -> None:
        self.is_attached = False
        self._attachment.close()

    @property
    def concurrency(self) -> int:
        return min(self._slots, len(self._unfinished)) if self._busy else self._slots

    def submit(self, batch: list[Job]) -> None:
        try:
            self._mux.send(self._channel, link.Submit(batch))
        except TooLongError as error:
            # Sending it would end this link, and then the link of each worker that retried it.
            trio.lowlevel.current_trio_token().run_sync_soon(self._refuse, batch, str(error))
            return
        for job in batch:
            self._windows[job.job_id] = Window(job.credit, job.credit_bytes)
            self._unstarted.add(job.job_id)
        if not self._unfinished:
            self._mux.flush()
        self._unfinished.add(batch[0].job_id)

    def cancel(self, job_id: int) -> None:
        if job_id in self._windows:
            self._mux.send_urgent(self._channel, link.Cancel(job_id))

    def credit(self, job_id: int, count: int, size: int) -> None:
        if window := self._windows.get(job_id):
            window.grant(count, size)
            self._mux.send_urgent(self._channel, link.Credit(job_id, count, size))

    def end_sequence(self, sequence: SequenceId, why: str) -> None:
        self._mux.send(self._channel, link.EndSequence(sequence, why))

    def interrupt(self) -> None:
        self._mux.send_urgent(self._channel, link.Interrupt())

    def terminate(self) -> None:
        self._mux.send_urgent(self._channel, messages.Terminate())

    def reply(self, reply: link.Reply) -> None:
        if not self.is_attached:
            return
        try:
            self._mux.send(self._channel, reply)
        except TooLongError as error:
            self.on_child_call(link.Abandon(reply.number, for_good=True))
            self.reply(link.Reply(reply.number, Response.failure(f"the response has {error}")))

    def report(self, report: messages.FromInstance) -> None:
        """Pass a worker's report to the scheduler. Raises `LinkError` if it is not valid."""
        try:
            if type(report) is link.Started:
                self._note_start(report.job_ids)
            elif type(report) is link.Responded:
                self._check(self._windows[report.job_id], report.response)
                # A job may time out on the worker before it starts.
                if report.job_id in self._unstarted:
                    self._note_start([report.job_id])
                self.state.responded(report.job_id, report.response)
            elif type(report) is link.Released:
                del self._windows[report.job_id]
                self._unstarted.discard(report.job_id)
                self.state.released(report.job_id, rescheduled=report.rescheduled)
            elif type(report) is link.Finished:
                if report.seconds is not None and not 0 <= report.seconds < _MAX_SECONDS:
                    raise LinkError(f"it said that a batch took {report.seconds} s")
                self._unfinished.remove(report.first_job_id)
                self.state.finished(report.first_job_id, report.seconds)
            else:
                self._report_rare(report)
        except KeyError:
            raise LinkError("it reported on work that it did not have") from None

    def _report_rare(self, report: messages.FromInstance) -> None:
        if isinstance(report, link.ChildCallMessage):
            self.on_child_call(report)
        elif isinstance(report, messages.Busy):
            self._busy = report.busy
            self._on_busy_change()
        else:
            if isinstance(report, link.Measured):
                self._check_gauge(report)
            link.handlers(self.state)[type(report)](*astuple(report))

    def _check_gauge(self, gauge: link.Measured) -> None:
        if not _GAUGE_NAME.fullmatch(gauge.name):
            raise LinkError(f"{gauge.name[:100]!r} cannot be a gauge's name")
        self._gauges.add((gauge.name, gauge.description))
        if len(self._gauges) > _MAX_GAUGES:
            raise LinkError(f"one of its instances has over {_MAX_GAUGES} gauges")

    def _note_start(self, job_ids: list[int]) -> None:
        if not self._unstarted.issuperset(job_ids):
            job_ids = [job_id for job_id in job_ids if job_id in self._unstarted]
        if job_ids:
            self._unstarted.difference_update(job_ids)
            self.state.started(job_ids)

    def _check(self, window: Window, response: Response) -> None:
        if not response.final and window.full:
            raise LinkError("it sent a response without credit")
        window.spend(response)
        for tensor in response.outputs or ():
            if not _is_well_formed(tensor):
                raise LinkError(f"its tensor {tensor.name!r} does not hold what its shape implies")

    def _refuse(self, batch: list[Job], problem: str) -> None:
        if self.is_attached:
            failure = Response.failure(f"the request's batch has {problem}", Code.INVALID_ARG)
            self.state.started([job.job_id for job in batch])
            for job in batch:
                self.state.responded(job.job_id, failure)
                self.state.released(job.job_id)
            self.state.finished(batch[0].job_id, None)


def _is_well_formed(tensor: Tensor) -> bool:
    shape, size = tensor.shape, ITEM_SIZES.get(tensor.datatype)
    if shape and min(shape) < 0:
        return False
    if size is not None:
        return len(tensor.data) == size * math.prod(shape)
    # Each string takes at least the four bytes of its length.
    return tensor.datatype == "BYTES" and len(tensor.data) >= 4 * math.prod(shape)
