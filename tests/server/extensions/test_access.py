"""Restricted APIs, mutual TLS, and what becomes of the rest of Triton's flags."""

import json
import subprocess

import pytest
import tritonclient.grpc as triton
import trustme
from tritonclient.utils import InferenceServerException

from tercet.server.settings.restricted_apis import Api
from tests.support import grpc
from tests.support.http import Client, probe_body
from tests.support.repos import write_probe
from tests.support.server import FREE_PORTS, TERCET, serve, wait_for

ROUTES = {
    "health": ["GET /v2/health/live", "GET /v2/health/ready", "GET /v2/models/m/ready"],
    "metadata": ["GET /v2", "GET /v2/models/m", "HEAD /v2/models/m/versions/1"],
    "inference": ["POST /v2/models/m/infer", "POST /v2/models/%6D/infer_stream"],
    "shared-memory": ["GET /v2/systemsharedmemory/status", "POST /v2/cudasharedmemory/unregister"],
    "model-config": ["GET /v2/models/m/config"],
    "model-repository": ["POST /v2/repository/index"],
    "statistics": ["GET /v2/models/stats", "GET /v2/models/m/stats"],
    "trace": ["GET /v2/trace/setting", "POST /v2/models/m/trace/setting"],
    "logging": ["GET /v2/logging", "POST /v2/logging"],
}
CALLS = {
    "health": lambda client, **h: client.is_server_live(**h),
    "metadata": lambda client, **h: client.get_model_metadata("m", **h),
    "inference": lambda client, **h: client.infer(**grpc.probe("m"), **h),
    "shared-memory": lambda client, **h: client.get_system_shared_memory_status(**h),
    "model-config": lambda client, **h: client.get_model_config("m", **h),
    "model-repository": lambda client, **h: client.get_model_repository_index(**h),
    "statistics": lambda client, **h: client.get_inference_statistics(**h),
    "trace": lambda client, **h: client.get_trace_settings(**h),
    "logging": lambda client, **h: client.get_log_settings(**h),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    write_probe(root := tmp_path_factory.mktemp("access"), "m")
    names = ("http-restricted-api", "grpc-restricted-protocol")
    flags = [f"--{name}={api}:Key=for={api}" for name in names for api in Api]
    with serve(root, *flags) as server:
        yield server


@pytest.mark.parametrize("api", Api)
def test_an_http_api_needs_its_own_header(server, api):
    for method, path in map(str.split, ROUTES[api]):
        body = probe_body() if api == "inference" else None
        for value, status in [(None, 403), ("for=other", 403), (f"for={api}", 200)]:
            answer = server.http.send(method, path, body, value and {"KEY": value}).answer()
            assert (path, answer.status) == (path, status)
            assert b"for=" not in answer.body


@pytest.mark.parametrize("api", Api)
def test_a_grpc_protocol_needs_its_own_header(server, api):
    with grpc.connect(server) as client:
        for headers in ({}, {"triton-grpc-protocol-key": "for=other"}):
            with pytest.raises(InferenceServerException, match="This protocol is restricted"):
                CALLS[api](client, headers=headers)
        assert CALLS[api](client, headers={"triton-grpc-protocol-key": f"for={api}"}) is not None


def test_the_debug_pages_are_restricted_too(tmp_path):
    with serve(tmp_path, "--http-restricted-api=statistics:key=secret") as server:
        pages = Client(server.ports["metrics"])
        assert [pages.get(path).status for path in ("/metrics", "/")] == [200, 200]
        assert server.http.get("/debug/console").status == 403
        assert pages.get("/debug/requests/1").status == 403
        for path in ("/debug/console", "/debug/tree"):
            statuses = [pages.get(path, headers).status for headers in ({}, {"key": "secret"})]
            assert statuses == [403, 200]
        answer = server.http.send(
            "POST", "/v2/systemsharedmemory/region/r/register", {"key": "/r", "byte_size": 1}
        ).answer()
        assert (answer.status, "--allow-client-shm" in answer.error) == (400, True)


def test_mutual_tls(tmp_path):
    authority = trustme.CA()
    ours, theirs = authority.issue_cert("127.0.0.1"), authority.issue_cert("client.example")
    files = {
        "root-cert": authority.cert_pem,
        "server-cert": ours.cert_chain_pems[0],
        "server-key": ours.private_key_pem,
        "cert": theirs.cert_chain_pems[0],
        "key": theirs.private_key_pem,
    }
    for name, blob in files.items():
        blob.write_to_path(tmp_path / name)
    flags = [f"--grpc-{name}={tmp_path / name}" for name in files if "-" in name]
    with serve(tmp_path, "--grpc-use-ssl-mutual=true", *flags) as server:
        trusting = {"ssl": True, "root_certificates": tmp_path / "root-cert"}
        known = {"private_key": tmp_path / "key", "certificate_chain": tmp_path / "cert"}
        with triton.InferenceServerClient(grpc.address(server), **trusting, **known) as client:
            assert client.is_server_live()
        with (
            triton.InferenceServerClient(grpc.address(server), **trusting) as client,
            pytest.raises(InferenceServerException),
        ):
            client.is_server_live()


def test_a_flag_without_effect_is_noted_in_a_json_log_file(tmp_path):
    write_probe(tmp_path, "m")
    log = tmp_path / "log"
    flags = ["--http-thread-count", "8", "--allow-gpu-metrics=0", "--allow-sagemaker=false"]
    with serve(tmp_path, *flags, "--log-format=json", f"--log-file={log}", ready=False) as server:
        wait_for(lambda: log.exists() and '"ready"' in log.read_text())
        messages = [json.loads(line)["message"] for line in log.read_text().splitlines()]
        assert "--http-thread-count has no effect here" in messages
        assert "model 'm', version 1: READY" in messages
        assert server.output == ""


def test_two_servers_can_share_a_port(tmp_path):
    with serve(tmp_path, "--reuse-http-port=1", "--id=a") as first:
        shared = f"--http-port={first.ports['http']}"
        with serve(tmp_path, "--reuse-http-port=1", "--id=b", shared):
            assert {first.http.get("/v2").json["name"] for _ in range(40)} == {"a", "b"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model-namespacing=true", "--model-namespacing is not supported"),
        ("--allow-vertex-ai", "--allow-vertex-ai is not supported"),
        ("--cache-config=redis,password=hush", "only local,size=BYTES; got 'redis,password'"),
        ("--http-restricted-api=helth:key=hush", "unknown API 'helth'"),
        ("--http-restricted-api=trace:a=hush --http-restricted-api=trace:b=c", "more than one"),
        ("--grpc-use-ssl=1", "--grpc-use-ssl needs --grpc-server-cert"),
        ("--http-header-forward-pattern=(", "not a regular expression"),
        ("--trace-config level=TENSORS", "tensors are not traced"),
    ],
)
def test_a_flag_is_refused_by_name(flags, message):
    command = [*TERCET, "serve", *FREE_PORTS, *flags.split()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, message in result.stderr) == (2, True)
    assert "hush" not in result.stderr


def test_a_restriction_of_grpc_alone_guards_the_debug_pages(tmp_path):
    with serve(tmp_path, "--grpc-restricted-protocol=inference:key=secret") as server:
        pages = Client(server.ports["metrics"])
        for path in ("/debug/console", "/debug/tree"):
            assert pages.get(path).status == 403
            allowed = pages.send("GET", path, None, {"triton-grpc-protocol-key": "secret"})
            assert allowed.answer().status == 200
