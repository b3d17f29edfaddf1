"""What the targets share."""

import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from tercet.scheduler.spec import ModelSpec, TensorSpec
from tercet.scheduler.tensors import DATATYPES

_LARGE = 32


class Target(NamedTuple):
    """`check` raises only for a bug, and returns whether the parser accepted the input."""

    check: Callable[[bytes], bool]
    seeds: Callable[[], Iterable[bytes]]


def _spec(tensors, **options):
    by_name = {tensor.name: tensor for tensor in tensors}
    return ModelSpec("m", 1, by_name, by_name, **options)


SPECS = [
    _spec([TensorSpec(name, name, None, optional=True) for name in DATATYPES]),
    _spec([TensorSpec("FP32", "FP32", (-1, -1, 2), reshape=(-1, 2, -1))], max_batch_size=4),
    _spec([TensorSpec("BYTES", "BYTES", (-1,))]),
    _spec([], open_ended=True),
]


def pieces(data):
    """The first byte gives the size of each piece of the rest."""
    step = data[0] + 1 if data else 1
    return [data[start : start + step] for start in range(1, len(data), step)]


@contextmanager
def short_is_large():
    """Let inputs of a few bytes take the paths that are for large tensors."""
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("tercet.") and hasattr(module, "LARGE"):
                stack.enter_context(patch.object(module, "LARGE", _LARGE))
        yield


@contextmanager
def as_file(data):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        yield Path(file.name)


def same(one, other):
    """Equal, where NaN equals NaN and 1 is not 1.0 or True."""
    assert repr(one) == repr(other), f"{one!r} differs from {other!r}"
