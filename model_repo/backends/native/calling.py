"""Call a native `infer`: an async one on the host's event loop, and a plain one in a thread."""

import inspect
import math
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

import trio

from tercet.model_repo.host.backend import is_async, undecorated
from tercet.model_repo.host.interrupts import await_model

Send = Callable[[Any], Awaitable[bool]]  # It takes an item, and says whether more are wanted.

_ASYNCIO_ERRORS = ("no running event loop", "no current event loop", "unrecognized yield message")


class AsyncInfer:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    async def call(self, arguments: dict[str, Any]) -> Any:
        with _explaining_asyncio():
            return await await_model(self._function(**arguments))

    async def stream(self, arguments: dict[str, Any], send: Send) -> None:
        with _explaining_asyncio():
            async with aclosing(self._function(**arguments)) as items:
                while await send(await await_model(anext(items))):
                    pass


class ThreadedInfer:
    """One call, or one whole stream, stays in one thread, as `with torch.no_grad()` requires."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._unlimited = trio.CapacityLimiter(math.inf)  # `max_concurrency` is the limit.
        self._torch: Any = sys.modules.get("torch")
        self._needs_no_grad = self._torch is not None and not self._torch.is_grad_enabled()

    async def call(self, arguments: dict[str, Any]) -> Any:
        return await trio.to_thread.run_sync(self._call, arguments, limiter=self._unlimited)

    async def stream(self, arguments: dict[str, Any], send: Send) -> None:
        await trio.to_thread.run_sync(self._stream, arguments, send, limiter=self._unlimited)

    def _call(self, arguments: dict[str, Any]) -> Any:
        if (
            self._needs_no_grad
        ):  # The model's file set this, but only for the thread that loaded it.
            self._torch.set_grad_enabled(False)
        return self._function(**arguments)

    def _stream(self, arguments: dict[str, Any], send: Send) -> None:
        items = self._call(arguments)
        try:
            for item in items:
                if not trio.from_thread.run(send, item):
                    break
        finally:
            if inspect.isgenerator(items):
                items.close()


def calling(function: Callable[..., Any]) -> AsyncInfer | ThreadedInfer:
    return AsyncInfer(function) if is_async(undecorated(function)) else ThreadedInfer(function)


@contextmanager
def _explaining_asyncio() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError) as error:
        if not any(text in str(error) for text in _ASYNCIO_ERRORS):
            raise
        raise RuntimeError(
            "`async def infer` runs on Trio, so it cannot await asyncio: use `trio.sleep` and "
            "libraries that support Trio, or write a plain `def infer` and call `asyncio.run` in it"
        ) from error
