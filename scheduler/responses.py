"""The responses of one call that its caller has not yet read. The stream's window bounds them."""

from collections import deque
from collections.abc import Callable

import msgspec
import trio

from tercet.scheduler.messages import Response
from tercet.scheduler.window import Window


class ResponseQueue(msgspec.Struct):
    window: Window
    unread: deque[Response] = msgspec.field(default_factory=deque)
    on_response: Callable[[Response], None] | None = None  # It sees each one before it is read.
    has_streamed: bool = False  # The model has sent a response that was not final.
    has_failed: bool = False  # The model has sent an error.
    has_ended: bool = False  # The caller has read the final response.
    spilled: bool = False  # The window has been widened, which happens at most once.
    _arrived: trio.Event | None = None

    @property
    def awaited(self) -> bool:
        """Whether the caller is waiting for the next response."""
        return self._arrived is not None and not self._arrived.is_set()

    @property
    def size(self) -> int:
        return sum(response.size for response in self.unread)

    def put(self, response: Response) -> None:
        if not response.final:
            self.window.spend(response)
        self.unread.append(response)
        if self.on_response is not None:
            self.on_response(response)
        if self._arrived is not None:
            self._arrived.set()

    async def wait(self) -> None:
        """Return when there is a response to take."""
        if self.unread:
            await trio.lowlevel.checkpoint()
        while not self.unread:
            self._arrived = trio.Event()
            await self._arrived.wait()

    def take(self) -> Response:
        response = self.unread.popleft()
        self.has_ended = response.final
        return response
