"""A model's `is_ready`. A thread keeps asking it, so a health check never waits for the model."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from tercet.model_repo.host.session import Session
from tercet.model_repo.ipc import link
from tercet.scheduler.custom_metrics import UNREADY

log = logging.getLogger("tercet.model")

_INTERVAL = 0.5
_PATIENCE = 5  # Triton's.


class Readiness:
    def __init__(self, session: Session, ask: Callable[[], object]) -> None:
        self.known = threading.Event()
        self.stopped = threading.Event()
        self._session = session
        self._ask = ask
        self._ready: bool | None = None
        self._lock = threading.Lock()
        threading.Thread(target=self._watch, name="tercet readiness", daemon=True).start()

    def _watch(self) -> None:
        while True:
            timer = threading.Timer(_PATIENCE, self._report, [False, f"took over {_PATIENCE} s"])
            timer.start()
            try:
                answer = self._ask()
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
