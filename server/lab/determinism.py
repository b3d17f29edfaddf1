"""Makes Trio's scheduling a function of a seed.

Trio shuffles runnable tasks on purpose. It has a private switch, which its Hypothesis plugin uses,
that sorts them by creation first and shuffles with one generator. This is the only module that
touches either; a test fails if Trio changes them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trio._core import _run


@contextmanager
def deterministic(seed: int) -> Iterator[None]:
    """Wrap `trio.run` in this. The switch is the whole process's, so run one loop at a time."""
    internals: Any = _run
    switch, state = internals._ALLOW_DETERMINISTIC_SCHEDULING, internals._r.getstate()
    internals._ALLOW_DETERMINISTIC_SCHEDULING = True
    internals._r.seed(seed)
    try:
        yield
    finally:
        internals._ALLOW_DETERMINISTIC_SCHEDULING = switch
        internals._r.setstate(state)
