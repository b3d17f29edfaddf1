"""Each bundled kernel, served by the real backend, beside the same model on its reference."""

import os
import subprocess
import sys

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tercet.model_repo.backends.cuda.compiler import INCLUDE
from tests.cuda.support import BUNDLED, arrays_of, copy_bundled, given, unit_vectors
from tests.support import grpc, repos
from tests.support.server import serve, wait_for

# Three chunks, the last with fewer rows than k can be, in a width that is not whole float4s.
CORPUS = unit_vectors(4111, 133)
CORPUS[4000] = CORPUS[7]
CHAIN = """
platform: "ensemble"
input { name: "a" data_type: TYPE_FP32 dims: [-1, -1] }
input { name: "b" data_type: TYPE_FP32 dims: [-1, -1] }
output { name: "nearest" data_type: TYPE_INT32 dims: [-1, -1] }
ensemble_scheduling {
  step { model_name: "cuda_add_sub" model_version: -1
         input_map { key: "INPUT0" value: "a" } input_map { key: "INPUT1" value: "b" }
         output_map { key: "OUTPUT1" value: "difference" } }
  step { model_name: "search" model_version: -1
         input_map { key: "query" value: "difference" }
         output_map { key: "indices" value: "nearest" } }
}
"""


@pytest.fixture(scope="module")
def server(gpu, tmp_path_factory):
    root = tmp_path_factory.mktemp("kernels")
    for name in BUNDLED:
        for kind, copy in (("GPU", name), ("CPU", f"{name}_reference")):
            folder = copy_bundled(root, name, copy, f"instance_group {{ kind: KIND_{kind} }}\n")
            if name == "search":
                np.save(folder / "embeddings.npy", CORPUS)
    repos.write_model(root, "chain", CHAIN)
    with serve(root, env=gpu) as server:
        yield server
        assert server.metric("tercet_instance_restarts") == 0


@pytest.fixture(scope="module")
def client(server):
    with grpc.connect(server) as client:
        yield client


@pytest.fixture
def random():
    return np.random.default_rng(1)


def both(client, model, parameters=None, **arrays):
    return [
        arrays_of(client.infer(name, given(**arrays), parameters=parameters))
        for name in (model, f"{model}_reference")
    ]


def streamed(client, model, plates, **parameters):
    with grpc.streaming(client) as answers:
        client.async_stream_infer(model, given(plates=plates), parameters=parameters)
        reports = [arrays_of(answers.next())]
        while "temperatures" not in reports[-1]:
            reports.append(arrays_of(answers.next()))
    return reports


def test_each_compiles_with_no_warning_and_no_spill(nvcc, tmp_path):
    strict = ["-Werror=all-warnings", "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage"]
    command = [nvcc, "-cubin", "-arch=sm_90", *strict, f"-I{INCLUDE}", "-DWIDTH=384"]
    running = {
        name: subprocess.Popen([*command, "-o", tmp_path / name, folder / "1/model.cu"])
        for name, folder in BUNDLED.items()
    }
    assert {name: each.wait() for name, each in running.items()} == dict.fromkeys(BUNDLED, 0)
    assert all((tmp_path / name).read_bytes().startswith(b"\x7fELF") for name in BUNDLED)


def test_the_table_says_where_each_runs(server):
    assert len(BUNDLED) == 5
    assert server.output.count("on GPU 0") == 5
    assert server.output.count("on its NumPy reference, since its instance_group is KIND_CPU") == 5


@pytest.mark.parametrize("shape", [(1, 0), (1, 1), (3, 341), (1, 1024), (5, 205), (64, 4099)])
def test_add_sub(client, random, shape):
    a, b = random.standard_normal((2, *shape), np.float32)
    found, expected = both(client, "cuda_add_sub", INPUT0=a, INPUT1=b)
    np.testing.assert_equal(found, expected)
    np.testing.assert_equal(found, {"OUTPUT0": a + b, "OUTPUT1": a - b})


@pytest.mark.parametrize(("rows", "tokens"), [(1, 0), (1, 1), (3, 7), (2, 33), (45, 256)])
def test_pooling(client, random, rows, tokens):
    """The last is more than the pinned buffer holds."""
    hidden = random.standard_normal((rows, tokens, 384), np.float32)
    mask = random.integers(0, 2, (rows, tokens))
    mask[0], mask[1:2] = 1, 0
    found, expected = both(client, "embed_pool", hidden=hidden, mask=mask)
    np.testing.assert_allclose(found["output"], expected["output"], atol=1e-6)
    assert np.linalg.norm(found["output"][0]) == pytest.approx(min(1, tokens))


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 37, 501), (1, 480, 97), (1, 2, 65536)])
def test_resize(client, random, shape):
    found, expected = both(client, "resize", image=random.integers(0, 256, (*shape, 3), np.uint8))
    np.testing.assert_allclose(found["pixels"], expected["pixels"], atol=1e-5)


def test_an_image_of_the_right_size_is_only_normalised(client, random):
    image = random.integers(0, 256, (1, 224, 224, 3), np.uint8)
    expected = (image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    for outputs in both(client, "resize", image=image):
        np.testing.assert_allclose(outputs["pixels"].transpose(0, 2, 3, 1), expected, atol=1e-5)


@pytest.mark.parametrize(("rows", "k"), [(1, 1), (9, 10), (2, 128)])
def test_search(client, rows, k):
    query = unit_vectors(rows, 133, seed=1)
    found, expected = both(client, "search", {"k": k}, query=query)
    np.testing.assert_allclose(found["scores"], expected["scores"], atol=1e-6)
    # Rounding may swap two close scores, so each index is checked by its own score.
    scores = np.take_along_axis(query @ CORPUS.T, found["indices"], 1)
    np.testing.assert_allclose(scores, found["scores"], atol=1e-6)
    assert all(len(set(indices)) == k for indices in found["indices"])


def test_search_breaks_ties_by_index(client):
    query = np.stack([CORPUS[7], np.zeros(133, np.float32), np.full(133, np.nan, np.float32)])
    found, expected = both(client, "search", {"k": 2}, query=query)
    assert found["indices"].tolist() == [[7, 4000], [0, 1], [0, 1]]
    np.testing.assert_allclose(found["scores"], expected["scores"], atol=1e-6)


@pytest.mark.parametrize("shape", [(1, 3, 3), (3, 17, 33), (1, 16, 65), (1, 128, 128)])
def test_heat(client, random, shape):
    plates = random.uniform(-50, 100, shape).astype(np.float32)
    found, expected = (
        streamed(client, model, plates, steps=150, report_every=70)
        for model in ("heat", "heat_reference")
    )
    assert [report["step"].item() for report in found] == [70, 140, 150]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.keys() == theirs.keys()
        for name in ours:
            np.testing.assert_allclose(ours[name], theirs[name], atol=1e-4)


@pytest.mark.parametrize("model", ["heat", "heat_reference"])
def test_heat_stops_in_the_middle_of_a_report(server, client, model):
    """That one launch would take over an hour."""
    endless = {"steps": 2**31 - 1, "report_every": 2**31 - 1}
    before = server.metric("nv_inference_exec_count", model=model)
    with grpc.streaming(client):
        plates = np.ones((1, 128, 128), np.float32)
        client.async_stream_infer(model, given(plates=plates), parameters=endless)
        wait_for(lambda: server.metric("nv_inference_exec_count", model=model) > before)
        # A later request has been through another stream, so this one has launched.
        with grpc.connect(server) as other:
            assert streamed(other, model, plates[:, :3, :3], steps=1)[0]["change"] == 0
        assert server.metric("tercet_requests_live", model=model) >= 1
    server.wait_live(0, model=model)


def test_kernels_as_the_steps_of_an_ensemble(client):
    offset = np.ones((2, 133), np.float32)
    result = client.infer("chain", given(a=CORPUS[[5, 3000]] + offset, b=offset))
    assert result.as_numpy("nearest")[:, 0].tolist() == [5, 3000]


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize("suffix", ["", "_reference"])
@pytest.mark.parametrize(
    ("model", "arrays", "parameters", "message"),
    [
        (
            "cuda_add_sub",
            {"INPUT0": zeros(1, 5), "INPUT1": zeros(1, 1)},
            {},
            r"input 'INPUT1' for model '\w+' has shape \[1,1\], but \[rows, n\] is \[1,5\] here",
        ),
        (
            "embed_pool",
            {"hidden": zeros(1, 5, 384), "mask": zeros(1, 4, dtype=np.int64)},
            {},
            "input 'mask'",
        ),
        (
            "resize",
            {"image": zeros(1, 0, 4, 3, dtype=np.uint8)},
            {},
            "requires 0 < height.*height = 0",
        ),
        ("search", {"query": zeros(1, 132)}, {}, "must have 133 numbers; got 132"),
        ("search", {"query": zeros(1, 133)}, {"k": 129}, "'k' must be from 1 to 128; got 129"),
        ("heat", {"plates": zeros(1, 129, 3)}, {}, "sides of 3 to 128"),
        ("heat", {"plates": zeros(1, 3, 3) + np.nan}, {}, "must hold numbers between"),
        ("heat", {"plates": zeros(1, 3, 3)}, {"steps": "many"}, "'steps' must be from 1"),
    ],
)
def test_bad_input_is_refused_alike(client, model, suffix, arrays, parameters, message):
    with grpc.streaming(client) as answers:
        client.async_stream_infer(model + suffix, given(**arrays), parameters=parameters)
        with pytest.raises(InferenceServerException, match=message):
            raise answers.next()


def test_the_benchmark_runs(gpu):
    command = [sys.executable, "-m", "tests.benchmarks.cuda", "--tiny", "--torch-device=cpu"]
    output = subprocess.check_output(command, env=os.environ | gpu, text=True)
    assert output.count("three streams over one") == len(BUNDLED)
    assert "device memory lost in 20 cancels" in output
