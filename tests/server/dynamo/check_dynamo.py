"""`tercet dynamo` behind the real Dynamo front end. `.ci/run` runs it apart from the suite:

pip install -e '.[dynamo]' && pip install --no-deps ai-dynamo==1.6.1
tests/server/workers/isolated pytest tests/server/dynamo/check_dynamo.py
"""

from contextlib import contextmanager

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.server.dynamo.support import dynamo_front_end, wait_model
from tests.server.workers.support import running
from tests.support import repos
from tests.support.grpc import CANCEL_STYLES, Answers, address, connect, given, probe, streaming
from tests.support.server import TERCET

ARRAYS = {
    "BOOL": np.array([True, False]),
    "UINT64": np.array([2**64 - 1, 0], np.uint64),
    "FP16": np.array([1.5, -2], np.float16),
    "BYTES": np.array([b"\x00\xff", b""], object),
}


@contextmanager
def bridge(front, root, *models):
    command = (*TERCET, "dynamo", f"--model-repository={root}", "--grace-secs=0.2")
    with running(*command, env=front.env, journal=front) as started:
        started.wait_output("with Dynamo", len(models))
        for model in models:
            wait_model(front, model)
        yield started


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    root = tmp_path_factory.mktemp("bridged")
    repos.write_probe(root, "probe")
    repos.write_probe(root, "producer", "producer")
    repos.write_chain(root, "probe.Twice", "probe", "probe")
    config = 'backend: "identity"\n'
    for index, datatype in enumerate(ARRAYS):
        for kind in ("input", "output"):
            name = f"{kind.upper()}{index}"
            config += repos.tensor(kind, name, datatype.replace("BYTES", "STRING"))
    repos.write_model(root, "types", config)
    models = ("probe", "producer", "probe.Twice", "types")
    with dynamo_front_end() as front, bridge(front, root, *models):
        yield front


@pytest.fixture
def client(front):
    with connect(front) as client:
        yield client


def test_models_and_ensembles_answer_with_their_configs(client):
    assert client.get_model_config("probe").config.backend == "python"
    for model in ("probe", "probe.Twice"):
        assert client.infer(**probe(model, x=[1, 2.5])).as_numpy("y").tolist() == [1, 2.5]


def test_tensors_keep_their_types(client):
    inputs = [given(f"INPUT{n}", ARRAYS[kind], kind) for n, kind in enumerate(ARRAYS)]
    result = client.infer("types", inputs)
    for index, array in enumerate(ARRAYS.values()):
        np.testing.assert_array_equal(result.as_numpy(f"OUTPUT{index}"), array, strict=True)


def test_a_decoupled_model_streams(client):
    with streaming(client) as answers:
        client.async_stream_infer(**probe("producer", count=40))
        assert [answers.next().as_numpy("y")[0] for _ in range(40)] == list(range(40))


def test_errors_keep_their_words(front, client):
    with pytest.raises(InferenceServerException, match="unexpected inference input 'z'"):
        client.infer("probe", [given("z", np.ones(1, np.float32))])
    front.let_go("bad")
    with pytest.raises(InferenceServerException, match="the probe failed"):
        client.infer(**probe("probe", "bad", probe="fail"))


@pytest.mark.parametrize("style", ["cancel_future", "stop_stream"])
def test_dynamos_stop_signal_reaches_the_model(front, style):
    request = probe("probe", style, probe="hold")
    with CANCEL_STYLES[style](address(front), request, lambda: front.wait_event("start", style)):
        assert front.wait_event("cancelled", style)


def test_sigterm_unregisters_and_drains(front, client, tmp_path):
    repos.write_probe(tmp_path, "brief")
    with bridge(front, tmp_path, "brief") as brief:
        client.async_infer(**probe("brief", "last", brief="hold"), callback=(answers := Answers()))
        front.wait_event("start", "last")
        brief.process.terminate()
        wait_model(front, "brief", ready=False)
        front.let_go("last")
        assert answers.next().as_numpy("y").tolist() == [1]
        assert brief.wait_exit() == 0
    assert front.events("finalize", model="brief")
    assert not front.events("cancelled", "last")
