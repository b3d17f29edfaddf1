"""Tie the life of a process group to the server's."""

import fcntl
import os
import signal


def kill_group_on_close(pipe: int, group: int) -> None:
    """Have the kernel kill the process group when our end of this pipe closes, however we die.

    PR_SET_PDEATHSIG would miss the model's own children, and would fire when the thread that
    spawned the host retires. A watching thread would wait for the model to give up the GIL.
    """
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


class Lifeline:
    """Such a pipe. The process must keep `theirs` open."""

    def __init__(self) -> None:
        self.theirs, self._ours = os.pipe()

    def tie(self, group: int) -> None:
        kill_group_on_close(self.theirs, group)

    def cut(self) -> None:
        """Kill the group. Unlike a signal by number, this cannot reach a later owner of its id."""
        if self._ours >= 0:
            os.write(self._ours, b"x")  # A fork of this process may hold our end open.
            os.close(self._ours)
            os.close(self.theirs)
            self._ours = -1
