"""The host's end of a model's calls to other models. Any thread may make one."""

import os
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from itertools import count

from tercet.model_repo.host.session import Session
from tercet.model_repo.ipc import framing, link
from tercet.scheduler.messages import Request, Response


class ChildCalls:
    current: "ChildCalls | None" = None

    def __init__(self, session: Session, reply_lane: socket.socket) -> None:
        self.session = session
        self._lane = reply_lane
        self._numbers = count(1)
        self._awaited: dict[int, Future[Response]] = {}
        self._unstarted = threading.Lock()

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
    ) -> "Child":
        number = next(self._numbers)
        invoke = link.Invoke(number, [], model, version, request, stream, blocking, cleanup)
        return Child(self, number, self.ask(invoke, job_ids))

    def manage(self, job_ids: Sequence[int], order: link.Manage) -> Response:
        order.number = next(self._numbers)
        return self.ask(order, job_ids).result()

    def ask(
        self, child_call: link.Invoke | link.Read | link.Manage, job_ids: Sequence[int] = ()
    ) -> Future[Response]:
        link.check(child_call)
        if self._unstarted.acquire(blocking=False):
            threading.Thread(target=self._listen, name="tercet replies", daemon=True).start()
        future = self._awaited[child_call.number] = Future()
        future.set_running_or_notify_cancel()
        if isinstance(child_call, link.Read):
            self.session.enqueue(child_call)
        else:
            self.session.post_for(job_ids, child_call)
        self.session.flush()
        return future

    def _listen(self) -> None:
        reader = framing.Reader[link.Reply](link.Reply, writable=True)
        try:
            while True:
                for reply in reader.read(self._lane):
                    if reply.response.error is not None:
                        self.session.catch_up()  # If a cancel is the reason, let it show first.
                    self._awaited.pop(reply.number).set_result(reply.response)
                    del reply
        except (EOFError, OSError):
            os._exit(1)


class Child:
    """One call. To drop it cancels it."""

    def __init__(self, child_calls: ChildCalls, number: int, first: Future[Response]) -> None:
        self.ended = False
        self._child_calls = child_calls
        self._number = number
        self._next: Future[Response] | None = first

    def __del__(self) -> None:
        if not self.ended:  # A finalizer may run inside any lock, so it leaves the write to others.
            self._child_calls.session.enqueue(link.Abandon(self._number, for_good=True))

    def peek(self) -> Future[Response]:
        """The next response, which stays the next until it is taken."""
        if self._next is None:
            self._next = self._child_calls.ask(link.Read(self._number))
        return self._next

    def take(self) -> Response:
        """Blocks until the next response is here."""
        response = self.peek().result()
        self._next, self.ended = None, response.final
        return response

    def close(self) -> None:
        self.__del__()
        self.ended = True
        self._child_calls.session.flush()

    def cancel(self) -> None:
        """Its last response is then an error, unless it had finished."""
        if not self.ended:
            self._child_calls.session.enqueue(link.Abandon(self._number))
            self._child_calls.session.flush()
