"""Both Python APIs, in real host processes."""

import json

import pytest

from tests.support import repos
from tests.support.http import given, probe_body
from tests.support.repos import X_TO_Y, tensor, write_model
from tests.support.server import serve

TRITON = """
    import json, sys
    import numpy as np
    import scheduler, server, triton_python_backend_utils as pb_utils
    from . import relative

    class TritonPythonModel:
        def initialize(self, args):
            self.args = args
            print("printed at", "load")
            pb_utils.Logger.log_warn("logged at %s")

        def execute(self, requests):
            [request] = requests
            options = json.loads(request.parameters())
            if "code" in options:
                error = pb_utils.TritonError("no", getattr(pb_utils.TritonError, options["code"]))
                return [pb_utils.InferenceResponse(output_tensors=[], error=error)]
            if "statement" in options:
                exec(options["statement"])
            if "returns" in options:
                return eval(options["returns"])
            x = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
            x += 1
            config = pb_utils.get_output_config_by_name(json.loads(self.args["model_config"]), "y")
            seen = self.args | {
                "siblings": server.NAME + scheduler.NAME + relative.NAME,
                "dtype": pb_utils.triton_string_to_numpy(config["data_type"]).__name__,
                "options": options,
                "folder": pb_utils.get_model_dir(),
                "wanted": sorted(request.requested_output_names()),
            }
            outputs = {"y": x, "seen": np.array([json.dumps(seen)], object), "unlisted": x}
            tensors = [pb_utils.Tensor(*item) for item in outputs.items()]
            return [pb_utils.InferenceResponse(tensors)]
"""
NUMPY = "import numpy as np, tercet, trio\nfrom numpy.typing import NDArray\nfrom typing import *\n"
NATIVES = {
    "double": """
async def infer(x: NDArray[np.float32]) -> NDArray[np.float32]:
    return 2 * x.astype(np.float64)
""",
    "typed": """
class Outputs(TypedDict):
    n: Annotated[NDArray[np.int8], 2]
    s: NDArray[np.str_]

async def infer(code: NDArray[np.str_]) -> Outputs:
    return eval(code.item())
""",
    "shout": """
class Outputs(TypedDict):
    loud: NDArray[np.str_]
    length: NDArray[np.uint8]

async def infer(
    text: Annotated[NDArray[np.str_], -1], times: NDArray[np.int32] | None = None
) -> Outputs:
    if not text.size:
        raise tercet.InferenceError("say something")
    loud = [word.upper() * (1 if times is None else times[0]) for word in text]
    return {"loud": np.array(loud), "length": np.array([len(word) for word in loud])}
""",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    folder = write_model(root, "triton", X_TO_Y + tensor("output", "seen", "STRING", "1"), TRITON)
    for place in (folder / "server.py", folder.parent / "scheduler.py", folder / "relative.py"):
        place.write_text(f"NAME = '{place.name[:3]}'")
    for name, code in NATIVES.items():
        write_model(root, name, None, NUMPY + code)
    repos.write_probe(root, "many", "native", "instance_group [{ count: 2 }, { kind: KIND_CPU }]")
    repos.write_probe(root, "concurrent", "native", repos.parameter("max_concurrency", 3))
    code = """
        import numpy as np, triton_python_backend_utils as pb_utils

        class TritonPythonModel:
            @staticmethod
            def auto_complete_config(config):
                config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [1]})
                config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [1]})
                config.set_max_batch_size(4)
                return config

            async def execute(self, requests):
                import asyncio
                await asyncio.sleep(0)
                y = pb_utils.Tensor("y", -requests[0].inputs()[0].as_numpy())
                return [pb_utils.InferenceResponse([y])]
    """
    write_model(root, "completed", None, code)
    config = "max_batch_size: 4\n" + tensor(
        "input", "x", dims="4", extra="reshape { shape: [2, 2] }"
    )
    config += tensor("output", "y", dims="1", extra="reshape { shape: [] }")
    config += """model_warmup [
      { name: "file" batch_size: 2 count: 2
        inputs { key: "x" value { data_type: TYPE_FP32 dims: 4 input_data_file: "ones" } } },
      { name: "zeros" batch_size: 1
        inputs { key: "x" value { data_type: TYPE_FP32 dims: 4 zero_data: true } } } ]"""
    code = """
        from journal import note

        async def infer(x):
            note("call", shape=x.shape, total=float(x.sum()))
            return x.trace(axis1=1, axis2=2)
    """
    warmup = write_model(root, "trace", config, code).parent / "warmup"
    warmup.mkdir()
    (warmup / "ones").write_bytes(b"\0\0\x80?" * 4)
    # An ensemble that does not batch, around a step that does.
    tensors = tensor("input", "x", dims="4") + tensor("output", "y", dims="1")
    repos.write_ensemble(root, "unbatched", [repos.step("trace", "x", "y")], tensors)
    for version in (1, 2, 10):
        config = X_TO_Y + "version_policy { latest { num_versions: 2 } }"
        write_model(root, "versioned", config, f"async def infer(x): return x * {version}", version)
    with serve(root) as server:
        yield server


def test_what_a_triton_model_sees(server):
    answer = server.http.infer("triton", probe_body(a=1, b="é", c=True, d=0.5, priority=1))
    assert [output["name"] for output in answer.json["outputs"]] == ["y", "seen"]
    assert answer.data("y") == [2]
    seen = json.loads(answer.data("seen")[0])
    assert seen["options"] == {"a": 1, "b": "é", "c": True, "d": 0.5}
    assert (seen["siblings"], seen["dtype"], seen["wanted"]) == (
        "serschrel",
        "float32",
        ["seen", "y"],
    )
    assert (seen["model_instance_name"], seen["model_version"]) == ("triton_0", "1")
    assert seen["model_repository"].endswith("/triton")
    assert seen["folder"].endswith("/triton/1")
    assert json.loads(seen["model_config"]) == server.http.get("/v2/models/triton/config").json
    assert "printed at load" in server.output
    assert "WARNING tercet.model.triton_0: logged at %s" in server.output


@pytest.mark.parametrize(
    ("code", "status"),
    {
        "INVALID_ARG": 400,
        "NOT_FOUND": 404,
        "INTERNAL": 500,
        "UNSUPPORTED": 501,
        "UNAVAILABLE": 503,
    }.items(),
)
def test_an_errors_code_becomes_its_status(server, code, status):
    answer = server.http.infer("triton", probe_body(code=code))
    assert (answer.status, answer.error) == (status, "no")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"statement": "1 / 0"}, "for model 'triton_0', message: ZeroDivisionError"),
        ({"statement": "sys.exit(1)"}, "SystemExit"),
        ({"statement": "raise ValueError(chr(0xd800))"}, r"ValueError: \ud800"),
        ({"statement": "pb_utils.InferenceRequest()"}, "InferenceRequest needs inputs"),
        (
            {"statement": "import tercet; raise tercet.InferenceError('no', 400)"},
            "not a valid Code",
        ),
        ({"returns": "[]"}, "Number of InferenceResponse objects do not match"),
        ({"returns": "(1,)"}, "Expected a list"),
        ({"returns": "[1]"}, "Expected an 'InferenceResponse'"),
        ({"returns": "None"}, "dropped the request"),
        (
            {"returns": "[pb_utils.InferenceResponse([pb_utils.Tensor('y', np.array([1j]))])]"},
            "dtype",
        ),
    ],
)
def test_a_models_mistake_fails_only_that_request(server, options, words):
    answer = server.http.infer("triton", probe_body(**options))
    assert answer.status == 500
    assert words in answer.error
    assert server.http.infer("triton", probe_body()).data("y") == [2]
    assert server.metric("tercet_instance_restarts") == 0


@pytest.mark.parametrize(
    "statement",
    [
        "import os; os.waitpid(os.fork() or sys.exit(0), 0)",
        "import multiprocessing as m; p = m.get_context('spawn').Process(target=TritonPythonModel);"
        "p.start(); p.join(); assert p.exitcode == 0",
    ],
    ids=["fork", "spawn"],
)
def test_a_model_can_start_processes(server, statement):
    assert server.http.infer("triton", probe_body(statement=statement)).data("y") == [2]
    assert server.metric("tercet_instance_restarts") == 0


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        ("{'n': [1], 's': ['a']}", "has shape [1]; expected [2]"),
        ("{'n': [1, 2]}", "left out the output 's'"),
        ("{'n': [1, 2], 's': [None]}", "holds a NoneType"),
        ("{'n': [1, 2.5], 's': ['a']}", "do not fit INT8"),
    ],
)
def test_a_native_output_is_held_to_its_annotation(server, returned, words):
    assert words in server.http.infer("typed", {"code": returned}, route="generate").error


def test_a_traceback_reaches_the_servers_output(server):
    server.http.infer("triton", probe_body(statement="{}['a missing key']"))
    assert "in execute" in server.output
    assert "KeyError: 'a missing key'" in server.output


def test_auto_complete_config_and_async_execute(server):
    assert server.http.infer("completed", probe_body(x=[1, 2], shape=[2, 1])).data() == [-1, -2]


def test_a_native_model_needs_no_config(server):
    [output] = server.http.infer("double", probe_body(x=[1, 2], shape=[1, 2, 1])).json["outputs"]
    assert output == {"name": "output", "datatype": "FP32", "shape": [1, 2, 1], "data": [2, 4]}
    assert "do not fit FP32" in server.http.infer("double", probe_body(x=[3e38])).error


def test_native_text_optional_inputs_and_errors(server):
    def shout(words, *more):
        return server.http.infer("shout", {"inputs": [given("text", words, "BYTES"), *more]})

    assert shout(["straße"]).data("loud") == ["STRASSE"]
    assert shout(["ab"], given("times", [2], "INT32")).data("length") == [4]
    assert "do not fit UINT8" in shout(["ab"], given("times", [200], "INT32")).error
    assert (shout([]).status, shout([]).error) == (400, "say something")
    raw = server.http.infer("shout", {"inputs": [given("text", ["a"], "BYTES", [1, 1])]})
    assert "Expected [-1], got [1,1]" in raw.error


@pytest.mark.parametrize(("model", "processes"), [("many", 3), ("concurrent", 1)])
def test_three_calls_run_at_once(server, model, processes):
    names = [f"{model}{number}" for number in range(3)]
    pending = [server.http.start(model, probe_body(name, **{model: "hold"})) for name in names]
    assert len({server.wait_event("start", name)["pid"] for name in names}) == processes
    pending[0].hang_up()
    server.wait_event("cancelled", names[0])
    for name, request in zip(names[1:], pending[1:], strict=True):
        server.let_go(name)
        assert request.answer().data() == [1]


def test_warmup_and_reshape(server):
    calls = [(call["shape"], call["total"]) for call in server.events("call")[:3]]
    assert calls == [([2, 2, 2], 8), ([2, 2, 2], 8), ([1, 2, 2], 0)]
    [output] = server.http.infer("trace", probe_body(x=list(range(8)), shape=[2, 4])).json[
        "outputs"
    ]
    assert (output["shape"], output["data"]) == ([2, 1], [3, 11])


def test_an_ensemble_that_does_not_batch_calls_a_step_that_does(server):
    [output] = server.http.infer("unbatched", probe_body(x=[1, 2, 3, 4])).json["outputs"]
    assert (output["shape"], output["data"]) == ([1], [5])


def test_the_version_policy(server):
    assert server.http.get("/v2/models/versioned").json["versions"] == ["2", "10"]
    assert server.http.infer("versioned", probe_body()).data() == [10]
    assert server.http.infer("versioned/versions/2", probe_body()).data() == [2]
