"""Ends a command on Ctrl-C or a closed pipe, with the shell's status and no traceback."""

import os
import sys
from collections.abc import Callable


def run_quietly(function: Callable[[], int]) -> int:
    try:
        status = function()
        sys.stdout.flush()
    except* KeyboardInterrupt:
        status = 130
    except* BrokenPipeError:
        discard_output()
        status = 141
    return status


def discard_output() -> None:
    """Drop standard output after a failed write, so that Python's flush at exit cannot fail."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
