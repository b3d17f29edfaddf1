"""The client through which a model calls other models, in a host, a worker or a unit test.

It does no I/O. Its owner sends each message, and passes each reply to `ChildCallClient.reply`.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import count

from tercet.model_repo.ipc import link
from tercet.scheduler.messages import Request, Response


class ChildCallClient:
    """Any thread may use it. Finalizers call `send`, so that must leave any write to `flush`."""

    current: "ChildCallClient | None" = None  # The one that `pb_utils` uses.

    def __init__(
        self,
        send: Callable[[link.ChildCallMessage], None],
        flush: Callable[[], None] = lambda: None,
    ) -> None:
        self.send = send
        self.flush = flush
        self._numbers = count(1)
        self._pending: dict[int, Future[Response]] = {}

    def invoke(
        self,
        job_ids: Sequence[int],
        model: str,
        version: int | None,
        request: Request,
        *,
        stream: bool,
        cleanup: bool,
        blocking: bool = False,
    ) -> "ChildCall":
        number = next(self._numbers)
        invoke = link.Invoke(number, [*job_ids], model, version, request, stream, blocking, cleanup)
        return ChildCall(self, number, self.request(invoke))

    def manage(self, message: link.Manage) -> Response:
        message.number = next(self._numbers)
        return self.request(message).result()

    def request(self, message: link.Invoke | link.Read | link.Manage) -> Future[Response]:
        link.check(message)
        future = self._pending[message.number] = Future()
        future.set_running_or_notify_cancel()
        self.send(message)
        self.flush()
        return future

    def reply(self, reply: link.Reply) -> None:
        self._pending.pop(reply.number).set_result(reply.response)


class ChildCall:
    """One call to another model. It is cancelled when it is closed or dropped."""

    def __init__(self, client: ChildCallClient, number: int, first: Future[Response]) -> None:
        self.ended = False
        self._client = client
        self._number = number
        self._next: Future[Response] | None = first

    def __del__(self) -> None:
        if not self.ended:  # A finalizer may run inside any lock, so it must not flush.
            self.ended = True
            self._client.send(link.Abandon(self._number, for_good=True))

    def peek(self) -> Future[Response]:
        """Request the next response, which stays the next one until it is taken."""
        if self._next is None:
            self._next = self._client.request(link.Read(self._number))
        return self._next

    def take(self) -> Response:
        """Block until the next response has arrived, and return it."""
        response = self.peek().result()
        self._next, self.ended = None, response.final
        return response

    def close(self) -> None:
        self.__del__()
        self._client.flush()

    def cancel(self) -> None:
        """Cancel the call but keep it readable. Unless it had finished, it ends with an error."""
        if not self.ended:
            self._client.send(link.Abandon(self._number))
            self._client.flush()
