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
# The model `count` is a worker's, so the workers' own tests call it.
CURL_BLOCKS = [each for each in BLOCKS if each.startswith("curl") and "/count/" not in each]
# What the output of each block of commands holds, by the model that it calls.
EXPECTED = {
    "embed": '"shape":[2,384]',
    "shout": '"loud":["HELLO?","THERE?"],"length":[6,6]',
    "squares": '"squared":4}\n\n',
    "add_sub": '"data":[2.0,3.0,4.0,NaN]',
    "quadruple": '"output":[4.0,8.0]',
    "tally": '"total":7',
    "smol": '"text_output"',
    "countdown": '"output":1}\n\n',
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    for block in BLOCKS:
        if found := re.match(r"# (models/\S+)\n", block):
            (folder / found[1]).parent.mkdir(parents=True, exist_ok=True)
            (folder / found[1]).write_text(block)
    explicit = ("--model-control-mode=explicit", "--load-model=*")
    with serve(folder / "models", EXAMPLES, "--with-embeddings", *explicit) as server:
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
    [(model, route)] = re.findall(r"models/(\w+)/(\w+)", command)
    pending = send(server, command)
    if "--max-time" in command:
        wait_for(lambda: server.metric("nv_inference_exec_count", model=model))
        pending.hang_up()
        assert wait_for(lambda: "slow: cancelled after" in server.output)
    elif route == "load":
        assert pending.answer().status == 200
    else:
        assert EXPECTED[model] in pending.answer().body.decode()


def test_the_guides_triton_model(server):
    assert server.http.infer("patient", {"x": [1, 2]}, route="generate").json["y"] == [2, 3]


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
