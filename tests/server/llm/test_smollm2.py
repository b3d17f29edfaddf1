"""The real model, started by one command from the example's YAML, against transformers' tokens."""

import json
import re
import signal
from pathlib import Path

import psutil
import pytest
import yaml
from huggingface_hub import snapshot_download

from tests.server.llm.servers import LlmServer, started, tokens_of
from tests.support.http import Client
from tests.support.ports import free_ports

HERE = Path(__file__).parent
REFERENCE = json.loads((HERE / "smollm2-greedy.json").read_text())
CASES = REFERENCE["cases"]


@pytest.fixture(scope="module")
def servers():
    snapshot_download(REFERENCE["model"], allow_patterns=["model.safetensors"])  # At its own pace.
    config = yaml.safe_load((HERE.parents[2] / "docs/examples/disaggregated.yaml").read_text())
    config |= {"port": 0, "hostname": "127.0.0.1"}
    backends = []
    for phase, port in zip(["context_servers", "generation_servers"], free_ports(2), strict=True):
        config[phase]["urls"] = [f"127.0.0.1:{port}"]
        backends.append(backend := LlmServer(None, None))
        backend.http, backend.ports = Client(port), {"metrics": port}
    with started("disaggregated", "-c", "config.yaml", "--start-servers", config=config) as front:
        yield front.ready(), *backends
        family = psutil.Process(front.process.pid).children(recursive=True)
        front.process.send_signal(signal.SIGINT)
        assert front.process.wait() == 0
        assert len(family) >= 6  # A schema adds a helper to each server.
        assert psutil.wait_procs(family, 60)[1] == []


def start(server, case):
    options = {"model": REFERENCE["model"], "max_tokens": 24, "return_token_ids": True}
    if case["messages"]:
        return server.start("/v1/chat/completions", messages=case["messages"], **options)
    return server.start(prompt=case["prompt"], **options)


def assert_as_reference(answers):
    assert [tokens_of(answer) for answer in answers] == [case["new_ids"] for case in CASES]
    counts = [answer.json["usage"]["prompt_tokens"] for answer in answers]
    assert counts == [len(case["prompt_ids"]) for case in CASES]


def test_split_across_servers(servers):
    front, _, generation = servers
    before = generation.gauge("llm_tokens_prefilled")
    assert_as_reference([pending.answer() for pending in [start(front, case) for case in CASES]])
    assert generation.gauge("llm_tokens_prefilled") == before


def test_alone(servers):
    assert_as_reference([start(servers[1], case).answer() for case in CASES])


def test_in_a_batch(servers):
    pendings = [start(servers[2], case) for case in CASES]
    assert_as_reference([pending.answer() for pending in pendings])


def run_example(number, server):
    page = (HERE.parents[2] / "docs/guides/language-models.md").read_text()
    code = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[number]
    exec(code.replace("http://localhost:8000", server.url), names := {})
    return names


def test_the_docs_client_gets_json_and_a_call(servers, capsys):
    run_example(1, servers[0])
    assert capsys.readouterr().out == "city='Paris'\n" * 2


def test_the_docs_client_streams_a_chat_to_its_end_token(servers, capsys):
    names = run_example(0, servers[0])
    assert capsys.readouterr().out == CASES[2]["text_until_eos"]
    assert names["chunk"].choices[0].finish_reason == "stop"


def test_a_prompt_longer_than_the_generation_servers_step(servers):
    front, context, generation = servers
    ask = {"prompt": (CASES[1]["prompt_ids"] * 23)[:400], "max_tokens": 8, "return_token_ids": True}
    assert tokens_of(front.post(**ask)) == tokens_of(context.post(**ask))
    context.wait_idle()
    generation.wait_idle()
