"""`tercet.testing.load_model`: a model.py under unit test, in this process."""

import os
import sys
import traceback

import numpy as np
import pytest

from tercet import Code, InferenceError
from tercet.model_repo.repository.manager import EXAMPLES
from tercet.testing import load_model
from tests.support.repos import DECOUPLED, X_TO_Y, write_identity, write_model

ONE = {"x": np.float32([1])}
SCALE = """
import os
import triton_python_backend_utils as pb_utils
from helper import FACTOR

class TritonPythonModel:
    def initialize(self, args):
        self.seen = [args["model_name"], os.getpid()]

    {kind} execute(self, requests):
        self.seen.append((len(requests), pb_utils.get_model_dir()))
        arrays = [pb_utils.get_input_tensor_by_name(r, "x").as_numpy() for r in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", scale(x))]) for x in arrays]

    def finalize(self):
        self.seen.append("finalized")

def scale(x):
    return x * FACTOR
"""
TRITON_CALLER = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        def call(name, **options):
            return pb_utils.InferenceRequest(
                model_name=name, inputs=requests[0].inputs(), requested_output_names=["y"]
            ).exec(**options)

        if (first := call("one")).has_error():
            return [pb_utils.InferenceResponse(error=first.error())]
        tensors = [t for r in (first, *call("many", decoupled=True)) for t in r.output_tensors()]
        total = sum(tensor.as_numpy() for tensor in tensors)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", total)])]
"""
NATIVE_CALLER = """
from tercet import Context

async def infer(x, context: Context):
    total = (await context.infer("one", {"x": x}))["y"]
    async with context.stream("many", {"x": x}) as responses:
        async for outputs in responses:
            total += outputs["y"]
    return total
"""
TRITON_STREAM = """
import triton_python_backend_utils as pb_utils
sent = []

class TritonPythonModel:
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        while not sender.is_cancelled():
            y = pb_utils.Tensor("y", requests[0].inputs()[0].as_numpy())
            sender.send(pb_utils.InferenceResponse([y]))
            sent.append("one")
        sent.append("cancelled")
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
NATIVE_STREAM = """
sent = []

async def infer(x):
    try:
        while True:
            yield x
            sent.append("one")
    finally:
        sent.append("cancelled")
"""


def write_scale(root, name, factor, kind="def"):
    folder = write_model(root, name, X_TO_Y + "max_batch_size: 4", SCALE.format(kind=kind))
    (folder / "helper.py").write_text(f"FACTOR = {factor}")
    return folder.parent


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_triton_model_lives_its_whole_life_here(tmp_path, monkeypatch, kind):
    folder = write_scale(tmp_path, "double", 2, kind)
    with load_model(folder) as model:
        batch = model.infer_batch([{"x": np.float32([[1]])}, {"x": np.float32([[2], [3]])}])
        assert [outputs["y"].tolist() for outputs in batch] == [[[2]], [[4], [6]]]
        with pytest.raises(InferenceError, match="expects 'FP32'"):
            model.infer({"x": [[1]]})
        with pytest.raises(ValueError, match="1 to 4 rows; got 5"):
            model.infer_batch([{"x": np.float32([[1]])}] * 5)
        with monkeypatch.context() as patch:
            patch.setattr(model.module, "FACTOR", None)
            with pytest.raises(TypeError, match="NoneType") as raised:
                model.infer({"x": np.float32([[1]])})
        assert traceback.extract_tb(raised.tb)[-1].line == "return x * FACTOR"
        assert model.infer({"x": np.float32([[5]])})["y"] == 10
        assert model.config["max_batch_size"] == 4
    alone = (1, str(folder / "1"))
    expected = ["double", os.getpid(), (2, str(folder / "1")), alone, alone, "finalized"]
    assert model.instance.seen == expected


def test_models_with_the_same_file_names_stay_apart(tmp_path):
    before, row = (list(sys.path), list(sys.path_hooks)), {"x": np.float32([[1]])}
    with load_model(write_scale(tmp_path, "double", 2)) as double:
        with load_model(write_scale(tmp_path, "triple", 3)) as triple:
            assert [model.infer(row)["y"] for model in (double, triple, double)] == [2, 3, 2]
        assert double.instance.seen[-1] == (1, str(tmp_path / "double/1"))
    assert (sys.path, sys.path_hooks) == before
    assert not {"helper", "1", "1.model"} & sys.modules.keys()


@pytest.mark.parametrize("code", [TRITON_CALLER, NATIVE_CALLER], ids=["triton", "native"])
def test_functions_stand_in_for_other_models(tmp_path, code):
    def refuse(inputs):
        raise InferenceError("not today", Code.UNAVAILABLE)

    others = {
        "one": lambda inputs: {"y": inputs["x"] + 1},
        "many": lambda inputs: ({"y": inputs["x"] * n} for n in (10, 100)),
    }
    with load_model(write_model(tmp_path, "caller", X_TO_Y, code).parent, others=others) as model:
        assert model.infer(ONE)["y"] == 112
        working = others.pop("one")
        with pytest.raises(LookupError, match="calls 'one'"):
            model.infer(ONE)
        others["one"] = refuse
        with pytest.raises(InferenceError, match="not today") as raised:
            model.infer(ONE)
        assert raised.value.code is Code.UNAVAILABLE
        others["one"] = working
        assert model.infer(ONE)["y"] == 112


@pytest.mark.parametrize("code", [TRITON_STREAM, NATIVE_STREAM], ids=["triton", "native"])
def test_leaving_a_stream_cancels_it(tmp_path, code):
    with load_model(write_model(tmp_path, "endless", X_TO_Y + DECOUPLED, code).parent) as model:
        for _ in range(3):
            with model.stream(ONE) as responses:
                assert [next(responses)["y"] for _ in range(5)] == [1] * 5
            assert model.module.sent[-1] == "cancelled"
            assert len(model.module.sent) < 10
            model.module.sent.clear()


def test_the_bundled_examples():
    with load_model(EXAMPLES / "producer") as model:
        with model.stream({"count": np.int32([30])}) as responses:
            assert [outputs["chunk"][0] for outputs in responses] == list(range(30))
        with pytest.raises(InferenceError, match="read it with `stream`"):
            model.infer({"count": np.int32([3])})
    with load_model(EXAMPLES / "slow") as model:  # It has no config.
        assert model.infer({"seconds": np.float32([0])})["output"] == 0


def test_what_does_not_load_says_why(tmp_path):
    def fails(kind, message, folder, **options):
        with pytest.raises(kind, match=message), load_model(folder, **options):
            pass

    fails(RuntimeError, "not a model's folder", tmp_path / "absent")
    fails(RuntimeError, "not a model's folder", EXAMPLES / "slow/1")
    fails(RuntimeError, "2/model.py: the file does not exist", EXAMPLES / "slow", version=2)
    fails(RuntimeError, "only a Python model", write_identity(tmp_path, "same").parent)
    fails(RuntimeError, r"config\.pbtxt:2", write_model(tmp_path, "a", "\nmax_batch: 1", "").parent)
    fails(RuntimeError, "defines no model", write_model(tmp_path, "b", X_TO_Y, "").parent)
    fails(ZeroDivisionError, "zero", write_model(tmp_path, "c", X_TO_Y, "1 / 0").parent)
    code = "class TritonPythonModel:\n  def initialize(self, a): {}['key']\n  def execute(s): ..."
    fails(KeyError, "key", write_model(tmp_path, "d", X_TO_Y, code).parent)
