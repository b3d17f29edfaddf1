"""The messages that the server and a host exchange. `framing` turns them into bytes.

The link has three sockets. The work socket carries loading, jobs and all that the host reports. The
signal socket carries cancels and credit, so that they neither queue behind a large tensor nor wait
for a busy model. A signal can therefore overtake its own job, which the host sees from the job's
id, since ids rise. The reply socket answers child calls, since a busy host reads no commands.
"""

from collections.abc import Callable
from typing import Any, Literal

import msgspec

from tercet.model_repo.ipc.problems import Problem
from tercet.model_repo.logging.logs import LogSettings
from tercet.scheduler.custom_metrics import Series
from tercet.scheduler.instance import Reports
from tercet.scheduler.messages import Job, Request, Response, SequenceId

Config = dict[str, Any]  # This is a model's config, as Triton writes it in JSON.


class Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


class Load(Message):
    factory: str  # The host imports this "module:name", and calls it to get its `Backend`.
    config: Config
    folder: str  # This is the model's folder, which holds the version's.
    version: int
    instance_name: str
    instance_kind: str
    instance_index: int
    device: int = 0
    backend_file: str = ""  # This is the `model.py` of a Python-based backend.
    auto_complete: bool = True
    settings: dict[str, Any] = {}  # These come from --backend-config.
    archive: str = ""  # The host finds the `Snapshot` of this load here, and in `journal`.
    journal: str = ""


class Initialize(Message):
    config: Config  # The server has checked what was `Described`, and filled in its defaults.


class Submit(Message):
    jobs: list[Job]


class EndSequence(Message):
    sequence: SequenceId
    why: str


class Stop(Message):
    pass


class Cancel(Message):
    job_id: int


class Credit(Message):
    job_id: int
    count: int
    size: int


class Interrupt(Message):
    pass


class Logging(Message):
    """The server sends its log settings before `Load`, and again whenever they change."""

    settings: LogSettings


class Described(Message):
    config: Config  # It includes whatever the model's own files add.
    concurrency: int = 1
    any_shape: list[tuple[str, str]] = []  # Each ("input" or "output", name) may have any rank.
    notes: list[Problem] = []
    remark: str = ""  # The start-up table shows this.
    calls_models: bool = False
    details: dict[str, Any] = {}  # These become `ModelSpec.details`.


class Ready(Message):
    pass


class LoadFailed(Message):
    problem: Problem


class Started(Message):
    job_ids: list[int]


class Responded(Message):
    job_id: int
    response: Response


class SendBlocked(Message):
    job_id: int


class Released(Message):
    job_id: int
    rescheduled: bool = False


class Finished(Message):
    first_job_id: int
    seconds: float | None


class Measured(Message):
    """The value of one of Tercet's own gauges. The server sums it over the model's instances."""

    name: str
    description: str
    value: int | float


class Recorded(Message):
    """The running total of a metric that the model has defined."""

    series: Series


class Invoke(Message):
    """Call a model, and read its first response. The caller numbers its child calls."""

    number: int
    job_ids: list[int]  # The call is made for these jobs.
    model: str
    version: int | None
    request: Request
    stream: bool
    blocking: bool  # The host does nothing else until the reply.
    cleanup: bool = False  # It must run although its jobs are cancelled. Only `Abandon` stops it.


class Read(Message):
    number: int


class Abandon(Message):
    number: int
    for_good: bool = False  # No `Read` follows.


class Manage(Message):
    number: int
    job_ids: list[int]
    action: Literal["load", "unload", "ready"]
    model: str
    version: int | None = None
    config: str = ""
    files: dict[str, bytes] = {}
    dependents: bool = False


class Reply(Message):
    """The server sends exactly one reply for each `Invoke`, `Read` and `Manage`."""

    number: int
    response: Response


Command = Load | Initialize | Submit | EndSequence | Stop
Signal = Cancel | Credit | Interrupt | Logging
ChildCallMessage = Invoke | Read | Abandon | Manage
Progress = Started | Responded | SendBlocked | Released | Finished | Measured | Recorded
Report = Described | Ready | LoadFailed | Progress | ChildCallMessage

_encoder = msgspec.msgpack.Encoder()


def handlers(reports: Reports) -> dict[type, Callable[..., None]]:
    """Map each kind of `Progress` to the method that takes its fields."""
    return {
        Started: reports.started,
        Responded: reports.responded,
        SendBlocked: reports.send_blocked,
        Released: reports.released,
        Finished: reports.finished,
        Measured: reports.measured,
        Recorded: reports.recorded,
    }


def check(message: Message) -> None:
    """Raise now for any value from a model that would make the other end close the link."""
    if isinstance(message, Invoke):
        request = msgspec.structs.replace(message.request, inputs=[])
        names = [tensor.name for tensor in message.request.inputs]
        msgspec.msgpack.decode(_encoder.encode(names), type=list[str])
        message = msgspec.structs.replace(message, request=request)
    msgspec.msgpack.decode(_encoder.encode(message), type=type(message))
