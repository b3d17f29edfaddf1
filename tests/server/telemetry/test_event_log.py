"""The writer, on disks that are slow, full or stuck, and in a real server that is stopped."""

import errno
import json
import os
import threading
from io import FileIO
from pathlib import Path

import pytest
import trio

from tercet.scheduler.events import Event, Kind
from tercet.server.cli.trace import main
from tercet.server.telemetry import event_log
from tercet.server.telemetry.event_log import EventLogError, open_event_log
from tests.support import repos
from tests.support.http import probe_body
from tests.support.server import serve, wait_for


def event(number):
    return Event(0.5, Kind.QUEUED, number, None, "m")


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


async def until(condition):
    await trio.to_thread.run_sync(wait_for, condition)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "events.jsonl"


@pytest.fixture
def disk(monkeypatch):
    class Disk(FileIO):
        moving = threading.Event()
        space = 1 << 30

        def write(self, data):
            Disk.moving.wait()
            if not Disk.space:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            written = super().write(data[: Disk.space])
            Disk.space -= written
            return written

    monkeypatch.setattr(event_log, "FileIO", Disk)
    Disk.moving.set()
    yield Disk
    Disk.moving.set()


async def test_events_reach_the_file_unasked_and_a_cancel_still_ends_it(path):
    with trio.CancelScope() as scope:
        async with open_event_log(path) as record:
            record(event(1))
            await until(lambda: path.read_text().count("\n") == 2)
            scope.cancel()
            record(event(2))
    assert lines(path) == [
        {"format": "tercet-events", "version": 1},
        {"time": 0.5, "event": "queued", "request": 1, "parent": None, "model": "m"},
        {"time": 0.5, "event": "queued", "request": 2, "parent": None, "model": "m"},
        {"end": True, "events": 2},
    ]


async def test_a_slow_disk_loses_events_and_the_log_says_where(path, disk, monkeypatch, caplog):
    monkeypatch.setattr(event_log, "_BUFFER_BYTES", 1000)
    disk.moving.clear()
    async with open_event_log(path) as record:
        for number in range(100):
            record(event(number))
            await trio.lowlevel.checkpoint()
        disk.moving.set()
        await until(lambda: "lost" in path.read_text())
        record(event(100))
    _, *kept, gap, last, end = lines(path)
    assert [line["request"] for line in kept] == list(range(len(kept)))
    assert gap == {"lost": 100 - len(kept)}
    assert (last["request"], end["events"]) == (100, len(kept) + 1)
    assert caplog.text.count("events are lost") == 1


async def test_a_full_disk_loses_nothing_if_space_is_freed(path, disk, monkeypatch, caplog):
    monkeypatch.setattr(event_log, "_RETRY", 0.01)
    disk.space = 60  # In the middle of a line.
    async with open_event_log(path) as record:
        record(event(1))
        await until(lambda: "No space left" in caplog.text)
        record(event(2))
        disk.space = 1000
    assert [line.get("request") for line in lines(path)] == [None, 1, 2, None]


async def test_a_disk_that_stays_full_is_reported(caplog):
    async with open_event_log(Path("/dev/full")) as record:
        record(event(1))
    assert "No space left" in caplog.text
    assert "its last 3 lines were not written" in caplog.text


async def test_a_stuck_disk_does_not_hold_up_the_exit(path, disk, monkeypatch, caplog):
    monkeypatch.setattr(event_log, "_FINAL_TIMEOUT", 0.01)
    disk.moving.clear()
    async with open_event_log(path) as record:
        record(event(1))
    assert "is cut" in caplog.text


async def test_earlier_logs_are_kept(path):
    for number in (1, 2, 3):
        async with open_event_log(path) as record:
            record(event(number))
    names = ("events.jsonl.1", "events.jsonl.2", "events.jsonl")
    assert [lines(path.with_name(name))[1]["request"] for name in names] == [1, 2, 3]


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("notes", "not an event log"),
        ("missing/log", "No such file"),
        (".", "Is a directory"),
        ("pipe", "nothing is reading it"),
    ],
)
async def test_a_path_that_cannot_be_used_is_refused(tmp_path, name, problem):
    (tmp_path / "notes").write_text("mine")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(EventLogError, match=problem):
        async with open_event_log(tmp_path / name):
            pass
    assert (tmp_path / "notes").read_text() == "mine"


@pytest.mark.parametrize("killed", [False, True])
def test_a_real_server_s_log(tmp_path, path, capsys, killed):
    root = tmp_path / "models"
    repos.write_probe(root, "probe")
    repos.write_chain(root, "chain", "probe", "probe")
    with serve(root, f"--event-log={path}", "--exit-timeout-secs=0") as server:
        assert server.http.infer("chain", probe_body("whole", x=[31337.0])).data() == [31337]
        leaves = server.http.start("chain", probe_body("leaves", probe="hold"))
        server.wait_event("start", "leaves")
        leaves.hang_up()
        server.wait_live(0)
        stays = server.http.start("chain", probe_body("stays", probe="hold"))
        wait_for(lambda: path.read_text().count('"started"') == 7)
        server.process.kill() if killed else server.process.terminate()
        server.process.wait()
        stays.hang_up()
    capsys.readouterr()
    assert main([str(path)]) == 0
    output = capsys.readouterr().out
    assert "3: 1 done, 1 client_left" in output
    assert ("with 2 requests live" in output) == killed
    assert ("1 shutdown" in output) != killed
    assert "31337.0" not in path.read_text()
