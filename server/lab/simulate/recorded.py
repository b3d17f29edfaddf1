"""Reads an event log into a tree of calls for each request. It keeps facts, and assumes nothing."""

import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.scheduler.events import Event, Kind
from tercet.scheduler.statistics import Cause
from tercet.server.lab.simulate.workload import MAX_REQUESTS, MAX_RESPONSES
from tercet.server.lab.trace.measures import Measures
from tercet.server.lab.trace.reader import Reader
from tercet.server.telemetry.event_log import EventLogError

_MAX_TIME = 1e9  # Past this, a float could not count the microseconds of a run.
_MAX_SIZE = 1 << 31
_STDIN = Path("-")


@dataclass(slots=True, eq=False)
class Batch:
    instance: int | None
    submitted: float
    started: float = math.inf
    members: list["Recorded"] = field(default_factory=list)  # These are the calls that started.


@dataclass(slots=True, eq=False)
class Recorded:
    """One call. A `line` orders events, whose times may be equal."""

    model: str
    line: int
    admitted: float
    size: int
    deadline: float
    is_ensemble: bool
    in_sequence: bool
    found_idle: bool  # No other call of its model was waiting or running when it came.
    found_waiting: int
    last_release: float  # Its model had last released a call at this time, when it came.
    children: list["Recorded"] = field(default_factory=list)
    responses: list[float] = field(default_factory=list)
    response_line: float = math.inf  # This is the line of its first response.
    response_size: int = 0
    batch: Batch | None = None
    queued: bool = False
    cached: bool = False
    cause: Cause | None = None
    left: float | None = None  # When its caller hung up.
    answered: float = math.inf
    told: float | None = None
    interrupted: float | None = None
    killed: bool = False
    ended: float = math.inf  # When its model answered, or else when its work stopped.

    @property
    def is_stream(self) -> bool:
        """Whether it shows that its model can give some other number of responses than one."""
        if self.cause is Cause.DONE:
            return len(self.responses) != 1
        return len(self.responses) > (self.cause is Cause.ERROR)

    def tree(self) -> list["Recorded"]:
        calls = [self]
        for call in calls:
            calls += call.children
        return calls


@dataclass(frozen=True, slots=True)
class Recording:
    requests: list[Recorded]  # These are the clients' requests that the log shows whole.
    measures: Measures
    notes: list[str]


def is_log(path: Path) -> bool:
    """Tell a log from a scenario by its name, or by a first character that TOML cannot have."""
    if path == _STDIN or ".jsonl" in path.suffixes:
        return True
    try:
        if not path.is_file():  # A pipe can be read only once.
            return False
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(256).lstrip().startswith("{")
    except OSError:
        return False


def read_log(path: Path) -> Recording:
    """Raises `LoadError`."""
    history, measures = _History(), Measures()
    source = 0 if path == _STDIN else path
    try:
        with open(source, encoding="utf-8-sig", errors="replace") as file:  # noqa: PTH123
            for event in (reader := Reader(file, str(path))):
                if event is None:
                    history.skip_gap()
                    measures.skip_gap()
                elif problem := history.feed(event, reader.line):
                    raise LoadError(Problem(problem, file=str(path), line=reader.line))
                else:
                    measures.feed(event)
    except OSError as error:
        raise LoadError(Problem(f"cannot read the log: {error.strerror}", file=str(path))) from None
    except EventLogError as error:
        raise LoadError(Problem(str(error))) from None
    requests = sorted(history.requests, key=lambda call: (call.admitted, call.line))
    if not requests:
        raise LoadError(Problem("the log has no whole request to replay", file=str(path)))
    notes = list(reader.flaws)
    if reader.lost:
        notes.append(f"the server dropped {reader.lost:,} events, so the replay's load is too low")
    if partial := measures.requests - len(requests):
        notes.append(f"requests that the log shows only in part are left out: {partial:,}")
    return Recording(requests, measures, notes)


class _History:
    def __init__(self) -> None:
        self.requests: list[Recorded] = []
        self._counts: Counter[Kind] = Counter()
        self._live: dict[int, Recorded] = {}
        self._roots: set[int] = set()
        self._live_counts: Counter[str] = Counter()
        self._waiting: dict[str, set[int]] = {}
        self._released_at: dict[str, float] = {}
        self._batch: tuple[object, Batch] | None = None  # A batch's members are logged together.

    def skip_gap(self) -> None:
        for held in (self._live, self._roots, self._live_counts, self._waiting):
            held.clear()

    def feed(self, event: Event, line: int) -> str | None:
        """Return what is wrong, if the log cannot be replayed."""
        self._counts[event.event] += 1
        if not 0 <= event.time <= _MAX_TIME:
            return f"a time must be from 0 to {_MAX_TIME:,.0f} seconds; got {event.time:g}"
        if not 0 <= (event.bytes or 0) <= _MAX_SIZE:
            return f"a replay takes sizes from 0 to {_MAX_SIZE:,} bytes; got {event.bytes}"
        if (call := self._live.get(event.request)) is not None:
            self._update(call, event, line)
        elif event.event is Kind.ADMITTED:
            self._admit(event, line)
        if self._counts[Kind.ADMITTED] > MAX_REQUESTS:
            excess = f"{MAX_REQUESTS:,} requests and steps"
        elif self._counts[Kind.RESPONSE] > MAX_RESPONSES:
            excess = f"{MAX_RESPONSES:,} responses"
        else:
            return None
        return f"a replay may have {excess}; keep the lines before this one, with `head`"

    def _admit(self, event: Event, line: int) -> None:
        if event.parent is not None and event.parent not in self._live:
            return
        call = self._live[event.request] = Recorded(
            model=event.model,
            line=line,
            admitted=event.time,
            size=event.bytes or 0,
            deadline=math.inf if event.deadline is None else event.deadline,
            is_ensemble=event.ensemble,
            in_sequence=event.sequence is not None,
            found_idle=not self._live_counts[event.model],
            found_waiting=len(self._waiting.setdefault(event.model, set())),
            last_release=self._released_at.get(event.model, 0),
        )
        self._live_counts[event.model] += 1
        if event.parent is None:
            self._roots.add(event.request)
        else:
            self._live[event.parent].children.append(call)

    def _update(self, call: Recorded, event: Event, line: int) -> None:
        time, waiting = max(event.time, call.admitted), self._waiting[call.model]
        match event.event:
            case Kind.QUEUED:
                call.queued = True
                waiting.add(event.request)
            case Kind.CACHED:
                call.cached = True
            case Kind.SUBMITTED:
                waiting.discard(event.request)
                key = (call.model, event.instance, event.batch)
                if self._batch is None or self._batch[0] != key:
                    self._batch = key, Batch(event.instance, time)
                call.batch = call.batch or self._batch[1]
            case Kind.STARTED if call.batch and call not in call.batch.members:
                call.batch.members.append(call)
                call.batch.started = min(call.batch.started, time)
            case Kind.RESPONSE:
                call.responses.append(time)
                call.response_line = min(call.response_line, line)
                call.response_size = event.bytes or 0
            case Kind.HELD:
                call.ended = time
            case Kind.DESERTED:
                call.left = time
            case Kind.ANSWERED:
                waiting.discard(event.request)
                call.cause, call.answered = event.cause, time
                if event.cause in (Cause.CLIENT_LEFT, Cause.SLOW_READER) and call.left is None:
                    call.left = time
            case Kind.TOLD:
                call.told = time
            case Kind.INTERRUPTED:
                call.interrupted = time
            case Kind.KILLED:
                call.killed = True
            case Kind.RELEASED:
                self._release(call, event.request, time)
        # Only the last attempt counts, unless a stream that was rescheduled goes on.
        if event.event in (Kind.QUEUED, Kind.REQUEUED) and call.batch and not call.responses:
            if call in call.batch.members:
                call.batch.members.remove(call)
            call.batch = None

    def _release(self, call: Recorded, number: int, time: float) -> None:
        del self._live[number]
        self._live_counts[call.model] -= 1
        self._released_at[call.model] = time
        call.answered = min(call.answered, time)
        call.ended = min(call.ended, call.answered if call.told is None else time)
        if number in self._roots:
            self._roots.remove(number)
            self.requests.append(call)
