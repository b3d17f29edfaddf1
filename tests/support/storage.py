"""A real S3 server on loopback, and variables that keep a server from any other."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.http import Client
from tests.support.ports import free_ports
from tests.support.server import wait_for

KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "not-a-secret"}
PREFIXES = ("AWS_", "AZURE_", "GCE_", "GOOGLE_", "TRITON_")


def isolate(monkeypatch, home):
    """Hide the developer's own credentials and endpoints."""
    for name in list(os.environ):
        if name.startswith(PREFIXES) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setenv("AZURE_MSI_ENDPOINT", "http://127.0.0.1:1")


@contextmanager
def seaweedfs():
    """Its bucket `private` needs `KEYS`, and anyone may read its bucket `public`."""
    if shutil.which("weed") is None:
        # `.ci/run` installs it wherever it has micromamba.
        assert not (os.environ.get("TERCET_TEST_NO_SKIPS") and shutil.which("micromamba"))
        pytest.skip("needs seaweedfs on the PATH, which conda-forge has")
    keys = dict(zip(["accessKey", "secretKey"], KEYS.values(), strict=True))
    identities = [
        {"name": "tester", "credentials": [keys], "actions": ["Admin", "Read", "List", "Write"]},
        {"name": "anonymous", "actions": ["Read:public", "List:public"]},
    ]
    names = [
        f"{part}.port{kind}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("s3.json").write_text(
            json.dumps({"identities": identities})
        )
        command = [
            "weed",
            f"-logdir={folder}",
            "server",
            f"-dir={folder}",
            "-s3",
            "-s3.config=s3.json",
        ]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        command += ["-master.peers=none", "-master.volumeSizeLimitMB=64", "-volume.max=64"]
        command += ["-volume.minFreeSpace=0", "-s3.port.iceberg=0"]
        command += ["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"]
        command += [f"-{name}={port}" for name, port in ports.items()]
        with (folder / "output").open("w") as output:
            process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)

        def make(bucket):
            assert process.poll() is None, (folder / "output").read_text()
            with suppress(OSError):
                filer = Client(ports["filer.port"])
                made = filer.send("POST", f"/buckets/{bucket}/").answer().status in (201, 409)
                return made and Client(ports["s3.port"]).get("/healthz").status == 200

        try:
            wait_for(lambda: make("private") and make("public"), "seaweedfs")
            yield SimpleNamespace(address=f"127.0.0.1:{ports['s3.port']}")
        finally:
            process.kill()
            process.wait()
