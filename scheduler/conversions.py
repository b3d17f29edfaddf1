"""How a long conversion in a worker thread learns that its request was cancelled.

Trio has this in `from_thread.check_cancelled`. That raises an error outside its worker threads, and
the same loops also run on the event loop and in models' processes, which do not import Trio.
"""

from collections.abc import Callable
from contextvars import ContextVar

cancel_check: ContextVar[Callable[[], None] | None] = ContextVar("cancel check", default=None)


def check_cancelled() -> None:
    """Call this every few milliseconds. Only a thread of `offload` is ever cancelled."""
    if (check := cancel_check.get()) is not None:
        check()
