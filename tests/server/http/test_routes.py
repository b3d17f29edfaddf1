"""`/v1/embeddings` through OpenAI's client, and the OpenAPI document against what is served."""

import json
import re
from pathlib import Path

import numpy as np
import openai
import pytest
import trio
import yaml
from openapi_schema_validator import OAS31Validator
from openapi_spec_validator import validate

import tercet
from tercet.server.cli import serve
from tercet.server.http import openapi, service
from tercet.server.http.routes import App
from tercet.server.llm.routes import add_openai_routes
from tercet.server.settings.fields import Settings
from tests.support.http import Client, given
from tests.support.shared_server import server as server

DEPLOY = Path(__file__).parents[3] / "docs/deploy"
TEXTS = ["A cat sits.", "A kitten rests.", "Les marchés ont chuté."]
INFER = {"id": "a", "inputs": [given("x", [[1, 3]], shape=[1, 2])], "parameters": {"priority": 1}}
BODIES = {
    "infer": INFER | {"outputs": [{"name": "y", "parameters": {"classification": 1}}]},
    "infer_stream": INFER,
    "generate": {"x": [1, 3]},
    "generate_stream": {"x": [1, 3]},
    "index": {"ready": True},
    "load": {"parameters": {}},
    "unload": {"parameters": {"unload_dependents": False}},
    "set_logging": {"log_info": True},
    "set_tracing": {"trace_rate": "5"},
    "set_model_tracing": {"trace_rate": None},
    "embeddings": {"model": "embed", "input": TEXTS},
}
# This server has no language model, so these get 404.
LANGUAGE_BODIES = {
    "complete": {"prompt": "Hi"},
    "chat": {"messages": [{"role": "user", "content": "Hi"}]},
    "tokenize": {"prompt": "Hi"},
    "detokenize": {"tokens": [1]},
}


@pytest.fixture
def client(server):
    with openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key="unused",
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    ) as client:
        yield client


@pytest.mark.parametrize("form", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings_equal_the_pipelines(server, client, form):
    direct = server.http.infer("embed", {"inputs": [given("text", TEXTS, "BYTES")]})
    answer = client.embeddings.create(model="embed", input=TEXTS, dimensions=384, **form)
    assert [item.index for item in answer.data] == [0, 1, 2]
    vectors = np.array([item.embedding for item in answer.data])
    np.testing.assert_allclose(vectors.ravel(), direct.data("embedding"), atol=1e-6)
    assert vectors[0] @ vectors[1] > vectors[0] @ vectors[2]
    assert answer.usage.prompt_tokens == sum(direct.data("token_count"))
    alone = client.embeddings.create(model="embed", input=TEXTS[0], **form)
    assert alone.usage.total_tokens == len(["[CLS]", "a", "cat", "sits", ".", "[SEP]"])


def test_a_text_past_the_limit_is_refused_unless_it_may_be_truncated(server, client):
    fits, long = "cat " * 254, "cat " * 254 + "dog " * 46
    with pytest.raises(openai.BadRequestError, match=r"input\[129\] has 302 tokens, .* is 256"):
        client.embeddings.create(model="embed", input=["a"] * 129 + [long])
    bodies = [{"inputs": [given("text", ["a", text], "BYTES")]} for text in (long, fits)]
    refused, whole = [p.answer() for p in [server.http.start("embed", body) for body in bodies]]
    assert (refused.status, "text[1] has 302 tokens" in refused.error) == (400, True)
    assert whole.data("token_count") == [3, 256]
    with pytest.raises(openai.BadRequestError, match=r"has 1200000 characters, .* is 16384"):
        client.embeddings.create(model="embed", input=long * 1000)
    cut = client.embeddings.create(model="embed", input=long * 1000, extra_body={"truncate": True})
    assert cut.usage.total_tokens == 256
    np.testing.assert_allclose(cut.data[0].embedding, whole.data("embedding")[384:], atol=1e-5)


def test_many_texts_go_in_batches_that_the_model_takes(client):
    answer = client.embeddings.create(model="lengths", input=["a", "", "abc", "é", "abcde"])
    assert [item.embedding for item in answer.data] == [[1, 2], [0, 2], [3, 2], [2, 2], [5, 1]]
    assert answer.usage is None
    answer = client.embeddings.create(model="embed", input=["a"] * 130)
    assert (len(answer.data), answer.usage.total_tokens) == (130, 3 * 130)


@pytest.mark.parametrize(
    ("asked", "kind", "param", "cause"),
    [
        ({"model": "absent"}, openai.NotFoundError, "model", "--with-embeddings"),
        ({"model": "hello"}, openai.NotFoundError, "model", "no embedding model 'hello'"),
        ({"input": [[1, 2]]}, openai.BadRequestError, "input", "token ids"),
        ({"input": []}, openai.BadRequestError, "input", "1 to 2048"),
        ({"input": ["a"] * 2049}, openai.BadRequestError, "input", "got 2049"),
        ({"input": "a" * (8 << 20)}, openai.APIStatusError, None, "exceeds 8388608"),
        ({"dimensions": 64}, openai.BadRequestError, "dimensions", "gives 384"),
        ({"model": "lengths", "dimensions": 3}, openai.BadRequestError, "dimensions", "gives 2"),
        ({"encoding_format": "int8"}, openai.BadRequestError, None, "encoding_format"),
        ({"extra_body": {"pooling": 5}}, openai.BadRequestError, "pooling", "not supported"),
    ],
)
def test_embedding_errors(client, asked, kind, param, cause):
    with pytest.raises(kind, match=cause) as raised:
        client.embeddings.create(**{"model": "embed", "input": "a"} | asked)
    assert (raised.value.param, raised.value.type) == (param, "invalid_request_error")


def test_a_hang_up_stops_an_embedding_and_its_later_batches(server):
    before = server.metric("nv_inference_exec_count", model="lengths")
    body = {"model": "lengths", "input": ["wait", "a", "b", "c"]}
    pending = server.http.send("POST", "/v1/embeddings", body)
    server.wait_event("start", "wait")
    pending.hang_up()
    server.wait_event("cancelled", "wait")
    server.wait_live(0, model="lengths")
    assert server.metric("nv_inference_exec_count", model="lengths") == before + 1


async def test_each_ports_document_has_just_the_routes_of_its_app(tmp_path, monkeypatch):
    apps, start = [], service.HttpService.__init__
    monkeypatch.setattr(
        service.HttpService, "__init__", lambda s, app, *a: apps.append(app) or start(s, app, *a)
    )
    ports = {"http_port": 0, "allow_grpc": False, "metrics_port": 0}
    rule = {"http_restricted_api": "inference:key=secret", "model_control_mode": "explicit"}
    async with tercet.open_server(tmp_path, **ports, **rule) as server:
        for app, name in zip(apps, ("http", "metrics"), strict=True):
            http = Client(int(server.addresses[name].rpartition(":")[2]))
            document = (await trio.to_thread.run_sync(http.get, "/openapi.json")).json
            routes = {f"{m.upper()} {path}" for path, ms in document["paths"].items() for m in ms}
            assert routes == {
                f"{method} " + re.sub(r"<(?:\w+:)?(\w+)>", r"{\1}", rule.rule)
                for rule in app.url_map.iter_rules()
                for method in rule.methods - {"HEAD", "OPTIONS"}
            }
        http = Client(int(server.addresses["http"].rpartition(":")[2]))
        refused = await trio.to_thread.run_sync(
            lambda: http.send("POST", "/v1/embeddings").answer()
        )
        assert refused.status == 403


def test_a_language_models_document_describes_the_bodies_that_it_takes():
    add_openai_routes(app := App(), None, Settings())
    validate(document := openapi.document(app.operations))
    assert set(document["paths"]) == {
        *("/health", "/metrics", "/openapi.json", "/v1/models", "/v1/models/{name}"),
        *("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"),
    }
    body = document["paths"]["/v1/chat/completions"]["post"]["requestBody"]
    schema = body["content"]["application/json"]["schema"] | {"components": document["components"]}
    assert OAS31Validator(schema).is_valid({"messages": [{"role": "user", "content": "Hi"}]})
    assert not OAS31Validator(schema).is_valid({"messages": [{"role": "cat", "content": "Hi"}]})


@pytest.mark.parametrize("port", ["http", "metrics"])
def test_every_route_answers_as_its_document_says(server, port, tmp_path):
    http = Client(server.ports[port])
    validate(document := http.get("/openapi.json").json)

    def check(content, value):
        schema = content["application/json"]["schema"]
        OAS31Validator(schema | {"components": document["components"]}).validate(value)

    region = Path("/dev/shm", f"tercet-{server.process.pid}")
    bodies = BODIES | LANGUAGE_BODIES | {"register_region": {"key": region.name, "byte_size": 8}}
    operations = [
        (path, method, operation)
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
        if operation["tags"] != ["Models"]  # `test_docs_page.py` checks each model's own entry.
    ]
    operations.sort(key=lambda entry: "unregister" in entry[0])
    region.write_bytes(bytes(8))
    try:
        for path, method, operation in operations:
            name = operation["operationId"].removesuffix("_of_version")
            if body := bodies.get(name):
                check(operation["requestBody"]["content"], body)
            model = {"unload": "absent", "language_model": "embed"}.get(name, "hello")
            target = path.format(name=model, version=1, region="r", number=1)
            answer = http.send(method.upper(), target, body).answer()
            if name in LANGUAGE_BODIES:
                assert answer.status == 404, answer.body
            else:
                assert (answer.status == 200) == ("200" in operation["responses"]), answer.body
            said = operation["responses"].get(str(answer.status), operation["responses"]["default"])
            if answer.body:
                kind = answer.headers.get_content_type()
                assert kind in said["content"], path
                if kind == "application/json":
                    check(said["content"], answer.json)
            else:
                assert "content" not in said, path
    finally:
        region.unlink()


def test_the_deployment_files_use_real_flags_and_routes(server):
    runtime, _ = yaml.safe_load_all((DEPLOY / "kserve.yaml").read_text())
    [container] = runtime["spec"]["containers"]
    entry = json.loads(re.search(r"ENTRYPOINT (.*)", (DEPLOY / "Dockerfile").read_text())[1])
    assert entry[1] == "serve"
    settings = serve.parse(entry[2:] + container["args"])
    assert settings.http_address == "0.0.0.0"
    for kind in ("startup", "liveness", "readiness"):
        probe = container[f"{kind}Probe"]["httpGet"]
        assert "get" in server.http.get("/openapi.json").json["paths"][probe["path"]]
        assert probe["port"] == settings.http_port
