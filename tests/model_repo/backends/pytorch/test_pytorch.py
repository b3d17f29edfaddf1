"""The `pytorch` backend, on files that PyTorch saved."""

import os
import sys
from pathlib import Path
from zipfile import ZipFile

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import Tensor, nn

from tercet.model_repo.ipc.problems import LoadError
from tercet.scheduler.errors import InferenceError
from tests.model_repo.backends.pytorch import models
from tests.model_repo.backends.pytorch.models import (
    LIBTORCH,
    Nested,
    Pair,
    Subtract,
    save_export,
    save_script,
    tensors,
)
from tests.support.http import given, probe_body
from tests.support.in_process import Loaded
from tests.support.repos import parameter, tensor, write_model
from tests.support.server import serve, wait_for

X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
FIVE, TWO = np.float32([5]), np.float32([2])
SUBTRACT_CODE = """
import torch

class Subtract(torch.nn.Module):
    def forward(self, %s):
        return %s
"""


@pytest.fixture(autouse=True)
def _undo_what_a_load_changes(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "path_hooks", sys.path_hooks[:])
    for name in ("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "AOTI_RUNTIME_CHECK_INPUTS"):
        monkeypatch.setenv(name, "0")
    yield
    for name in ("1", "1.model"):
        sys.modules.pop(name, None)


def scripted(root, model, config, example=None):
    return Loaded(save_script(root, "m", LIBTORCH + config, model, example))


def eager(root, config, arguments="a, b", result="a - b, a + b"):
    code = SUBTRACT_CODE % (arguments, result)
    return Loaded(write_model(root, "m", LIBTORCH + config, code).parent)


def subtracting(root, form, config):
    example = torch.ones(2), torch.ones(2)
    if form == "exported":
        return Loaded(save_export(root, "m", LIBTORCH + config, Subtract(), example))
    if form == "eager":
        return eager(root, config)
    return scripted(root, Subtract(), config, example if form == "traced" else None)


def lists(outputs):
    return {name: array.tolist() for name, array in outputs.items()}


@pytest.mark.parametrize("form", ["scripted", "traced", "exported", "eager"])
@pytest.mark.parametrize("names", ["b a", "y__1 x__0", "b INPUT__0", "ARGS[1] ARGS[0]"])
def test_the_order_of_the_config_does_not_count(tmp_path, form, names):
    model = subtracting(tmp_path, form, tensors(names, "sum__1 difference__0"))
    second, first = names.split()
    assert lists(model({first: FIVE, second: TWO})) == {"difference__0": [3], "sum__1": [7]}


@pytest.mark.parametrize("form", ["scripted", "exported", "eager"])
@pytest.mark.parametrize(
    ("inputs", "outputs", "expected"),
    [
        ("x y", "o__0", "pbtxt:2: input 'x' matches none .*\nhint: the model's inputs are a, b"),
        ("a x", "o__0", "input 'x' matches none"),
        ("x__1 x__2", "o__0", "input 'x__2' matches none"),
        ("a x__0", "o__0", "inputs 'a' and 'x__0' are both the model's 'a'"),
        ("a b", "sum difference", "output 'sum' matches none .*OUTPUT__0, OUTPUT__1"),
        ("a b", "sum", "output 'sum' matches none"),
        ("a b", "o__2", "output 'o__2' matches none"),
    ],
)
def test_a_doubtful_binding_is_refused(tmp_path, form, inputs, outputs, expected):
    # Only a run shows what Python code returns.
    error = InferenceError if form == "eager" and inputs == "a b" else LoadError
    with pytest.raises(error, match=f"(?s){expected}"):
        subtracting(tmp_path, form, tensors(inputs, outputs))({"a": FIVE, "b": TWO})


@pytest.mark.parametrize("form", ["script", "exported", "eager"])
def test_each_form_gives_pytorchs_answers_in_eval_mode(tmp_path, form):
    scores = Loaded(models.save_network(tmp_path, form))({"input": X})["scores"]
    np.testing.assert_array_equal(scores, models.network()(torch.from_numpy(X)).detach())


@pytest.mark.parametrize("form", ["scripted", "exported"])
def test_tuples_and_dicts(tmp_path, form):
    config = tensors("scale ARGS[0][1] INPUT__0", "scaled RESULT[difference]")
    if form == "scripted":
        model = scripted(tmp_path, Nested(), config)
    else:
        example = (torch.ones(2), torch.ones(2)), {"scale": torch.ones(2)}
        model = Loaded(save_export(tmp_path, "m", config, Nested(), example))
    answer = model({"INPUT__0": FIVE, "ARGS[0][1]": TWO, "scale": TWO})
    assert lists(answer) == {"scaled": [10], "RESULT[difference]": [3]}


def test_a_dict_of_inputs_and_a_named_tuple_of_outputs(tmp_path):
    class Model(nn.Module):
        def forward(self, inputs: dict[str, Tensor]):
            return Pair(inputs["a"] - inputs["b__0"], inputs["a"])

    model = scripted(tmp_path, Model(), tensors("b__0 a", "high low"))
    assert lists(model({"a": FIVE, "b__0": TWO})) == {"low": [3], "high": [5]}


@pytest.mark.parametrize(
    ("arguments", "result", "names"),
    [
        ("*xs", "xs[0] - xs[1]", "x__1 x__0"),
        ("a, unused=None, *, b, **rest", "[a - b]", "b a"),
        ("xs: dict[str, torch.Tensor]", "{'y': xs['p'] - xs['q'], 'z': None}", "q p"),
    ],
)
def test_the_signatures_of_python(tmp_path, arguments, result, names):
    model = eager(tmp_path, tensors(names, "y"), arguments, result)
    assert lists(model(dict(zip(names.split(), (TWO, FIVE), strict=True)))) == {"y": [3]}


def test_optional_inputs_take_the_defaults_of_forward(tmp_path):
    class Model(nn.Module):
        def forward(self, x, shift: Tensor | None = None, times: int = 2):
            return x * times if shift is None else x * times + shift

    optional = "".join(tensor("input", name, extra="optional: true") for name in ("shift", "x"))
    model = scripted(tmp_path, Model(), optional + tensors("", "y"))
    assert lists(model({"x": FIVE})) == {"y": [10]}
    assert lists(model({"x": FIVE, "shift": TWO})) == {"y": [12]}
    with pytest.raises(InferenceError, match="needs the input 'x'"):
        model({"shift": TWO})


class Shout(nn.Module):
    def forward(self, words: list[str]):
        return [word + "!" for word in words], torch.tensor([len(words)])


@pytest.mark.parametrize(("batch", "dims", "shape"), [(0, "-1", (2,)), (4, "1", (2, 1))])
def test_lists_of_strings(tmp_path, batch, dims, shape):
    config = tensors("words", "loud__0", "STRING", dims) + f"max_batch_size: {batch}"
    answer = scripted(tmp_path, Shout(), config)(
        {"words": np.array(["é", ""], object).reshape(shape)}
    )
    assert (answer["loud__0"].shape, list(answer["loud__0"].flat)) == (shape, ["é!", "!"])


@pytest.mark.parametrize(
    ("datatype", "dtype"),
    [("BF16", ml_dtypes.bfloat16), ("FP16", np.float16), ("UINT8", np.uint8), ("INT64", np.int64)],
)
def test_data_types(tmp_path, datatype, dtype):
    model = scripted(tmp_path, Subtract(), tensors("a b", "y__0", datatype))
    answer = model({"a": FIVE.astype(dtype), "b": TWO.astype(dtype)})["y__0"]
    assert (answer.dtype, answer.tolist()) == (dtype, [3])


def test_an_output_of_another_type_is_an_error(tmp_path):
    model = scripted(tmp_path, Subtract(), tensors("a b", "") + tensors("", "y__0", "INT32"))
    with pytest.raises(
        InferenceError, match="TYPE_INT32 for output 'y__0', model provides TYPE_FP32"
    ):
        model({"a": FIVE, "b": TWO})


def test_a_failure_gives_pytorchs_reason(tmp_path):
    model = scripted(tmp_path, Subtract(), tensors("a b", "y__0"))
    with pytest.raises(InferenceError, match=r"^PyTorch execute failure: RuntimeError: The size"):
        model({"a": X[0], "b": X[0, :3]})


def test_an_exported_file_completes_its_config(tmp_path):
    class Model(nn.Module):
        def forward(self, x, times, *, ids):
            return {"y": x * times, "parts": (ids + 1, x.sum(1))}

    example = (torch.ones(2, 4), 3), {"ids": torch.ones(2, 5, dtype=torch.int64)}
    model = Loaded(save_export(tmp_path, "m", "max_batch_size: 8", Model(), *example))
    listed = {**model.spec.inputs, **model.spec.outputs}
    assert {name: (t.datatype, t.shape) for name, t in listed.items()} == {
        "x": ("FP32", (-1, 4)),
        "ids": ("INT64", (-1, 5)),
        "y": ("FP32", (-1, 4)),
        "OUTPUT__1": ("INT64", (-1, 5)),
        "OUTPUT__2": ("FP32", (-1, 1)),
    }
    assert model.spec.batching is not None
    np.testing.assert_array_equal(model({"x": X[:1], "ids": np.ones((1, 5), int)})["y"], X[:1] * 3)


@pytest.mark.parametrize(
    ("form", "config", "expected"),
    [
        ("scripted", "", "model.pt does not give its tensors' types"),
        ("scripted", tensors("a", "y__0"), "lacks the model's input 'b'"),
        ("scripted", tensors("a b", "y__0", "STRING"), "'a' is a list of strings in the config"),
        ("exported", tensors("a b", "y__0", "FP64"), "TYPE_FP64 for input 'a', model provides"),
        ("exported", tensors("a b", "y__0", dims="2, 2"), r"the model expects dims \[-1\]"),
        ("exported", parameter("INFERENCE_MODE", "perhaps"), "must be true or false"),
        ("eager", "instance_group { kind: KIND_GPU gpus: 99 }", "no GPUs are available|gpu 99"),
        (
            "eager",
            parameter("TORCH_COMPILE_OPTIONAL_PARAMETERS", "[") + tensors("a b", "y__0"),
            "pbtxt:2: .*\nhint: it is a JSON object",
        ),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, form, config, expected):
    with pytest.raises(LoadError, match=expected):
        subtracting(tmp_path, form, config)


def test_torch_compile_takes_its_parameters(tmp_path):
    options = parameter("TORCH_COMPILE_OPTIONAL_PARAMETERS", r"{\"backend\": \"eager\"}")
    model = eager(tmp_path, tensors("a", "y") + options, "a", "a * torch.compiler.is_compiling()")
    assert (lists(model({"a": FIVE})), model.notes) == ({"y": [5]}, [])


def test_a_file_with_two_models_is_refused(tmp_path):
    code = SUBTRACT_CODE % ("a", "a") + "class Add(torch.nn.Module): pass"
    with pytest.raises(LoadError, match="any of Add, Subtract could be the model"):
        Loaded(write_model(tmp_path, "m", LIBTORCH + tensors("a", "y"), code).parent)


def test_a_layer_that_a_function_builds_is_not_taken_for_the_model(tmp_path):
    code = SUBTRACT_CODE % ("a", "block()(a) - 1")
    code += "class Double(torch.nn.Module):\n    def forward(self, a): return 2 * a\n"
    code += "def block(depth=0): return block(depth - 1) if depth else Double()\n"
    model = Loaded(write_model(tmp_path, "m", LIBTORCH + tensors("a", "y"), code).parent)
    assert lists(model({"a": FIVE})) == {"y": [9]}


def baked(root, form, model, more=""):
    config, example = tensors("x", "y", dims="-1, -1") + more, (torch.ones(2, 4),)
    save = save_script if form == "traced" else save_export
    return Loaded(save(root, "m", config, model, example))


@pytest.mark.parametrize("form", ["traced", "exported"])
def test_training_mode_that_is_fixed_in_the_graph_is_reported(tmp_path, form):
    with pytest.raises(LoadError, match=r"(?s)training mode, so its batch norm.*model\.eval\(\)"):
        baked(tmp_path / "shared", form, models.network().train(), "dynamic_batching {}")
    (note,) = baked(tmp_path / "norm", form, models.network().train()).notes
    assert "its batch norm ignores what it learnt" in note
    (note,) = baked(tmp_path / "dropout", form, nn.Dropout()).notes
    assert "its answers are random" in note
    assert baked(tmp_path / "eval", form, models.network()).notes == []
    harmless = nn.Sequential(nn.Dropout(0.0), nn.BatchNorm1d(4, track_running_stats=False))
    assert baked(tmp_path / "harmless", form, harmless).notes == []


def test_keyword_arguments_of_an_export_have_no_index(tmp_path):
    example = (), {"b": torch.ones(2), "a": torch.ones(2)}
    folder = save_export(tmp_path, "m", tensors("x__0 x__1", "y__0"), Subtract(), *example)
    with pytest.raises(LoadError, match=r"keyword argument, which has no index\nhint: .* b, a"):
        Loaded(folder)
    (folder / "config.pbtxt").write_text(tensors("a KWARGS[b]", "y__0"))
    assert lists(Loaded(folder)({"a": FIVE, "KWARGS[b]": TWO})) == {"y__0": [3]}


LOADS_ITSELF = """
import torch
from torch import nn

class Network(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
        ones = {f"{index}.weight": torch.ones(1, 1) for index in range(2)}
        %s
"""


def without_weights(root, line):
    torch.manual_seed(0)
    code = LOADS_ITSELF % line
    return Loaded(write_model(root, "m", LIBTORCH + tensors("x", "y"), code).parent)


@pytest.mark.parametrize(
    "line", ["pass", "self.requires_grad_(False)", "self.half()", "self[0] = nn.Embedding(2, 1, 0)"]
)
def test_a_model_whose_weights_are_missing_gets_a_note(tmp_path, line):
    (note,) = without_weights(tmp_path, line).notes
    assert "'0.weight' has random weights, as there is no model.pt" in note


@pytest.mark.parametrize(
    "line",
    [
        "self.load_state_dict(ones)",
        "self.load_state_dict(ones, assign=True)",
        "self[0].weight.data = torch.ones(1, 1); self[1].weight.data[:] = 1",
        "nn.init.ones_(self[0].weight); nn.init.constant_(self[1].weight, 1)",
    ],
)
def test_a_model_may_load_its_own_weights(tmp_path, line):
    model = without_weights(tmp_path, line)
    assert (lists(model({"x": FIVE})), model.notes) == ({"y": [5]}, [])


@pytest.mark.parametrize(
    ("line", "notes"),
    [
        ("torch.manual_seed(1); self[0].reset_parameters(); self[1].reset_parameters()", []),
        ("self[0].weight.data.fill_(1)", ["'1.weight' has random weights"]),
    ],
)
def test_seeded_or_partly_random_weights_are_served(tmp_path, line, notes):
    assert [note.partition(",")[0] for note in without_weights(tmp_path, line).notes] == notes


@pytest.mark.parametrize(
    ("form", "old", "new", "expected"),
    [
        ("script", "model.pt", "model.pt2", "from torch.jit.save, .*name it model.pt,"),
        ("exported", "model.pt2", "model.pt", "from torch.export.save, .*name it model.pt2"),
        ("eager", "model.py", "other.py", 'from torch.save, .*`runtime: "model.py"`'),
    ],
)
def test_a_file_of_another_format_is_named_as_such(tmp_path, form, old, new, expected):
    folder = models.save_network(tmp_path, form)
    (folder / "1" / old).rename(folder / "1" / new)
    with pytest.raises(LoadError, match=f"(?s){expected}"):
        Loaded(folder)


class Touch:
    """Unpickling this makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("form", ["script", "exported", "eager"])
@pytest.mark.filterwarnings("ignore")
def test_a_pickled_object_is_never_loaded(tmp_path, form):
    folder = models.save_network(tmp_path, form)
    torch.save(Touch(tmp_path / "touched"), pickle := folder / "1/model.pt")
    if form == "exported":
        with ZipFile(folder / "1/model.pt2") as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        with ZipFile(folder / "1/model.pt2", "w") as archive:
            for name, data in files.items():
                archive.writestr(name, pickle.read_bytes() if "sample_inputs" in name else data)
        pickle.unlink()
    with pytest.raises(LoadError, match=r"(?s)1/model\.pt.*hint: save"):
        Loaded(folder)
    assert not (tmp_path / "touched").exists()


steps = []


@torch.library.custom_op("tercet_test::step", mutates_args=())
def step(x: Tensor) -> Tensor:
    steps.pop()()
    return x + 1


step.register_fake(torch.empty_like)


@pytest.mark.parametrize("form", ["traced", "exported"])
def test_a_cancel_stops_a_graph_at_its_next_operator(tmp_path, form):
    class Model(nn.Module):
        def forward(self, x):
            for _ in range(5):
                x = torch.ops.tercet_test.step(x)
            return x

    steps[:] = [int] * 1000
    save = save_script if form == "traced" else save_export
    model = Loaded(save(tmp_path, "m", tensors("x", "y"), Model(), (torch.ones(2),)))
    for _ in range(4):  # TorchScript optimizes a graph after its first runs.
        steps[:] = [int, int, int, model.cancel, int]
        with pytest.raises(InferenceError, match="cancelled"):
            model({"x": TWO})
        assert len(steps) == 3
        steps[:] = [int] * 5
        assert lists(model({"x": TWO})) == {"y": [7]}


def test_a_model_that_is_not_interruptible_runs_to_its_end(tmp_path):
    class Model(nn.Module):
        def forward(self, x):
            return torch.ops.tercet_test.step(torch.ops.tercet_test.step(x))

    model = scripted(tmp_path, Model(), tensors("x", "y") + parameter("interruptible", "false"))
    steps[:] = [int, model.cancel]
    assert lists(model({"x": TWO})) == {"y": [4]}


@pytest.mark.skipif(
    not os.environ.get("TERCET_TEST_AOTI"),
    reason="its compile takes 15 to 30 s; set TERCET_TEST_AOTI=1",
)
def test_aotinductor(tmp_path):
    config = 'platform: "torch_aoti"\n' + tensors("scale ARGS[0][1] INPUT__0", "scaled OUTPUT__0")
    example = (torch.ones(2), torch.ones(2)), {"scale": torch.ones(2)}
    folder = models.save_compiled(tmp_path, "m", config, Nested(), example)
    model = Loaded(folder)
    inputs = {"INPUT__0": FIVE, "ARGS[0][1]": TWO, "scale": TWO}
    pairs = {name: array.repeat(2) for name, array in inputs.items()}
    assert lists(model(pairs)) == {"scaled": [10, 10], "OUTPUT__0": [3, 3]}
    for wrong, expected in (
        ({"scale": np.int32([2, 2])}, "unmatched dtype"),
        ({"scale": X[0]}, "expected size"),
        (inputs, "check_lowerbound"),
    ):
        with pytest.raises(InferenceError, match=expected):
            model(pairs | wrong)
    batched = config.replace("[-1]", "[1] reshape { shape: [] }") + "max_batch_size: 4"
    (folder / "config.pbtxt").write_text(batched)
    assert lists(Loaded(folder)(inputs)) == {"scaled": [10], "OUTPUT__0": [3]}


ENDLESS_CODE = """
import torch
from journal import note

class Endless(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Identity()

    def forward(self, x):
        note("start", str(int(x.sum())))
        while x.sum() > 0:
            x = self.layer(x)
        return x * torch.get_num_threads()
"""
BATCHED = """
dynamic_batching { preferred_batch_size: 3 max_queue_delay_microseconds: 60000000 }
model_warmup { batch_size: 2 inputs { key: "input"
    value { data_type: TYPE_FP32 dims: 4 random_data: true } } }
"""
SEQUENCE = """
max_batch_size: 2
sequence_batching {
    max_sequence_idle_microseconds: 60000000
    control_input { name: "START__2" control { fp32_false_true: [0, 1] } }
    state { input_name: "IN__0" output_name: "OUT__0" data_type: TYPE_FP32 dims: 1
        initial_state { data_type: TYPE_FP32 dims: 1 zero_data: true name: "zero" } }
}
"""


class Accumulate(nn.Module):
    def forward(self, total, x, start):
        while bool(x.max() > 100):
            if bool(x.max() < 102):
                print("looping")
            x = x + 1
        return total + x, total + x + 1000 * start.reshape(-1, 1)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    models.save_network(root, "exported", BATCHED)
    save_script(root, "script", SEQUENCE + tensors("x", "y__1", dims=1), Accumulate())
    write_model(
        root, "eager", LIBTORCH + tensors("x", "y") + parameter("NUM_THREADS", 3), ENDLESS_CODE
    )
    with serve(root) as server:
        yield server


def test_requests_share_a_batch(server):
    bodies = [given("input", x.tolist(), shape=x.shape) for x in (X[:1], X[1:])]
    pending = [server.http.start("exported", {"inputs": [body]}) for body in bodies]
    answers = [value for request in pending for value in request.answer().data()]
    expected = models.network()(torch.from_numpy(X)).ravel().tolist()
    assert answers == pytest.approx(expected, abs=1e-6)
    assert server.metric("nv_inference_exec_count", model="exported") == 1


def in_sequence(number, x, start=False):
    return probe_body(x=[x], shape=[1, 1], sequence_id=number, sequence_start=start)


def test_a_sequence_has_its_state_and_controls(server):
    assert server.http.infer("script", in_sequence(1, 5, start=True)).data() == [1005]
    assert server.http.infer("script", in_sequence(1, 2)).data() == [7]


def test_a_hang_up_stops_a_loop_in_torchscript(server):
    pending = server.http.start("script", in_sequence(2, 101, start=True))
    wait_for(lambda: "looping" in server.output)
    pending.hang_up()
    assert server.http.infer("script", in_sequence(3, 1, start=True)).data() == [1001]
    assert server.metric("tercet_instance_restarts", model="script") == 0


def test_a_hang_up_stops_python_at_its_next_module(server):
    pending = server.http.start("eager", probe_body(x=[1]))
    server.wait_event("start", "1")
    pending.hang_up()
    assert server.http.infer("eager", probe_body(x=[-1])).data() == [-3]
    assert server.metric("tercet_instance_restarts", model="eager") == 0
