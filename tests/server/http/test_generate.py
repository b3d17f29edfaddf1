"""The generate routes' shapes, and their errors in Triton's words."""

import pytest

from tests.support.repos import tensor, write_model
from tests.support.server import serve

SHAPE = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        shapes = (pb_utils.get_input_tensor_by_name(r, "x").as_numpy().shape for r in requests)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", np.array(s))]) for s in shapes]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    rest = tensor("input", "s", "STRING", extra="optional: true") + tensor("output", "y", "INT64")
    write_model(root, "m", tensor("input", "x", dims="-1, -1, -1") + rest, SHAPE)
    with serve(root) as server:
        yield server


@pytest.mark.parametrize(
    ("x", "shape"),
    [
        (1, [1, 1, 1]),
        ([1, 3, 2, 2], [1, 1, 4]),
        ([[1, 3, 5], [2, 2, 2]], [1, 2, 3]),
        ([[[1], [3]], [[2], [2]]], [2, 2, 1]),
        ([[[[1], [3]], [[2], [2]]]], [2, 2, 1]),
        ([[], []], [1, 2, 0]),
    ],
)
def test_nested_lists_give_their_shape(server, x, shape):
    assert server.http.infer("m", {"x": x}, route="generate").json["y"] == shape


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b'{"x": [[1, 3, 5], [2]]}', "Unable to parse 'data': the lists are ragged"),
        (b'{"x": [[1], 2]}', "Unable to parse 'data': the lists are ragged"),
        (b'{"x": 1, "s": [["a", "b"], ["c", "d"]]}', "unexpected shape for input 's'"),
        (b'{"x": 1, "x": 2}', "[request id: <id_unknown>] input 'x' already exists in request"),
        (b'{"p": 1, "p": 2, "id": "k"}', "[request id: k] parameter 'p' already exists"),
        (b'{"x": "a", "s": 1}', "Unable to parse 'data': attempt to access JSON non-number as"),
        (b'{"s": 1, "x": "a"}', "Unable to parse JSON bytes array: attempt to access JSON non-s"),
        (b'{"x": {"a": 1}}', "element 0 is an object, in input 'x'"),
        (b'{"p": [], "x": "a"}', "parameter 'p' has invalid type"),
        (b'{"parameters": {"p": {}}}', "Converting keyword: 'parameters': parameter 'p' has inv"),
        (b'{"parameters": []}', "Expected JSON object for keyword: 'parameters': attempt to"),
        (b'{"x": "a", "id": 1}', "Unable to parse 'id': attempt to access JSON non-string"),
    ],
)
@pytest.mark.parametrize("route", ["generate", "generate_stream"])
def test_the_first_fault_is_named(server, route, body, words):
    answer = server.http.infer("m", body, route=route)
    assert answer.status == 400
    assert words in answer.body.decode()
