"""Addresses and credentials of cloud storage, and downloads that go wrong, on a mock of Azure's."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tercet.model_repo.repository.stores import store_settings
from tercet.model_repo.repository.urls import parse_root
from tests.support.http import probe_body
from tests.support.repos import X_TO_Y
from tests.support.server import PATIENCE, serve, wait_for
from tests.support.storage import isolate

DATE = "Mon, 01 Jan 2024 00:00:00 GMT"
CODE = "async def infer(x):\n    return x + %d\n"


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("s3://bucket", ("", "bucket", "")),
        ("s3:///my.bucket//a/b/", ("", "my.bucket", "a/b")),
        ("s3://minio:9000/bucket/a", ("http://minio:9000", "bucket", "a")),
        ("s3://https://minio:443/bucket", ("https://minio:443", "bucket", "")),
        ("s3://https://s3.example/bucket/a b", ("https://s3.example", "bucket", "a b")),
        ("gs://my_bucket/a", ("", "my_bucket", "a")),
        ("as://account/container/a/b", ("account", "container", "a/b")),
    ],
)
def test_tritons_spellings(text, parts):
    url = parse_root(text)
    assert (url.host, url.bucket, url.prefix) == parts


@pytest.mark.parametrize(
    "text",
    [
        "s3://",
        "s3://host:9000",
        "as://account",
        "ftp://a/b",
        "s3://me:key@h:1/b",
        "as://a/c/p?sig=key",
    ],
)
def test_a_wrong_address_is_refused_and_not_repeated(text):
    with pytest.raises(ValueError, match="://") as caught:
        parse_root(text)
    assert "key" not in str(caught.value)


def test_other_text_is_a_path():
    assert parse_root("s3:/models") == Path("s3:/models")


@pytest.mark.parametrize("text", ["s3://bucket", "gs://bucket", "as://account/container"])
def test_with_no_credentials_none_are_looked_for(text):
    assert store_settings(parse_root(text))["skip_signature"]


@pytest.mark.parametrize(
    ("text", "variables"),
    [
        ("s3://b", {"AWS_EC2_METADATA_DISABLED": "false"}),
        ("s3://b", {"AWS_WEB_IDENTITY_TOKEN_FILE": "token", "AWS_ROLE_ARN": "role"}),
        ("gs://b", {"GCE_METADATA_HOST": "127.0.0.1:1"}),
        ("gs://b", {"GOOGLE_APPLICATION_CREDENTIALS": "key.json"}),
        ("as://a/c", {"AZURE_STORAGE_AUTH_TYPE": "managed_identity"}),
    ],
)
def test_an_identity_is_used_when_it_is_asked_for(monkeypatch, text, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert "skip_signature" not in store_settings(parse_root(text))


def test_variables_prevail_over_aws_profiles(monkeypatch, tmp_path):
    def used():
        settings = store_settings(parse_root("s3://bucket"))
        return settings["credential_provider"]()["access_key_id"], settings["region"]

    (tmp_path / ".aws").mkdir()
    keys = "[{0}]\r\naws_access_key_id = {0}\r\naws_secret_access_key = 100%\r\n".format
    (tmp_path / ".aws/credentials").write_text(keys("default") + keys("work"), "utf-8-sig")
    (tmp_path / ".aws/config").write_text("[default]\nregion=near\n[profile work]\nregion=far\n")
    assert used() == ("default", "near")
    monkeypatch.setenv("AWS_PROFILE", "wrok")
    with pytest.raises(ValueError, match="'wrok' has no access key"):
        used()
    monkeypatch.setenv("AWS_PROFILE", "work")
    assert used() == ("work", "far")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION"):
        monkeypatch.setenv(name, "given")
    assert used() == ("given", "given")


def test_the_longest_name_in_the_credentials_file_counts(monkeypatch, tmp_path):
    def used(text):
        return store_settings(parse_root(text))

    azure = {
        "as://a/c": {"account_str": "other", "auth_type": "managed_identity", "client_id": "me"}
    }
    entries = {"gs": {"": "any.json", "gs://two": "two.json"}, "as": azure}
    (file := tmp_path / "keys.json").write_text(json.dumps(entries))
    monkeypatch.setenv("TRITON_CLOUD_CREDENTIAL_PATH", str(file))
    assert used("gs://one/models") == {"application_credentials": "any.json"}
    assert used("gs://two/models") == {"application_credentials": "two.json"}
    assert used("as://a/c/models") == {"account_name": "other", "client_id": "me"}
    with pytest.raises(ValueError, match="has no credentials for it"):
        used("s3://bucket")
    file.write_text('{"s3": {"": "a key"}}')
    with pytest.raises(ValueError, match=r"keys\.json: Expected `object`"):
        used("s3://bucket")


class Blobs(BaseHTTPRequestHandler):
    """List Blobs and Get Blob. A file in `refused` gets 403, and one in `stalled` never ends."""

    def do_GET(self):
        store, name = self.server, urlsplit(self.path).path.removeprefix("/container").lstrip("/")
        store.signers.add(self.headers["Authorization"].partition(":")[0])
        body = (store.files[name] if name else self.listing()).encode()
        self.send_response(403 if name in store.refused else 200)
        headers = {"Content-Length": len(body), "Last-Modified": DATE, "ETag": hash(body)}
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        if name in store.stalled:
            store.over.wait()
        else:
            self.wfile.write(body)

    def listing(self):
        blobs = "".join(
            f"<Blob><Name>{name}</Name><Properties><Last-Modified>{DATE}</Last-Modified>"
            f"<Etag>{hash(text)}</Etag><Content-Length>{len(text)}</Content-Length>"
            "<Content-Type>text/plain</Content-Type></Properties></Blob>"
            for name, text in self.server.files.copy().items()
        )
        return f"<EnumerationResults><Blobs>{blobs}</Blobs></EnumerationResults>"

    def log_message(self, *arguments):
        pass


@pytest.fixture
def azure():
    with ThreadingHTTPServer(("127.0.0.1", 0), Blobs) as store:
        store.files = {"repo/m/config.pbtxt": X_TO_Y, "repo/m/1/model.py": CODE % 1}
        store.signers, store.refused, store.stalled = set(), set(), set()
        store.over = threading.Event()
        store.env = {"AZURE_STORAGE_ENDPOINT": f"http://127.0.0.1:{store.server_port}"}
        store.env |= {"AZURE_STORAGE_ACCOUNT": "account", "AZURE_STORAGE_KEY": "a2V5"}
        threading.Thread(target=store.serve_forever).start()
        yield store
        store.over.set()
        store.shutdown()


def test_a_download_that_fails_is_tried_again_while_the_old_files_serve(azure):
    def amount():
        return server.http.infer("m", probe_body(x=[0])).data()[0]

    flags = ("--model-control-mode=poll", "--repository-poll-secs=0.1")
    with serve("as://account/container/repo", *flags, env=azure.env) as server:
        azure.refused.add("repo/m/1/model.py")
        azure.files["repo/m/1/model.py"] = CODE % 2
        wait_for(lambda: "cannot download m/1/model.py" in server.output)
        assert amount() == 1
        azure.refused.clear()
        wait_for(lambda: amount() == 2)
    assert azure.signers == {"SharedKey account"}


def test_a_stalled_download_shows_its_progress_and_does_not_hold_up_a_stop(azure, tmp_path):
    azure.files["repo/m/1/weights"] = "x" * 2_000_000
    azure.stalled.add("repo/m/1/weights")
    env = azure.env | {"TRITON_AZURE_MOUNT_DIRECTORY": str(tmp_path)}
    with serve("as://account/container/repo", env=env, ready=False) as server:
        wait_for(lambda: "still downloading model 'm': 0 of 2 MB" in server.output)
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
    assert not list(tmp_path.iterdir())
