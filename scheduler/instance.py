"""The one protocol between the scheduler and whatever runs a model."""

from typing import Protocol

from tercet.scheduler.custom_metrics import Series
from tercet.scheduler.messages import Job, Response, SequenceId


class Instance(Protocol):
    """A running copy of a model. No method blocks, and none makes a report before it returns."""

    @property
    def concurrency(self) -> int:
        """How many batches it runs at once. If that is one, it may be sent more to queue."""

    def submit(self, batch: list[Job]) -> None: ...

    def cancel(self, job_id: int) -> None:
        """Tell the job's model, or release the job if it has not started."""

    def credit(self, job_id: int, count: int, size: int) -> None:
        """Widen the job's window by `count` responses and `size` bytes."""

    def end_sequence(self, sequence: SequenceId, why: str) -> None:
        """Tell the model, before any later batch, that a sequence has ended early."""

    def interrupt(self) -> None:
        """Break into the running work, all of which is cancelled."""

    def terminate(self) -> None:
        """Stop by force, and detach from the model."""


class Reports(Protocol):
    """What an instance tells the `InstanceState` that it got from `DynamicBatcher.attach`.

    Each batch is reported in the order of submission: `started` with the jobs that were not
    cancelled, if there are any, and `finished` when its slot is free. Each job is `responded` any
    number of times and then `released` once, before or after its batch has finished.
    """

    def started(self, job_ids: list[int]) -> None: ...

    def responded(self, job_id: int, response: Response) -> None: ...

    def send_blocked(self, job_id: int) -> None: ...

    def released(self, job_id: int, rescheduled: bool = False) -> None: ...

    def finished(self, first_job_id: int, seconds: float | None) -> None: ...

    def measured(self, name: str, description: str, value: float) -> None: ...

    def recorded(self, series: Series) -> None: ...
