"""The link between the server and a host: its messages. `lanes` frames them.

It has three lanes. The work lane carries loading, jobs and everything that the host reports. The
signal lane carries cancels and credit, so that they neither queue behind a large tensor nor wait
for a busy model. A signal can therefore overtake its own job; rising tickets tell the two apart.
The reply lane answers a model's errands, which it runs while nothing reads the work lane.
"""

from typing import Any, Literal

import msgspec

from tercet.model_repo.ipc.problems import Problem
from tercet.model_repo.logging.logs import LogSettings
from tercet.scheduler.custom_metrics import Series
from tercet.scheduler.instance import Reports
from tercet.scheduler.messages import Job, Request, Response, SequenceId

Config = dict[str, Any]  # A model's config, as Triton writes it in JSON.


class Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


class Load(Message):
    config: Config
    folder: str  # The model's, which holds the version's.
    version: int
    instance_name: str
    instance_kind: str
    instance_index: int
    device: int = 0
    backend_file: str = ""  # The `model.py` of a Python-based backend.
    auto_complete: bool = True
    default_batch_size: int | None = None
    archive: str = ""  # With `journal`, where the host finds the `Snapshot` of this load.
    journal: str = ""
    onnx_threads: dict[str, int] = {}


class Initialize(Message):
    config: Config  # What was `Described`, checked and with its defaults.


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
    """One comes before `Load`, and one with each change."""

    settings: LogSettings


class Described(Message):
    config: Config  # With whatever the model's own files add to it.
    concurrency: int = 1
    any_shape: list[tuple[str, str]] = []  # ("input" or "output", name): no `dims` can say this.
    notes: list[Problem] = []
    remark: str = ""  # For the table of models.
    calls_models: bool = False


class Ready(Message):
    pass


class LoadFailed(Message):
    problem: Problem


class Started(Message):
    job_ids: list[int]

    def deliver(self, instance_state: Reports) -> None:
        instance_state.started(self.job_ids)


class Responded(Message):
    job_id: int
    response: Response

    def deliver(self, instance_state: Reports) -> None:
        instance_state.responded(self.job_id, self.response)


class SendBlocked(Message):
    job_id: int

    def deliver(self, instance_state: Reports) -> None:
        instance_state.send_blocked(self.job_id)


class Released(Message):
    job_id: int
    rescheduled: bool = False

    def deliver(self, instance_state: Reports) -> None:
        instance_state.released(self.job_id, rescheduled=self.rescheduled)


class Finished(Message):
    first_job_id: int
    seconds: float | None

    def deliver(self, instance_state: Reports) -> None:
        instance_state.finished(self.first_job_id, self.seconds)


class Measured(Message):
    """The value of a gauge. The model's is the sum over its instances."""

    name: str
    description: str
    value: int | float

    def deliver(self, instance_state: Reports) -> None:
        instance_state.measured(self.name, self.description, self.value)


class Recorded(Message):
    series: Series

    def deliver(self, instance_state: Reports) -> None:
        instance_state.recorded(self.series)


class Invoke(Message):
    """Call a model, and read its first response. The host numbers its errands."""

    number: int
    job_ids: list[int]  # The jobs that it is for.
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
    """There is one for each `Invoke`, `Read` and `Manage`."""

    number: int
    response: Response


Command = Load | Initialize | Submit | EndSequence | Stop
Signal = Cancel | Credit | Interrupt | Logging
ChildCallMessage = Invoke | Read | Abandon | Manage
Progress = Started | Responded | SendBlocked | Released | Finished | Measured | Recorded
Report = Described | Ready | LoadFailed | Progress | ChildCallMessage

_encoder = msgspec.msgpack.Encoder()


def check(message: Message) -> None:
    """Raise now for values of a model's that the other end would refuse, and end the link for."""
    if isinstance(message, Invoke):
        request = msgspec.structs.replace(message.request, inputs=[])
        names = [tensor.name for tensor in message.request.inputs]
        msgspec.msgpack.decode(_encoder.encode(names), type=list[str])
        message = msgspec.structs.replace(message, request=request)
    msgspec.msgpack.decode(_encoder.encode(message), type=type(message))
