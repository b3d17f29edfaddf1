"""Tell a model's code from the host's, since an interrupt may break only into the first."""

from collections.abc import Awaitable, Callable
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")


class Interrupted(BaseException):
    """The host raises this inside cancelled work that still runs after `cancel_grace_ms`."""


class Stopped(BaseException):
    """The host raises this at a checkpoint of cancelled work, such as a PyTorch module's call."""


def call_model(function: Callable[..., T], /, *args: Any) -> T:
    return function(*args)


async def await_model(awaitable: Awaitable[T]) -> T:
    return await awaitable


def in_model_code(frame: FrameType | None) -> bool:
    """Whether the nearest frame of ours, or of Trio's core, is `call_model` or `await_model`."""
    while frame is not None:
        if frame.f_code in (call_model.__code__, await_model.__code__):
            return True
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("tercet.", "trio._core")) and "INTERRUPTIBLE" not in frame.f_globals:
            return False
        frame = frame.f_back
    return False
