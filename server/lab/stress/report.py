"""Prints progress and findings. The server's text is shown as text, never as escapes."""

import sys
import time
from collections import Counter

from tercet.server.lab.stress.checks import Outcome
from tercet.server.lab.stress.saved import request_json
from tercet.server.lab.stress.scenario import SLOW_READS, Behavior, Scenario
from tercet.server.lab.stress.search import Finding
from tercet.server.system.terminal import printable

_LONGEST = 2000
_HISTORY_SHOWN = 4
_BEHAVIORS = {
    Behavior.WAIT: "waits for the answer",
    Behavior.HANG_UP: "hangs up after {ms} ms",
    Behavior.DEADLINE: "has a deadline of {ms} ms",
    Behavior.READ_SLOWLY: f"pauses {{ms}} ms before each of its first {SLOW_READS} reads",
    Behavior.CUT_OFF: "hangs up while sending",
}


def one_line(text: str) -> str:
    """Make text safe to print, and cut it in the middle if it is very long."""
    if len(text) > _LONGEST:
        text = f"{text[: _LONGEST // 2]} ... {text[-_LONGEST // 2 :]}"
    return printable(text, keep="")


def counts(outcomes: Counter[Outcome]) -> str:
    parts = [f"{outcomes[o]} {o}" for o in Outcome if outcomes[o] or o is Outcome.VERIFIED]
    return f"{outcomes.total()} requests: {', '.join(parts)}"


def describe(finding: Finding) -> list[str]:
    first, *rest = str(finding.fault).strip().split("\n", 40)
    lines = [f"FAULT: {first}", *(f"  {line}" for line in rest)]
    if len(finding.history) > _HISTORY_SHOWN:
        lines.append(f"{len(finding.history)} scenarios came first, and the fault may need them")
    else:
        for scenario in finding.history:
            lines += ["earlier scenario:", *_callers(scenario)]
    if finding.scenario:
        lines += [f"scenario ({finding.remark}):", *_callers(finding.scenario)]
    return lines


def _callers(scenario: Scenario) -> list[str]:
    lines = []
    for number, caller in enumerate(scenario, 1):
        lines.append(f"  caller {number} {_BEHAVIORS[caller.behavior].format(ms=caller.ms)}")
        lines.append(f"    {request_json(caller)}")
    return lines


class Screen:
    """Results go to standard output. Progress goes to standard error, in place on a terminal."""

    def __init__(self) -> None:
        self.start = self._shown = time.monotonic()
        self._in_place = sys.stderr.isatty()

    def say(self, *lines: str) -> None:
        self.clear()
        print(*map(one_line, lines), sep="\n", flush=True)

    def progress(self, text: str) -> None:
        now = time.monotonic()
        # A log gets a line a second at first, and fewer as the run goes on.
        if now - self._shown >= (0.1 if self._in_place else max(1, (now - self.start) / 10)):
            self._shown = now
            line = f"{now - self.start:4.0f} s  {text}"
            if self._in_place:  # With wrapping off, a narrow terminal keeps it on one line.
                print(f"\r\x1b[?7l{line}\x1b[K\x1b[?7h", end="", file=sys.stderr, flush=True)
            else:
                print(line, file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._in_place:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
