"""What the backend needs from each of PyTorch's formats."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from tercet.model_repo.backends.pytorch.binding import Arguments
from tercet.model_repo.ipc.problems import LoadError, Problem


class Program:
    """A model that has been loaded."""

    call: Callable[..., Any]
    arguments: Arguments
    device: torch.device  # Its inputs go here.
    results: Any = None  # Its result with a `Slot` for each value, if the file tells that.

    def __init__(self) -> None:
        self.cancelled: Any = [False]  # Another thread sets this item to stop the current call.


@contextmanager
def reading(path: Path, hint: str) -> Iterator[None]:
    """Report a failure to read the file as a `LoadError`."""
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n\n")[0] or type(error).__name__
        raise LoadError(Problem(reason, hint, str(path))) from None
