"""When a batch of joined rows fails, only the requests that are to blame get the error."""

from collections.abc import Iterator

from tercet.model_repo.backends.arrays import BadInputs
from tercet.model_repo.host.backend import Backend, describe_exception, log
from tercet.model_repo.host.session import Session, Work
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.exception_groups import unwrap_group


def split_failed(
    backend: Backend, session: Session, works: list[Work], error: BaseException
) -> Iterator[list[Work]]:
    """Fail the requests that are known to be at fault, and return the smaller batches to retry.

    The result does not hold the error, whose frames may hold the memory that the batch ran out of.
    """
    error = unwrap_group(error)
    if isinstance(error, BadInputs):  # The model has not run, so even sequences may go on.
        for work, refusal in error.refusals.items():
            backend.fail(session, [work], refusal)
        return _still_wanted(session, [works])
    if (
        len(works) == 1
        or not backend.splits_batches
        or session.controls is not None  # The model may have changed a sequence's state.
        or not isinstance(error, Exception)
    ):
        backend.fail(session, works, error)
        return iter(())
    is_refusal = isinstance(error, InferenceError) and error.code is not Code.INTERNAL
    if not (is_refusal or all(work.cancelled for work in works)):
        # If both halves succeed, this line is the only sign of a model that cannot batch.
        log.warning("splitting a batch of %d that raised %s", len(works), describe_exception(error))
    middle = len(works) // 2
    return _still_wanted(session, [works[:middle], works[middle:]])


def _still_wanted(session: Session, parts: list[list[Work]]) -> Iterator[list[Work]]:
    for part in parts:
        session.read_signals()
        session.fail([work for work in part if work.cancelled], "cancelled")
        session.flush()  # No answer waits for the parts that follow.
        if wanted := [work for work in part if not work.closed]:
            yield session.in_rows(wanted)
