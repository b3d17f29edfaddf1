"""The docs' examples run: each block that starts with a file's path, and each `curl` command."""

import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tercet.model_repo.repository.manager import EXAMPLES
from tests.support.http import given
from tests.support.server import serve, wait_for

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TEXT = "".join(page.read_text() for page in PAGES)
BLOCKS = [textwrap.dedent(block) for block in re.findall(r"```\w+\n(.*?)```", TEXT, re.DOTALL)]
# What each command's output holds, by the model that it calls.
EXPECTED = {
    "embed": '"shape":[2,384]',
    "shout": '"loud":["HELLO?","THERE?"],"length":[6,6]',
    "add_two": '"y":[3.0,4.0]',
    "add_sub": '"data":[2.0,3.0,4.0,NaN]',
    "quadruple": '"output":[4.0,8.0]',
    "relay": '"y":[2.0,3.0]',
    "tally": '"total":5',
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


@pytest.mark.parametrize("command", [block for block in BLOCKS if block.startswith("curl")])
def test_a_curl_command(server, command):
    """Sent by our own client, since a bare machine may have no curl."""
    words = shlex.split(command)
    [(path, model, route)] = re.findall(r"localhost:8000(/v2/\S*models/(\w+)/(\w+))", command)
    pending = server.http.send("POST", path, words[words.index("-d") + 1].encode())
    if "--max-time" in words:
        wait_for(lambda: server.metric("nv_inference_exec_count", model=model))
        pending.hang_up()
        assert wait_for(lambda: "slow: cancelled after" in server.output)
    elif route == "load":
        assert pending.answer().status == 200
    else:
        assert EXPECTED[model] in pending.answer().body.decode()


def test_the_readmes_model(server):
    assert server.http.infer("double", {"inputs": [given("x", [1, 2])]}).data() == [2, 4]


@pytest.mark.parametrize("model", ["pipeline", "pipeline_limited"])
def test_the_bundled_pipelines(server, model):
    events = server.http.infer(model, {"count": 3}, route="generate_stream").events
    assert [event["mean"] for event in events] == [0, 1, 2]


def test_every_flag_is_documented():
    usage = subprocess.check_output([sys.executable, "-m", "tercet", "serve", "--help"], text=True)
    flags = set(re.findall(r"^  (--[a-z-]+)", usage, re.MULTILINE))
    assert flags - set(re.findall(r"--[a-z-]+", TEXT)) == set()


def test_ci_runs_the_readmes_test_command():
    [command] = [
        block for block in BLOCKS if ".venv/bin/pytest" in block and "constraints" in block
    ]
    assert command in (ROOT / ".ci/run").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]
