"""The three examples of the guide to models, on their published weights.

Piper's voice en_US-ljspeech-medium spoke `weather.ogg`, and the photograph comes with Matplotlib.
"""

import time
from pathlib import Path

import pytest
from matplotlib.cbook import get_sample_data

from tests.support.plain import form
from tests.support.repos import write_model
from tests.support.server import serve

DOCS = Path(__file__).parents[2] / "docs"
NAMES = ["classify", "transcribe", "search"]

pytestmark = pytest.mark.timeout(900)  # The first run downloads four models.


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("examples")
    for name in NAMES:
        write_model(root, name, code=(DOCS / f"examples/{name}.py").read_text())
    with serve(root, ready=False) as server:
        while "tercet: ready" not in server.output and server.process.poll() is None:
            time.sleep(0.1)
        server.wait_until_ready()
        yield server


@pytest.mark.parametrize("name", NAMES)
def test_the_guide_shows_the_file_as_it_is(name):
    assert (DOCS / f"examples/{name}.py").read_text() in (DOCS / "guides/models.md").read_text()


def test_classify(server):
    photograph = Path(get_sample_data("grace_hopper.jpg", asfileobj=False)).read_bytes()
    answer = server.http.infer("classify", *form([("image", photograph)], top=5), "generate")
    assert (len(answer.json), "military uniform" in answer.json) == (5, True), answer.json


def test_transcribe(server):
    speech = Path(__file__).with_name("weather.ogg").read_bytes()
    answer = server.http.infer(
        "transcribe", speech, {"Content-Type": "audio/ogg"}, "generate_stream"
    )
    assert len(answer.events) > 3
    assert "weather is good today" in "".join(answer.events).lower()


def test_a_thread_that_fails_does_not_end_the_transcriber(server):
    speech = [("audio", Path(__file__).with_name("weather.ogg").read_bytes())]
    failed = server.http.infer("transcribe", *form(speech, language="xx"), "generate_stream")
    assert (failed.status, "xx" in failed.events[0]["error"]) == (500, True)
    assert server.http.infer("transcribe", *form(speech), "generate_stream").status == 200


@pytest.mark.parametrize("kept", [0, 100, 20_000])
def test_a_picture_that_is_cut_short_is_the_callers_fault(server, kept):
    photograph = Path(get_sample_data("grace_hopper.jpg", asfileobj=False)).read_bytes()
    answer = server.http.infer("classify", *form([("image", photograph[:kept])]), "generate")
    assert (answer.status, "not a readable picture" in answer.error) == (400, True)


def test_a_file_that_is_not_audio_is_the_callers_fault(server):
    answer = server.http.infer("transcribe", *form([("audio", b"some text")]), "generate_stream")
    assert (answer.status, "'audio' is not readable" in answer.events[0]["error"]) == (400, True)


def test_a_query_may_be_longer_than_the_models_take(server):
    body = {"query": "round a number " * 200, "top": 1}
    assert server.http.infer("search", body, route="generate").status == 200


def test_search(server):
    body = {"query": "round a number to two digits", "top": 2}
    first, second = server.http.infer("search", body, route="generate").json
    assert first["text"].startswith("round:")
    assert first["score"] >= second["score"]
