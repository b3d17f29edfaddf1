"""Run a real `tercet serve` on free loopback ports, and look at it from outside."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.http import Client

TERCET = (sys.executable, "-W", "error", "-m", "tercet")
FREE_PORTS = ("--http-port=0", "--grpc-port=0", "--metrics-port=0")
PATIENCE = 60  # Only a failing test waits this long.


def wait_for(condition, what="a condition"):
    """Poll until `condition()` is true, and return its value."""
    start = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - start
        assert waited < PATIENCE, f"gave up waiting for {what}"
        time.sleep(0.005 + min(0.05, waited / 20))  # Polling takes CPU from what it waits for.
    return value


class Server:
    def __init__(self, process, folder):
        self.process = process
        self.folder = folder

    @property
    def output(self):
        return (self.folder / "output").read_text()

    def wait_until_ready(self):
        wait_for(lambda: "tercet: ready" in self.output or self.process.poll() is not None)
        assert self.process.poll() is None, self.output
        found = re.findall(r"tercet: (\w+) on \S+:(\d+) ", self.output)
        self.ports = {name.lower(): int(port) for name, port in found}
        self.http = Client(self.ports.get("http"))

    def events(self, event=None, request_id=None, model=None):
        """What the probe models have noted so far."""
        lines = (self.folder / "journal").read_text().split("\n")[:-1]
        wanted = {"event": event, "id": request_id, "model": model}
        entries = map(json.loads, lines)
        return [e for e in entries if all(v in (None, e[k]) for k, v in wanted.items())]

    def wait_event(self, event, request_id, model=None):
        found = wait_for(lambda: self.events(event, request_id, model), f"{event} of {request_id}")
        return found[0]

    def let_go(self, request_id, model="all"):
        (self.folder / f"go-{model}-{request_id}").touch()

    def metrics_text(self):
        return Client(self.ports["metrics"]).get("/metrics").body.decode()

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        values = [
            sample.value
            for family in text_string_to_metric_families(self.metrics_text())
            for sample in family.samples
            if sample.name in (name, f"{name}_total") and labels.items() <= sample.labels.items()
        ]
        assert values, f"no metric {name} {labels}"
        return sum(values)

    def wait_live(self, count, **labels):
        wait_for(lambda: self.metric("tercet_requests_live", **labels) == count, f"{count} live")

    def stop_and_trace(self, event_log):
        """Stop the server, and check its whole history against the contract."""
        self.process.terminate()
        assert self.process.wait(PATIENCE) == 0
        traced = subprocess.run([*TERCET, "trace", event_log], capture_output=True, text=True)
        assert "ok: no violation" in traced.stdout, traced.stdout + traced.stderr


@contextmanager
def serve(*arguments, ready=True, command=TERCET, env=None, quiet=False):
    """An argument is a flag, or the `Path` of a repository."""
    flags = [f"--model-repository={a}" if isinstance(a, Path) else a for a in arguments]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "journal").touch()
        with (folder / "output").open("w") as output:
            process = subprocess.Popen(
                [*command, "serve", *FREE_PORTS, *flags],
                stdout=output,
                stderr=output,
                cwd=folder,
                env=os.environ | {"TERCET_TEST_JOURNAL": str(folder / "journal")} | (env or {}),
            )
        server = Server(process, folder)
        try:
            if ready:
                server.wait_until_ready()
            yield server
            for fault in (
                "error on a connection",
                "Error in ASGI",
                "Exception on request",
                "Warning:",
            ):
                assert fault not in server.output, server.output[-5000:]
        finally:
            process.kill()
            process.wait()
            if not quiet:
                print(server.output)


def check(root, env=None):
    """Run `tercet check`, and return its status and all that it printed."""
    result = subprocess.run(
        [*TERCET, "check", str(root)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {"TERCET_TEST_JOURNAL": os.devnull} | (env or {}),
    )
    return result.returncode, result.stdout
