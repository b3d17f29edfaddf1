"""Poll a model's `is_ready` in a thread, so that a health check never waits for the model."""

import threading
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from tercet.model_repo.host.backend import log
from tercet.model_repo.host.session import Session
from tercet.model_repo.ipc import link
from tercet.scheduler.custom_metrics import UNREADY

_INTERVAL = 0.5
_TIMEOUT = 5  # Triton waits this long too.


class Readiness:
    def __init__(self, session: Session, is_ready: Callable[[], object]) -> None:
        self.known = threading.Event()
        self.stopped = threading.Event()
        self._session = session
        self._is_ready = is_ready
        self._ready: bool | None = None
        self._lock = threading.Lock()
        threading.Thread(target=self._watch, name="tercet readiness", daemon=True).start()

    def _watch(self) -> None:
        while True:
            timer = threading.Timer(_TIMEOUT, self._report, [False, f"took over {_TIMEOUT} s"])
            timer.start()
            try:
                answer = self._is_ready()
            except BaseException as error:
                answer = error
            timer.cancel()
            timer.join()
            self._report(answer is True or answer is np.True_, f"gave {answer!r}")
            if self.stopped.wait(_INTERVAL):
                return

    def _report(self, ready: bool, reason: str) -> None:
        with self._lock, suppress(OSError):  # The server has gone.
            if ready != self._ready and not self.stopped.is_set():
                self._ready = ready
                if not ready:
                    log.warning("not ready: is_ready %s", reason)
                self._session.enqueue(link.Measured(*UNREADY, int(not ready)))
                self._session.flush()
        self.known.set()
