"""The docs' examples run: each block that starts with a file's path, and each `curl` command."""

import re
import shlex
import textwrap
from pathlib import Path

import pytest

from tercet.model_repo.repository.manager import EXAMPLES
from tests.support.http import given
from tests.support.server import serve, wait_for

ROOT = Path(__file__).parents[2]
# The tutorial has a test of its own, which follows it in order.
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/**/*.md")) - {ROOT / "docs/tutorial.md"})]
TEXT = "".join(page.read_text() for page in PAGES)
BLOCKS = [textwrap.dedent(block) for block in re.findall(r"```\w+\n(.*?)```", TEXT, re.DOTALL)]
CURL_BLOCKS = [each for each in BLOCKS if each.startswith("curl")]
# What the output of each block of commands holds, by the model that it calls.
EXPECTED = {
    "shout": '"loud":["HELLO?","THERE?"],"length":[6,6]',
    "average": "2.5",
    "doubles": '"doubled":4.0}\n\n',
    "add_sub": '"data":[2.0,3.0,4.0,NaN]',
    "slow": '"trace_level":["TIMESTAMPS"]',
    "tally": '"total":7',
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    for block in BLOCKS:
        if found := re.match(r"# (models/\S+)\n", block):
            (folder / found[1]).parent.mkdir(parents=True, exist_ok=True)
            (folder / found[1]).write_text(block)
    with serve(folder / "models", EXAMPLES, "--with-embeddings") as server:
        yield server


def send(server, command):
    """Our own client sends the `curl` command's request, since a bare machine may have no curl."""
    words = shlex.split(command)
    [path] = re.findall(r"localhost:8000(\S+)", command)
    return server.http.send("POST", path, words[words.index("-d") + 1].encode())


@pytest.mark.parametrize("block", CURL_BLOCKS)
def test_a_block_of_curl_commands(server, block):
    *earlier, command = re.split(r"\n(?=curl)", block)
    for each in earlier:
        assert send(server, each).answer().status == 200
    [model] = re.findall(r"models/(\w+)/", command)
    pending = send(server, command)
    if "--max-time" in command:
        wait_for(lambda: server.metric("nv_inference_exec_count", model=model))
        pending.hang_up()
        assert wait_for(lambda: "slow: cancelled after" in server.output)
    else:
        assert EXPECTED[model] in pending.answer().body.decode()


def test_the_language_model_guides_config(server):
    body = {"text_input": "Why is the sky blue?", "chat": True, "max_tokens": 4}
    assert server.http.infer("smol", body, route="generate").json["text_output"]


def test_the_readmes_embedding(server):
    answer = server.http.infer("embed", {"text": "A cat sits."}, route="generate")
    assert len(answer.json["embedding"]) == 384


def test_the_readmes_model(server):
    assert server.http.infer("double", {"inputs": [given("x", [1, 2])]}).data() == [2, 4]


@pytest.mark.parametrize("model", ["pipeline", "pipeline_limited"])
def test_the_bundled_pipelines(server, model):
    events = server.http.infer(model, {"count": 3}, route="generate_stream").events
    assert [event["mean"] for event in events] == [0, 1, 2]


def test_ci_runs_the_readmes_test_command():
    [command] = [
        block for block in BLOCKS if ".venv/bin/pytest" in block and "constraints" in block
    ]
    assert command in (ROOT / ".ci/run").read_text()
