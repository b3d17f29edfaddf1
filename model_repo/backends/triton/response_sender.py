"""Triton's response sender, and what becomes of one that is dropped before its final response."""

import gc
import queue
import threading

from tercet.model_repo.backends.triton.binding import TritonModelException
from tercet.model_repo.backends.triton.response import InferenceResponse
from tercet.model_repo.host.inspection import WorkHolder
from tercet.model_repo.host.session import Session, Work
from tercet.scheduler.messages import Response

COMPLETE_FINAL = 1

_QUIET_SECONDS = 1
_MAX_QUIET_SECONDS = 16


class Senders:
    """What a model's senders share. It fails the requests whose senders were dropped.

    A finalizer can run in any thread, inside any lock. So it only puts its work on a queue that is
    safe for that, and a thread does the rest.
    """

    def __init__(self, session: Session, model: str, *, decoupled: bool) -> None:
        self.session = session
        self.decoupled = decoupled
        self.dropped: queue.SimpleQueue[Work] = queue.SimpleQueue()
        self.sent = 0
        self._model = model
        threading.Thread(target=self._reap, name="tercet senders", daemon=True).start()

    def _reap(self) -> None:
        timeout, sent = _QUIET_SECONDS, self.sent
        while True:
            try:
                work = self.dropped.get(timeout=timeout)
            except queue.Empty:
                # A sender in a reference cycle is dropped only by the collector, which never runs
                # in a process that has gone quiet.
                if sent == self.sent and self.session.has_lingering_work:
                    gc.collect()
                    timeout = min(2 * timeout, _MAX_QUIET_SECONDS)
                else:
                    timeout, sent = _QUIET_SECONDS, self.sent
            else:
                self.session.fail(
                    [work],
                    f"model '{self._model}' dropped the request without a final response: return "
                    "one from execute, or send TRITONSERVER_RESPONSE_COMPLETE_FINAL",
                )
                self.session.flush()
                del work


class InferenceResponseSender(WorkHolder):
    __slots__ = ("__weakref__", "_closed", "_held", "_senders", "_work")

    def __init__(self, senders: Senders, work: Work) -> None:
        self._senders = senders
        self._work: Work = work
        self._closed = False
        self._held: Response | None = None  # A model's only response waits for its FINAL flag.

    def __del__(self) -> None:
        if not self._work.closed:
            self._senders.dropped.put(self._work)

    def is_cancelled(self) -> bool:
        return self._work.cancelled and not self._work.filler

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        """Send a response, once the reader has caught up. After a cancel it is discarded."""
        final = flags == COMPLETE_FINAL
        self._check(response, flags, final=final)
        if self._work.rescheduled and not self._work.in_batch:
            raise TritonModelException(
                "Unable to send response. The request is rescheduled: send from its next execute."
            )
        if response is None:
            message = self._held or Response()
        else:
            only = not self._senders.decoupled
            message = response._answering(self._work.request, final=final or only)
            if only and not final:
                self._held = message
                return
        self._closed = final
        self._senders.sent += 1
        self._senders.session.respond_blocking(self._work, message)

    def _return(self, response: InferenceResponse) -> None:
        """Send what `execute` returned, along with whatever the host reports next."""
        if not isinstance(response, InferenceResponse):
            raise TritonModelException(
                "Expected an 'InferenceResponse' object in the execute function return list, "
                f"found type '{type(response)}'."
            )
        self._check(response, 0, final=True)
        self._senders.session.respond(
            self._work, response._answering(self._work.request, final=True)
        )
        self._closed = True

    def _check(self, response: object, flags: int, *, final: bool) -> None:
        if response is not None and not isinstance(response, InferenceResponse):
            raise TypeError(
                f"Expected an 'InferenceResponse' object, found type '{type(response)}'"
            )
        if response is None and not flags:
            raise TritonModelException(
                "Inference Response object must be provided when the response flags is set to zero."
            )
        only = not self._senders.decoupled
        if flags and not final:
            problem = "Unsupported flag provided."
        elif only and response is not None and (self._held or self._closed):
            problem = "Non-decoupled model cannot send more than one response."
            if self._held:  # The caller gets the first, whatever the model makes of this error.
                self._senders.session.respond_blocking(self._work, self._held)
        elif self._closed:
            problem = "Response sender has been closed."
        elif only and response is None and self._held is None:
            problem = "Non-decoupled model cannot send complete final before sending a response."
        else:
            return
        raise TritonModelException(f"Unable to send response. {problem}")
