"""Copied beside each probe model, which notes here what it sees. `Server.events` reads it."""

import json
import os
import time
from pathlib import Path

MODEL = Path(__file__).parents[1].name
JOURNAL = Path(os.environ["TERCET_TEST_JOURNAL"])


def note(event, request_id="", **details):
    entry = {"event": event, "id": request_id, "model": MODEL, "pid": os.getpid()}
    with JOURNAL.open("a") as file:
        file.write(json.dumps(entry | {"time": time.monotonic()} | details) + "\n")


def is_open(request_id):
    """Whether the test has called `Server.let_go` for this request."""
    return any((JOURNAL.parent / f"go-{who}-{request_id}").exists() for who in (MODEL, "all"))
