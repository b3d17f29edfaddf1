"""A host process, seen from the server: an `Instance` on the other end of a link."""

import signal
import socket
from collections import deque
from collections.abc import Awaitable, Callable

import msgspec
import trio
from msgspec.structs import astuple

from tercet.model_repo.instances.forks import ForkedProcess
from tercet.model_repo.ipc import framing, link
from tercet.model_repo.ipc.rings import Rings
from tercet.model_repo.logging import logs
from tercet.scheduler.custom_metrics import Key, Series, keep
from tercet.scheduler.instance import Reports
from tercet.scheduler.messages import Job, SequenceId
from tercet.scheduler.tensors import STRIDE, Data

_MOST_QUEUED = 6  # Writing these at once lets the host work while the turn goes on.


class HostGone(Exception):
    """The process has ended. The message says how."""


class _Outbox:
    """An outbox writes the messages of one turn of the event loop together."""

    def __init__(self, sock: socket.socket, rings: Rings | None = None) -> None:
        self._socket = sock
        self._rings = rings
        self._for_ring: deque[Data] = deque()
        self._messages: list[link.Message] = []
        self._unsent: deque[Data] = deque()
        self._writer = trio.lowlevel.ParkingLot()
        self._is_parked = False

    def send(self, message: link.Message, *, now: bool = False) -> None:
        """Queue a message. `now` writes it at once, for a host that is idle."""
        self._messages.append(message)
        if now or len(self._messages) >= _MOST_QUEUED:
            self._send_some()
        if self._is_parked and (self._messages or self._unsent or self._for_ring):
            self._is_parked = False
            self._writer.unpark()

    async def write(self) -> None:
        while True:
            self._send_some()
            if self._unsent:
                await trio.lowlevel.wait_writable(self._socket)
            elif self._for_ring and self._rings:
                await trio.lowlevel.wait_readable(self._rings.socket)
            elif not self._messages:
                self._is_parked = True
                await self._writer.park()

    def _send_some(self) -> None:
        unsent = self._unsent
        if self._messages and not (unsent or self._for_ring):
            frame, *tensors = framing.encode(self._messages)
            self._messages = []
            unsent.append(frame)
            if tensors:
                (unsent if self._rings is None else self._for_ring).extend(tensors)
        try:
            if self._for_ring and self._rings and (counts := self._rings.put(self._for_ring)):
                unsent.append(bytes(unsent.pop()) + counts if unsent else counts)
            while unsent:
                piece = unsent[0]
                sent = self._socket.send(
                    piece if len(piece) < STRIDE else memoryview(piece)[:STRIDE]
                )
                if sent < len(piece):
                    unsent[0] = memoryview(piece)[sent:]
                    return
                unsent.popleft()
        except BlockingIOError:
            pass
        except ConnectionError:  # The reader reports it.
            unsent.clear()
            self._for_ring.clear()


class HostProcess:
    on_child_call: Callable[[link.ChildCallMessage], None]  # Its owner sets this before the load.

    def __init__(self, process: ForkedProcess, rings: Rings, *sockets: socket.socket) -> None:
        work, signals, replies = sockets
        self.concurrency = 1
        self.terminated = False
        self.wait_for_space: Callable[[], Awaitable[None]] | None = None
        self.pid = process.pid
        self.commands = _Outbox(work, rings)
        self.signals = _Outbox(signals)
        self.replies = _Outbox(replies)
        self._early_gauges: dict[str, link.Measured] = {}  # These came while it was loading.
        self._early_series: dict[Key, Series] = {}
        self._unfinished = 0
        self._process = process
        self._socket = work
        self._reader = framing.Reader[link.Report](link.Report, rings=rings)
        self._reports: deque[link.Report] = deque()

    def submit(self, batch: list[Job]) -> None:
        self.commands.send(link.Submit(batch), now=self._unfinished < self.concurrency)
        self._unfinished += 1

    def cancel(self, job_id: int) -> None:
        self.signals.send(link.Cancel(job_id))

    def credit(self, job_id: int, count: int, size: int) -> None:
        self.signals.send(link.Credit(job_id, count, size))

    def end_sequence(self, sequence: SequenceId, why: str) -> None:
        self.commands.send(link.EndSequence(sequence, why))

    def reply(self, reply: link.Reply) -> None:
        self.replies.send(reply, now=reply.response.error is None)

    def interrupt(self) -> None:
        self.signals.send(link.Interrupt())

    def set_log_settings(self, settings: logs.LogSettings) -> None:
        self.signals.send(link.Logging(settings), now=True)

    def terminate(self) -> None:
        self.terminated = True
        self._process.kill()

    async def receive_while_loading(self) -> link.Report:
        """Return the next report that is not a metric or a child call, or raise `HostGone`."""
        while True:
            while not self._reports:
                await self._read()
            report = self._reports.popleft()
            if isinstance(report, link.Measured):
                self._early_gauges[report.name] = report
            elif isinstance(report, link.Recorded):
                keep(self._early_series, report.series)
            elif isinstance(report, link.ChildCallMessage):
                self.on_child_call(report)
            else:
                return report

    def report_early(self, reports: Reports) -> None:
        """Deliver the metrics that the host reported while it was loading."""
        for gauge in self._early_gauges.values():
            reports.measured(*astuple(gauge))
        for series in self._early_series.values():
            reports.recorded(series)

    async def report_to(self, reports: Reports) -> None:
        """Deliver the host's reports until it ends, and then raise `HostGone`."""
        handlers = link.handlers(reports)
        while True:
            self._deliver_all(handlers)
            if self.wait_for_space is not None and self._reader.expects_tensors:
                await self.wait_for_space()  # The host keeps the response until it is read.
            await self._read()

    def start_tasks(self, nursery: trio.Nursery) -> None:
        for outbox in (self.commands, self.signals, self.replies):
            nursery.start_soon(outbox.write)
        nursery.start_soon(self._watch)

    async def _watch(self) -> None:
        """End the link with the process, even if a child of the model keeps its sockets open."""
        await self._process.wait()
        self._socket.shutdown(socket.SHUT_RD)

    async def _read(self) -> None:
        if not self._reader.can_read:
            await trio.lowlevel.wait_readable(self._socket)
        try:
            self._reports += self._reader.read(self._socket)
        except (EOFError, msgspec.DecodeError):
            raise HostGone(await self._exit_reason()) from None
        self._unfinished -= [*map(type, self._reports)].count(link.Finished)

    def _deliver_all(self, handlers: dict[type, Callable[..., None]]) -> None:
        try:
            for report in self._reports:
                if handle := handlers.get(type(report)):
                    handle(*astuple(report))
                elif isinstance(report, link.ChildCallMessage):
                    self.on_child_call(report)
        except KeyError:
            raise HostGone("its process reported on work that it did not have") from None
        finally:
            self._reports.clear()

    async def _exit_reason(self) -> str:
        with trio.move_on_after(1):  # It may be running its exit handlers.
            await self._process.wait()
        self._process.kill()
        status = await self._process.wait()
        if status is None:
            return "its process ended"
        if status >= 0:
            return f"its process exited with status {status}"
        return f"its process died of signal {-status} ({signal.strsignal(-status)})"
