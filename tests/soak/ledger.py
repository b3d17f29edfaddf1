"""What was done to the server, and so which errors an answer may be."""

import math
import re
import sys
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

_DIED = r"(UNAVAILABLE|IN_STREAM): .*(died (while running|and may have)|its instance died)"
_NO_WORKER = r"UNAVAILABLE: .*'remote_caller' is not ready: (it has no worker|its last worker is)"
# The errors that each fault accounts for. A reload accounts for none.
EXPECTED_ERRORS = {
    "killed host": _DIED,
    "killed worker": f"{_DIED}|{_NO_WORKER}",
    "stopped worker": _NO_WORKER,
    "unload": r"(NOT_FOUND|UNAVAILABLE): .*model",
    "reload": None,
    "overload": r"(UNAVAILABLE|IN_STREAM): .*over \d+ bytes of (requests|replies)",
}
_MOST_KEPT = 50


class Refusal(Exception):
    """An error that the server stated, as `CODE: message`. Within a stream it has no code."""


class Wrong(Exception):
    """An answer that no fault accounts for."""


@dataclass
class Fault:
    kind: str
    models: set[str]
    start: float
    end: float = math.inf


class Ledger:
    def __init__(self):
        self.faults = []
        self.outcomes = Counter()  # By the kind of action, and how it ended.
        self.wrong = []

    @contextmanager
    def fault(self, kind, models):
        """The block injects the fault, and ends when the server has recovered."""
        self.faults.append(fault := Fault(kind, set(models), time.monotonic()))
        yield
        fault.end = time.monotonic()

    def explain(self, refusal, needs, since):
        """Name the fault that accounts for an error, from these models since that time."""
        for fault in reversed(self.faults):
            pattern = EXPECTED_ERRORS[fault.kind]
            overlaps = fault.end >= since and fault.models & needs
            if overlaps and pattern and re.match(pattern, str(refusal)):
                return fault.kind
        raise Wrong(f"no fault accounts for {refusal}")

    def record_wrong(self, kind, what):
        self.outcomes[kind, "WRONG"] += 1
        if len(self.wrong) < _MOST_KEPT:
            self.wrong.append(f"{kind}: {what}")
            print(f"WRONG {self.wrong[-1]}", file=sys.stderr)
