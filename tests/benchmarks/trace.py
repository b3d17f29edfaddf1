"""Time `tercet trace` on logs of growing length, and what an event costs the server to record.

python -m tests.benchmarks.trace
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import trio
from msgspec.structs import replace

from tercet.server.telemetry.event_log import end_line, event_line, header_line, open_event_log
from tests.faults.repositories import TICK, Repository
from tests.faults.stage import Setting, play


def sample():
    """A real history: 100 requests at once to an ensemble of two steps, and a third leave."""
    models = {name: {"seconds": TICK, "instances": 2} for name in "ab"}
    repository = Repository(models, {"e": ([("a", ("x",), "t"), ("b", ("t",), "y")], 0)})
    script = [*[("submit", "e")] * 100, ("wait", 5), *[("cancel", n) for n in range(0, 100, 3)]]
    return play(Setting(repository), script).judge.events


def write(path, events, count):
    """Repeat the history, with later times and numbers, until there are `count` events or more."""
    numbers, rounds = max(event.request for event in events), -(-count // len(events))
    with path.open("wb") as file:
        file.write(header_line())
        for turn in range(rounds):
            for event in events:
                moved = replace(
                    event,
                    time=event.time + turn * events[-1].time,
                    request=event.request + turn * numbers,
                    parent=event.parent and event.parent + turn * numbers,
                )
                file.write(event_line(moved))
        file.write(end_line(rounds * len(events)))
    return rounds * len(events)


def measure(*arguments):
    """CPU seconds, and the peak resident MiB. A child's own peak would start at its parent's."""
    command = [sys.executable, "-m", "tercet", "trace", *map(str, arguments)]
    began, peak = os.times(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.status() != psutil.STATUS_ZOMBIE:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
        if process.wait():
            sys.exit("tercet trace failed")
    return sum(os.times()[2:4]) - sum(began[2:4]), peak / 2**20


async def record_cost(path, events, rounds=100):
    async with open_event_log(path) as record:
        began = time.process_time()
        for _ in range(rounds):
            for event in events:
                record(event)
            await trio.sleep(0.01)
    return (time.process_time() - began) / (rounds * len(events))


def main():
    events = sample()
    with tempfile.TemporaryDirectory() as folder:
        log, timeline = Path(folder, "log"), f"--perfetto={folder}/timeline"
        for count, flags in ((10**4, []), (10**5, []), (10**6, []), (10**6, [timeline])):
            written = write(log, events, count)
            seconds, peak = measure(log, *flags)
            size, mode = log.stat().st_size / 2**20, " with --perfetto" * len(flags)
            print(f"{written:,} events ({size:.0f} MiB){mode}: {seconds:.1f} s, {peak:.0f} MiB")
        cost = trio.run(record_cost, Path(folder, "cost"), events)
        print(f"to encode and write an event: {cost * 1e6:.1f} µs")


if __name__ == "__main__":
    main()
