"""How a command ends when its user has had enough: with the shell's status, and no traceback."""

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
    """After a write has failed, or Python would complain again when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
