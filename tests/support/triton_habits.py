"""Models with habits that Triton serves, and what a client gets from each on Triton 2.51."""

import grpc
import numpy as np
from tritonclient.grpc.service_pb2 import ModelInferRequest
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from tests.support.repos import X_TO_Y, tensor, write_model

HEAD = """
import argparse, asyncio, functools, json
import numpy as np
import triton_python_backend_utils as pb_utils

def no_grad(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper

def bare(function):
    return lambda *args: function(*args)

def blocking(function):
    return functools.wraps(function)(lambda *args: asyncio.run(function(*args)))

def answer(values, **options):
    return pb_utils.InferenceResponse([pb_utils.Tensor("y", np.float32(values))], **options)
"""
_SCRIPTED = """
parser = argparse.ArgumentParser()
parser.add_argument("--size", type=int, default=3)
flags = parser.parse_args()
caught = []

class TritonPythonModel:
    def execute(self, requests):
        [request] = requests
        names = globals() | {"send": request.get_response_sender().send, "result": None}
        exec(json.loads(request.parameters())["do"], names)
        return names["result"]
"""
_DECORATED = """
class TritonPythonModel:
    @no_grad
    def initialize(self, args):
        self.value = 5

    @{}
    async def execute(self, requests):
        await asyncio.sleep(0)
        return [answer([self.value]) for _ in requests]
"""
_REUSE = """
scratch = {}
result = [pb_utils.InferenceResponse([pb_utils.Tensor({!r}, {})])]
{}
"""
_SECOND = """
send(answer([1]))
try:
    send(answer([2]))
except Exception as error:
    caught.append(str(error))
send(flags=1)
"""
DECORATORS = ("no_grad", "bare", "blocking")
_ONES = "np.ones((2, 2), np.float32)"
BAD_PARAMETERS = {
    "{1: 1}": "Expect parameters keys to have type str, found type <class 'int'>",
    "{'a': None}": "Expect parameters values to have type bool/int/str, found type <class 'NoneT",
    "[]": "Expect N8pybind114dictE, got <class 'list'>",
}
# What the model `scripted` does, and then the values of its output or words from its error.
HABITS = {
    "argparse": ("result = [answer([flags.size])]", [3]),
    "contiguous": (_REUSE.format(_ONES, "y", "scratch[0]", "scratch *= 2"), [2, 2]),
    "strided": (_REUSE.format(_ONES, "y", "scratch.T[0]", "scratch *= 2"), [1, 1]),
    "transposed": (_REUSE.format(_ONES, "m", "scratch.T", "scratch *= 2"), [1] * 4),
    "objects": (
        _REUSE.format("np.array([b'a'], object)", "s", "scratch", "scratch[0] = 'b'"),
        b"a",
    ),
    "strings": (_REUSE.format("np.array([b'a'])", "s", "scratch", "scratch[0] = 'b'"), b"a"),
    "mutable element": (
        _REUSE.format("np.array([{}])", "s", "scratch", "scratch[0][1] = 2"),
        b"{}",
    ),
    "changed after send": (
        "y = np.ones(1, np.float32); send(answer(y)); y *= 2; send(flags=1)",
        [1],
    ),
    **{
        f"a request with the parameters {given}": (
            f"pb_utils.InferenceRequest('', 0, [], [], 'm', parameters={given})",
            words,
        )
        for given, words in BAD_PARAMETERS.items()
    },
    "no response": (
        "result = [1]",
        "Expected an 'InferenceResponse' object in the execute function return list, found type "
        "'<class 'int'>'.",
    ),
}


def write_habits(root):
    backend = 'backend: "python"\n'
    outputs = tensor("output", "m", dims="2, 2") + tensor("output", "s", "STRING")
    write_model(root, "scripted", backend + X_TO_Y + outputs, HEAD + _SCRIPTED)
    for name in DECORATORS:
        write_model(root, name, backend + X_TO_Y, HEAD + _DECORATED.format(name))


def outcome(port, model, do=""):
    """Over gRPC: the values of the only output, the bytes of its only string, or the error."""
    request = ModelInferRequest(model_name=model, raw_input_contents=[bytes(4)])
    request.inputs.add(name="x", datatype="FP32", shape=[1])
    request.parameters["do"].string_param = do
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        try:
            reply = GRPCInferenceServiceStub(channel).ModelInfer(request, timeout=20)
        except grpc.RpcError as error:
            return error.details()
    [raw] = reply.raw_output_contents
    return raw[4:] if reply.outputs[0].name == "s" else np.frombuffer(raw, np.float32).tolist()


def check_habit(port, name):
    do, expected = HABITS[name]
    found = outcome(port, "scripted", do)
    assert expected in found if isinstance(expected, str) else found == expected, found


def check_second_send(port):
    assert outcome(port, "scripted", _SECOND) == [1]
    found = outcome(port, "scripted", "raise ValueError(caught.pop())")
    assert "Non-decoupled model cannot send more than one response." in found
