"""`--api-key`, on the proxy and on the servers behind it."""

import openai
import psutil
import pytest
from openapi_spec_validator import validate
from tritonclient import grpc

from tercet.server.cli import disaggregated, llm
from tests.server.llm.servers import started
from tests.support.http import Client
from tests.support.ports import free_ports

PROXY_KEY, SERVER_KEY = "secret-of-the-proxy", "secret-of-a-server"
BODY = {"prompt": "Hi", "max_tokens": 3, "ignore_eos": True}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def guarded(model):
    """The proxy starts a context server with the proxy's key, and the other with its own."""
    context, generation = free_ports(2)
    config = {
        "port": 0,
        "model": str(model),
        "served_model_name": "tiny",
        "context_servers": {"urls": [f"127.0.0.1:{context}"]},
        "generation_servers": {"urls": [f"127.0.0.1:{generation}"], "server_api_key": SERVER_KEY},
    }
    flags = "-c", "config.yaml", "--start-servers", f"--api-key={PROXY_KEY}"
    with started("disaggregated", *flags, config=config, env={"TERCET_API_KEY": "other"}) as front:
        yield front.ready(), Client(context), Client(generation)
        assert "secret" not in front.output


def test_each_asks_for_its_own_key(guarded):
    front, *servers = guarded
    keys = PROXY_KEY, PROXY_KEY, SERVER_KEY
    for client, key in zip([front.http, *servers], keys, strict=True):
        assert client.send("POST", "/v1/completions", BODY, bearer(key)).answer().status == 200
        assert client.get("/v1/models", bearer(key)).status == 200
        assert [client.get(path).status for path in ("/health", "/metrics")] == [200, 200]
        wrong = {PROXY_KEY, SERVER_KEY, "other", key[:-1], key + "x", "é"} - {key}
        for headers in ({}, {"Authorization": key}, *map(bearer, wrong)):
            answer = client.send("POST", "/v1/completions", BODY, headers).answer()
            assert (answer.status, answer.headers["WWW-Authenticate"]) == (401, "Bearer")


def test_no_other_route_leads_to_the_model(guarded):
    front, context, _ = guarded
    for client, method, path, status in [
        (front.http, "GET", "/v1/models", 401),
        (front.http, "POST", "/v1/chat/completions", 401),
        (front.http, "POST", "/tokenize", 401),
        (context, "POST", "/tercet/probe/v1/completions", 401),
        (context, "DELETE", "/tercet/leases/1", 401),
        (context, "POST", "/v2/models/tiny/generate", 403),
        (context, "POST", "/v2/models/tiny/infer", 403),
        (context, "POST", "/v2/repository/index", 403),
    ]:
        assert client.send(method, path, b"{}").answer().status == status, path
    body = {"text_input": "Hi", "max_tokens": 2}
    assert context.infer("tiny", body, bearer(PROXY_KEY), "generate").status == 200


def test_the_proxy_describes_its_routes_to_a_client_with_the_key(guarded):
    assert guarded[0].http.get("/openapi.json").status == 403
    document = guarded[0].http.get("/openapi.json", bearer(PROXY_KEY)).json
    validate(document)
    assert "/tokenize" in document["paths"]


def test_openais_client_understands_the_refusal(guarded):
    with guarded[0].client() as client:
        with pytest.raises(openai.AuthenticationError) as caught:
            client.models.list()
        assert caught.value.code == "invalid_api_key"
        assert client.with_options(api_key=PROXY_KEY).models.retrieve("tiny").id == "tiny"


def test_the_variable_guards_grpc_too(model):
    flags = "--http-port=0", "--grpc-port=0"
    with (
        started("llm", model, *flags, env={"TERCET_API_KEY": SERVER_KEY}) as server,
        grpc.InferenceServerClient(f"127.0.0.1:{server.ready().ports['grpc']}") as client,
    ):
        assert client.is_server_ready()
        with pytest.raises(grpc.InferenceServerException, match="restricted"):
            client.get_model_metadata("tiny")
        headers = {"triton-grpc-protocol-authorization": f"Bearer {SERVER_KEY}"}
        assert client.get_model_metadata("tiny", headers=headers).name == "tiny"


def test_no_child_has_a_key_on_its_command_line(guarded):
    children = psutil.Process(guarded[0].process.pid).children(recursive=True)
    assert len(children) >= 2
    assert not any("secret" in word for child in children for word in child.cmdline())


@pytest.mark.parametrize("key", ["", " ", "secret é", "secret\nline"])
def test_a_key_that_no_client_could_send_stops_the_start(key, capsys, monkeypatch):
    with pytest.raises(SystemExit):
        llm.main(["model", f"--api-key={key}"])
    monkeypatch.setenv("TERCET_API_KEY", key)
    with pytest.raises(SystemExit):
        disaggregated.main(["-c", "config.yaml"])
    errors = capsys.readouterr().err
    assert "--api-key must be" in errors
    assert "TERCET_API_KEY must be" in errors
    assert "secret" not in errors
