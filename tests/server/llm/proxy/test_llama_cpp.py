"""The proxy in front of two real llama.cpp servers, on SmolLM2-135M."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import snapshot_download

from tests.server.llm.servers import Relay, events_of, proxy
from tests.support.gguf_file import write_gguf
from tests.support.http import Client
from tests.support.ports import free_port
from tests.support.server import PATIENCE, wait_for

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
KEY = "the-servers-key"
LONG = 2000  # This many tokens, to prefill or to generate, nearly fill a slot.
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


class LlamaServer:
    def __init__(self, model, folder):
        self.http = Client(free_port())
        flags = f"--host 127.0.0.1 --port {self.http.port} -t 1 -np 2 -c 4096 -b 32 --cache-ram 0"
        command = ["llama-server", "-m", model, "--slot-save-path", folder, "--api-key", KEY]
        self.process = subprocess.Popen([*command, *flags.split(), "--log-disable"])

    def close(self):
        self.process.kill()
        self.process.wait()

    def is_ready(self):
        assert self.process.poll() is None
        with suppress(OSError):
            return self.http.get("/health").status == 200

    def ask(self, path, body=None):
        headers = {"Authorization": f"Bearer {KEY}"}
        answer = self.http.send("GET" if body is None else "POST", path, body, headers).answer()
        assert answer.status == 200, answer.body
        return answer.json

    def busy(self):
        return sum(slot["is_processing"] for slot in self.ask("/slots"))

    def erase(self):
        """Empty the slots, and return how many tokens each had."""
        return [self.ask(f"/slots/{slot}?action=erase", {})["n_erased"] for slot in range(2)]


@pytest.fixture(scope="module")
def _llama(tmp_path_factory):
    if shutil.which("llama-server") is None:
        # `.ci/run` installs it wherever it has micromamba.
        assert not (os.environ.get("TERCET_TEST_NO_SKIPS") and shutil.which("micromamba"))
        pytest.skip("llama-server is not on PATH")
    files = ["*.json", "model.safetensors"]
    source = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))
    model = write_gguf(source, tmp_path_factory.mktemp("gguf") / "model.gguf")
    folder = tmp_path_factory.mktemp("slots")
    with ExitStack() as stack:
        stack.callback(model.unlink)
        servers = [stack.enter_context(closing(LlamaServer(model, folder))) for _ in "12"]
        relays = [stack.enter_context(closing(Relay())) for _ in servers]
        for server, relay in zip(servers, relays, strict=True):
            wait_for(server.is_ready)
            relay.port = server.http.port
        keys = {"engine": "llama.cpp", "slot_save_path": str(folder), "server_api_key": KEY}
        yield SimpleNamespace(
            proxy=stack.enter_context(proxy(relays[:1], relays[1:], **keys)).ready(),
            context=servers[0],
            generation=servers[1],
            to_context=relays[0],
            to_generation=relays[1],
            files=lambda: list(folder.iterdir()),
        )


@pytest.fixture
def llama(_llama):
    """Each test starts with empty slots, and must leave both servers idle and no file."""
    _llama.context.erase()
    _llama.generation.erase()
    yield _llama
    _llama.proxy.wait_gauge("proxy_requests_live", 0)
    wait_for(lambda: _llama.context.busy() == _llama.generation.busy() == 0)
    assert _llama.files() == []


@pytest.mark.parametrize(
    ("path", "fields"),
    [(COMPLETIONS, {"prompt": "One, two, three, four,"}), (CHAT, {"messages": QUESTION})],
)
def test_the_answer_is_one_servers_and_decode_computes_one_prompt_token(llama, path, fields):
    fields = fields | {"max_tokens": 7, "temperature": 0, "frequency_penalty": 0.01}
    split = llama.proxy.http.send("POST", path, fields).answer().json
    length = split["usage"]["prompt_tokens"]
    assert (split["timings"]["cache_n"], split["timings"]["prompt_n"]) == (length - 1, 1)
    assert llama.context.erase() == [length, 0]

    alone = llama.context.ask(path, fields)
    assert alone["timings"]["prompt_n"] == length
    assert split.keys() == alone.keys()
    assert (split["object"], split["choices"]) == (alone["object"], alone["choices"])

    streamed = llama.proxy.http.send("POST", path, fields | {"stream": True}).answer()
    *chunks, done = events_of(streamed.body)
    parts = [choice.get("delta", choice) for chunk in chunks for choice in chunk["choices"]]
    text = "".join(part.get("text") or part.get("content") or "" for part in parts)
    [choice] = alone["choices"]
    assert not any("prompt_progress" in chunk for chunk in chunks)
    assert (text, done) == (choice.get("text") or choice["message"]["content"], "[DONE]")


def test_more_callers_than_slots_each_get_their_own_kv(llama):
    def send(number):
        return llama.proxy.post(prompt=[100 + number] * (5 + number), max_tokens=2).json["timings"]

    with ThreadPoolExecutor(6) as threads:
        timings = list(threads.map(send, range(6)))
    assert [(t["cache_n"], t["prompt_n"]) for t in timings] == [(4 + n, 1) for n in range(6)]


def test_choices_prompts_logprobs_and_the_tokenizer_pass_through(llama):
    front = llama.proxy
    for more in ({"prompt": "Hi there", "n": 2}, {"prompt": ["Hi", "Dear"]}):
        choices = front.post(max_tokens=3, logprobs=1, **more).json["choices"]
        assert [choice["index"] for choice in choices] == [0, 1]
        for choice in choices:
            assert "".join(t["token"] for t in choice["logprobs"]["content"]) == choice["text"]
    tokens = front.post("/tokenize", content="Hi there").json
    assert front.post("/detokenize", **tokens).json == {"content": "Hi there"}
    assert front.http.get("/v1/models").json["data"][0]["id"] == "model.gguf"
    refused = front.post(prompt=[100] * 3000)
    assert (refused.status, b"context size" in refused.body) == (400, True)
    assert front.post(prompt="Hi", id_slot=0).json["error"]["param"] == "id_slot"


def test_the_usage_counts_every_choice_and_each_prompt_once(llama):
    def usage(path, **fields):
        counts = llama.proxy.post(path, max_tokens=2, ignore_eos=True, **fields).json["usage"]
        return counts["prompt_tokens"], counts["completion_tokens"], counts["total_tokens"]

    assert usage(COMPLETIONS, prompt=[[100] * 3, [101] * 5], n=2) == (8, 8, 16)
    length, _, _ = usage(CHAT, messages=QUESTION)
    assert usage(CHAT, messages=QUESTION, n=2) == (length, 4, length + 4)


def test_a_hang_up_in_prefill(llama):
    pending = llama.proxy.start(prompt=[100] * LONG)
    wait_for(llama.context.busy)
    pending.hang_up()
    wait_for(lambda: not llama.context.busy())
    assert sum(llama.context.erase()) < LONG
    assert llama.generation.erase() == [0, 0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_in_the_prefill_of_a_request_that_is_not_split(llama, stream):
    """Another caller's stream hides the hang-up from llama.cpp until it has something to write."""
    other = llama.proxy.start(prompt="Hi", max_tokens=LONG, ignore_eos=True, stream=True)
    wait_for(llama.generation.busy)
    pending = llama.proxy.start(prompt=[[100] * LONG, [101] * LONG], max_tokens=1, stream=stream)
    wait_for(lambda: llama.generation.busy() == 2)
    pending.hang_up()
    wait_for(lambda: llama.generation.busy() == 1)
    other.hang_up()
    wait_for(lambda: not llama.generation.busy())
    assert max(llama.generation.erase()) < LONG


def test_a_client_that_asks_for_progress_gets_it(llama):
    answer = llama.proxy.post(prompt="Hi", max_tokens=1, stream=True, return_progress=True)
    assert "prompt_progress" in events_of(answer.body)[0]


@pytest.mark.parametrize(
    ("relay", "start", "reply_bytes", "files"),
    [
        ("to_context", b"POST /slots", None, 0),
        ("to_context", b"POST /slots", 0, 1),
        ("to_generation", b"POST /slots", 0, 1),
    ],
    ids=["before the save", "in the save", "in the restore"],
)
def test_a_hang_up_between_the_phases(llama, relay, start, reply_bytes, files):
    relay = getattr(llama, relay)
    with relay.holding(start, reply_bytes):
        pending = llama.proxy.start(prompt="Hi there", max_tokens=LONG)
        assert relay.held.wait(PATIENCE)
        assert len(llama.files()) == files
        pending.hang_up()
    llama.proxy.wait_gauge("proxy_requests_live", 0)
    wait_for(lambda: not llama.generation.busy())
    assert sum(llama.generation.erase()) < LONG


def test_a_hang_up_in_decode_or_in_the_wait_for_a_slot(llama):
    """The stream is left for last, since it hides from llama.cpp that another caller has left."""
    whole, stream = (
        llama.proxy.start(prompt="Hi", max_tokens=LONG, stream=s) for s in (False, True)
    )
    wait_for(lambda: llama.generation.busy() == 2)
    queued = llama.proxy.start(prompt="Hi")
    llama.proxy.wait_gauge("proxy_server_requests", 3)
    wait_for(llama.files)
    queued.hang_up()
    wait_for(lambda: not llama.files())
    whole.hang_up()
    wait_for(lambda: llama.generation.busy() == 1)
    stream.hang_up()
    wait_for(lambda: llama.generation.busy() == 0)
    assert max(llama.generation.erase()) < LONG


def test_a_file_that_cannot_be_restored_is_not_the_clients_fault(llama):
    with llama.to_generation.holding(b"POST /slots"):
        pending = llama.proxy.start(prompt="Hi")
        assert llama.to_generation.held.wait(PATIENCE)
        llama.files()[0].unlink()
    answer = pending.answer()
    assert (answer.status, b"--slot-save-path" in answer.body) == (502, True)
