"""Repositories at s3://, on a real S3 server. Google's protocol for reading is S3's too."""

import json
import os

import pytest
from obstore.store import S3Store

import tercet
from tests.model_repo.repository.test_model_management import (
    ADDS,
    EXPLICIT,
    amount_of,
    load,
    rows,
    steady_load,
)
from tests.support.http import probe_body
from tests.support.repos import PROBES, X_TO_Y, step
from tests.support.server import check, serve, wait_for
from tests.support.storage import KEYS, isolate, seaweedfs

ODD = "weights/a b+c%20#é.txt"
READS = f"""
from pathlib import Path
HERE = Path(__file__).parent
assert (HERE / "empty").read_bytes() == b""

async def infer(x):
    return x + len((HERE / {ODD!r}).read_bytes())
"""


@pytest.fixture(scope="module")
def storage():
    with seaweedfs() as storage:
        yield storage


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)


class Folder:
    def __init__(self, storage, bucket, prefix):
        self.url = f"s3://{storage.address}/{bucket}/{prefix}"
        keys = {name.lower(): value for name, value in KEYS.items()}
        options = {"endpoint": f"http://{storage.address}", "client_options": {"allow_http": True}}
        self.store = S3Store(bucket, prefix=prefix, **keys, **options)

    def put(self, files):
        for name, text in files.items():
            self.store.put(name, text.encode())

    def put_adder(self, name, amount, version=1):
        files = {"journal.py": (PROBES / "journal.py").read_text(), "config.pbtxt": X_TO_Y}
        files[f"{version}/model.py"] = ADDS % amount
        self.put({f"{name}/{file}": text for file, text in files.items()})


@pytest.fixture
def folder(storage, request):
    return Folder(storage, "private", f"team/{request.node.originalname}")


@pytest.fixture(scope="module")
def public(storage):
    with pytest.MonkeyPatch.context() as monkeypatch:
        isolate(monkeypatch, os.devnull)
        (public := Folder(storage, "public", "models")).put_adder("m", 1)
    return public


def test_only_what_is_loaded_is_downloaded_and_all_is_removed_at_the_end(folder, tmp_path):
    def copied():
        return {"/".join(file.relative_to(mount).parts[1:]) for file in mount.rglob("model.py")}

    folder.put_adder("m", 1)
    folder.put_adder("m", 2, version=2)
    folder.put_adder("unwanted", 3)
    folder.put({"reads/config.pbtxt": X_TO_Y, "reads/1/model.py": READS, "reads/1/empty": ""})
    folder.put({f"reads/1/{ODD}": "x" * 3_000_000, "README.md": "Hi", "notes/a.txt": "Hi"})
    steps = f"ensemble_scheduling {{ {step('reads', 'x', 'y')} }}"
    folder.put({"chain/config.pbtxt": f'platform: "ensemble"\n{X_TO_Y}{steps}'})
    (mount := tmp_path / "mount").mkdir()
    env = KEYS | {"TRITON_AWS_MOUNT_DIRECTORY": str(mount)}
    with serve(f"--model-repository={folder.url}", EXPLICIT, "--load-model=m", env=env) as server:
        assert amount_of(server, "m") == 2
        assert copied() == {"m/2/model.py"}
        assert rows(server, "unwanted") == [{"name": "unwanted"}]
        assert f"{folder.url}/notes: skipped" in server.output

        load(server, "chain")
        assert amount_of(server, "chain") == 3_000_000
        assert f"downloading model 'reads' from {folder.url}: 3.0 MB" in server.output
        folder.put({"reads/1/model.py": READS + "# An edit."})
        load(server, "reads")
        assert f"downloading model 'reads' from {folder.url}: 0.0 MB" in server.output

        folder.store.delete("m/2/model.py")
        folder.put({"m/config.pbtxt": X_TO_Y + "version_policy { specific { versions: 1 } }"})
        load(server, "m")
        assert amount_of(server, "m") == 1
        assert copied() == {"m/1/model.py", "reads/1/model.py"}
        server.process.terminate()
        assert server.process.wait() == 0
    assert not list(mount.iterdir())


def test_polling_follows_the_bucket(folder):
    folder.put_adder("m", 1)
    flags = ("--model-control-mode=poll", "--repository-poll-secs=0.2")
    with serve(folder.url, *flags, env=KEYS) as server:
        with steady_load(server, "m") as amounts:
            wait_for(lambda: amounts)
            folder.put({"m/1/model.py": ADDS % 2})  # Its size stays the same.
            folder.put_adder("new", 5)
            wait_for(lambda: 2 in amounts)
        wait_for(lambda: server.http.infer("new", probe_body()).status == 200)
        for found in folder.store.list("new").collect():
            folder.store.delete(found["path"])
        wait_for(lambda: "unloading model 'new'" in server.output)
        assert server.output.count(" loading model 'm'") == 2


def test_a_refusal_says_why_and_shows_no_key(folder):
    folder.put_adder("m", 1)
    status, output = check(folder.url)
    assert status == 1
    assert f"error: {folder.url}: cannot read the model repository" in output
    assert "set AWS_ACCESS_KEY_ID" in output
    status, output = check(folder.url, KEYS | {"AWS_SECRET_ACCESS_KEY": "mistyped"})
    assert (status, "SignatureDoesNotMatch" in output, "mistyped" in output) == (1, True, False)
    assert f"try {folder.url}" in check(f"{folder.url}/m", KEYS)[1]


def test_a_mistake_is_reported_with_its_address(folder):
    folder.put({"m/config.pbtxt": "oops", "m/1/model.py": ""})
    folder.put({"n/config.pbtxt": X_TO_Y, "n/1/model.py": "1 / 0"})
    roots = [f"--model-repository={folder.url}{typo}" for typo in ("", "s")]
    with serve(*roots, EXPLICIT, env=KEYS) as server:
        assert f"{folder.url}s: there is no folder at this address" in server.output
        for name, place in ("m", "config.pbtxt:1"), ("n", "1/model.py:1"):
            answer = server.http.send("POST", f"/v2/repository/models/{name}/load").answer()
            assert f"{folder.url}/{name}/{place}: " in answer.body.decode()


def test_the_credentials_file_prevails_over_variables(folder, tmp_path):
    folder.put_adder("m", 1)
    right = dict(zip(["key_id", "secret_key"], KEYS.values(), strict=True))
    entries = {"": {"key_id": "a", "secret_key": "b"}, folder.url: right}
    (file := tmp_path / "keys.json").write_text(json.dumps({"s3": entries}), "utf-8-sig")
    env = dict.fromkeys([*KEYS, "AWS_SESSION_TOKEN"], "wrong")
    assert check(folder.url, env | {"TRITON_CLOUD_CREDENTIAL_PATH": str(file)})[0] == 0


async def test_a_program_can_serve_a_public_bucket(public, monkeypatch):
    monkeypatch.setenv("TERCET_TEST_JOURNAL", os.devnull)
    async with tercet.open_engine(public.url) as engine:
        assert (await engine.metadata("m"))["name"] == "m"


def test_google_cloud_storage(storage, public):
    env = {"GOOGLE_BASE_URL": f"http://{storage.address}", "GOOGLE_SKIP_SIGNATURE": "true"}
    env |= dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_IP"], storage.address)
    status, output = check("gs://public/models", env)
    assert (status, "READY" in output) == (0, True), output
