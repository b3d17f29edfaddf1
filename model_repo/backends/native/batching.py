"""`tercet.batch`, which marks an `infer` that takes a list of requests."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar, overload

F = TypeVar("F", bound=Callable[..., object])

_MARK = "_tercet_batch"


class BatchLimits(NamedTuple):
    max_size: int
    delay_ms: float


@overload
def batch(max_size: int = 8, *, delay_ms: float = 0) -> Callable[[F], F]: ...
@overload
def batch(max_size: F, /) -> F: ...
def batch(max_size: int | F = 8, *, delay_ms: float = 0) -> F | Callable[[F], F]:
    """Make `infer` a function from a list of requests to a list with a result or error for each.

    A batch has up to `max_size` requests, and waits up to `delay_ms` to fill.
    """
    if callable(max_size):  # The decorator has no parentheses.
        return batch()(max_size)
    if not (type(max_size) is int and 0 < max_size < 2**31):
        raise ValueError(f"`max_size` is a whole number, one or more; got {max_size!r}")
    if not (isinstance(delay_ms, int | float) and 0 <= delay_ms < 2**31):
        raise ValueError(f"`delay_ms` is a number, zero or more; got {delay_ms!r}")

    def mark(function: F) -> F:
        setattr(function, _MARK, BatchLimits(max_size, delay_ms))
        return function

    return mark


def batch_limits(function: object) -> BatchLimits | None:
    return getattr(function, _MARK, None)
