"""What the backend needs from each of PyTorch's formats."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import torch

from tercet.model_repo.backends.pytorch.binding import Arguments, Slot
from tercet.model_repo.ipc.problems import LoadError, Problem

_PLACES = {
    "torch.jit.save": 'name it model.pt, with `platform: "pytorch_libtorch"` and no `runtime`',
    "torch.export.save": "name it model.pt2",
    "torch.save": "save the model with torch.export.save or torch.jit.save; or put its state_dict "
    'in model.pt and its class in model.py, and set `runtime: "model.py"`',
}


class Program:
    """A model that has been loaded."""

    call: Callable[..., Any]
    arguments: Arguments
    device: torch.device  # Its inputs go here.
    results: Any = None  # Its result with a `Slot` for each value, if the file tells that.
    unordered: Sequence[Slot] = ()  # The file does not give the index of these arguments.
    notes: Sequence[Problem] = ()

    def __init__(self) -> None:
        self.cancelled: Any = [False]  # Another thread sets this item to stop the current call.


def _saved_by(path: Path) -> str:
    """Name the function of PyTorch that wrote the file, if its contents show that."""
    with suppress(OSError, BadZipFile), ZipFile(path) as archive:
        names = {name.partition("/")[2] for name in archive.namelist()}
        marks = {"constants.pkl": "jit.save", "data.pkl": "save", "archive_format": "export.save"}
        return next((f"torch.{saver}" for mark, saver in marks.items() if mark in names), "")
    return ""


def check_saved_by(path: Path, expected: str) -> None:
    """Refuse a file of another format, which PyTorch would report as a damaged one."""
    if (saver := _saved_by(path)) and saver != expected:
        raise LoadError(Problem(f"it is from {saver}, not {expected}", _PLACES[saver], str(path)))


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
