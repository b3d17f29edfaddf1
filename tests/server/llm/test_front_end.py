"""The limits of the HTTP port hold for `tercet llm` and the proxy too."""

import json

import psutil
import pytest

from tests.server.llm.servers import llm, proxy
from tests.support.usage import MIB, probing

FRIEND = "http://localhost:3000"


@pytest.fixture(scope="module")
def servers(model):
    with llm(model, f"--cors-origin={FRIEND}") as server:
        server.ready()
        with proxy([server], [server], None, f"--cors-origin={FRIEND}") as front:
            yield {"llm": server, "proxy": front.ready()}


@pytest.fixture(params=["llm", "proxy"])
def server(servers, request):
    return servers[request.param]


def test_only_an_admitted_page_gets_a_stream(server):
    def send(origin):
        body = {"prompt": "Hi", "max_tokens": 1, "stream": True}
        return server.http.send("POST", "/v1/completions", body, {"Origin": origin}).answer()

    assert send("http://localhost:3001").status == 403
    answer = send(FRIEND)
    assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (200, FRIEND)
    assert answer.headers["X-Accel-Buffering"] == "no"


HEAVY = {
    "lists": (200, lambda: {"prompt": "Hi", "metadata": [[]] * 140_000}),
    "more lists": (413, lambda: {"prompt": "Hi", "metadata": [[]] * 1_000_000}),
    "token ids": (400, lambda: {"prompt": [1] * 290_000}),
    "text": (400, lambda: {"prompt": "a " * 7 * MIB}),
    "more text": (413, lambda: {"prompt": "a " * 20 * MIB}),
}


@pytest.mark.parametrize("case", HEAVY)
def test_no_body_holds_up_a_probe(server, case):
    status, make = HEAVY[case]
    body = json.dumps(make()).encode()
    with probing(server, "/metrics") as probes:
        answer = server.http.send("POST", "/v1/completions", body).answer()
    assert answer.status == status, answer.body
    assert probes.longest < 0.3


def test_a_long_prompt_is_judged_in_another_process(servers):
    server = servers["llm"]
    answer = server.post(
        "/v1/chat/completions", messages=[{"role": "user", "content": "a " * 200_000}]
    )
    assert (answer.status, answer.json["error"]["code"]) == (400, "context_length_exceeded")
    children = psutil.Process(server.process.pid).children()
    assert any("parser_pool" in "".join(child.cmdline()) for child in children)
