"""Breaking into model code that ignores a cancel, and never into the host's own."""

from collections.abc import Awaitable, Callable
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

# This module's frames only stand in for the standard library's.
_WRAPPERS = "tercet.model_repo.backends.triton.origin"


class Interrupted(BaseException):
    """Raised inside cancelled work that has outstayed `cancel_grace_ms`."""


def call_model(function: Callable[..., T], /, *args: Any) -> T:
    return function(*args)


async def await_model(awaitable: Awaitable[T]) -> T:
    return await awaitable


def in_model_code(frame: FrameType | None) -> bool:
    """Whether the nearest frame of ours, or of Trio's core, is one of the two above."""
    while frame is not None:
        if frame.f_code in (call_model.__code__, await_model.__code__):
            return True
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("tercet.", "trio._core")) and module != _WRAPPERS:
            return False
        frame = frame.f_back
    return False
