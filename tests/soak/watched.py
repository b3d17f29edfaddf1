"""`tercet`, which on SIGUSR1 also writes down what only its own process can count."""

import json
import os
import signal
import sys
from pathlib import Path

import trio

from tercet.server.cli import main


def tasks_under(task):
    nurseries = task.child_nurseries
    return 1 + sum(tasks_under(child) for nursery in nurseries for child in nursery.child_tasks)


def report(number, frame):
    tasks = tasks_under(trio.lowlevel.current_root_task())
    draft = Path(f"counts-{os.getpid()}")
    draft.write_text(json.dumps({"tasks": tasks, "blocks": sys.getallocatedblocks()}))
    draft.rename("counts")


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, report)
    main()
