"""The files that `tercet init` writes. Both styles are the same model, so they share a test."""

CONFIG = """\
backend: "python"
# With this, requests that wait together share a batch, and each tensor gets a first dimension.
max_batch_size: 32
dynamic_batching {}
input { name: "x" data_type: TYPE_FP32 dims: [-1] }
output { name: "y" data_type: TYPE_FP32 dims: [-1] }
"""

NATIVE = '''\
"""Scales each row so that it sums to one. Put your own model here."""

import numpy as np
from numpy.typing import NDArray

import tercet

# Code up here runs once, at load: it is the place to read weights.


async def infer(x: NDArray[np.float32]) -> NDArray[np.float32]:
    # If the callers leave, `trio.Cancelled` is raised at the next `await`.
    totals = x.sum(axis=1, keepdims=True)
    if not totals.all():
        raise tercet.InferenceError("a row of x sums to zero")
    return np.asarray(x / totals)
'''

TRITON = '''\
"""Scales each row so that it sums to one. Put your own model here."""

# In Triton, `pb_utils` gets its classes only after this file has been imported.
from __future__ import annotations

import json

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        # This runs once, at load: it is the place to read weights.
        self.config = json.loads(args["model_config"])

    def execute(
        self, requests: list[pb_utils.InferenceRequest]
    ) -> list[pb_utils.InferenceResponse]:
        return [self.answer(request) for request in requests]

    def answer(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
        # In a long loop, stop once `request.is_cancelled()`.
        x = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
        totals = x.sum(axis=1, keepdims=True)
        if not totals.all():
            code = pb_utils.TritonError.INVALID_ARG
            error = pb_utils.TritonError("a row of x sums to zero", code)
            return pb_utils.InferenceResponse(error=error)
        return pb_utils.InferenceResponse([pb_utils.Tensor("y", x / totals)])
'''

TEST = '''\
"""Run these with `pytest`. They need no server: the model runs in this process."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pytest

from tercet import InferenceError
from tercet.testing import Model, check_cancellation, load_model


@pytest.fixture(scope="module")
def model() -> Iterator[Model]:
    with load_model(Path(__file__).parent) as loaded:
        yield loaded


def test_a_row_is_scaled(model: Model) -> None:
    outputs = model.infer({"x": np.array([[1, 3]], np.float32)})
    assert outputs["y"].tolist() == [[0.25, 0.75]]


def test_a_row_of_zeros_is_refused(model: Model) -> None:
    with pytest.raises(InferenceError, match="sums to zero"):
        model.infer({"x": np.zeros((1, 2), np.float32)})


def test_a_caller_may_leave_at_any_time() -> None:
    # This cancels the first request at each line where the model can stop. After each cancel, both
    # requests must still get their own answers, and no task or thread may be left.
    first, second = np.array([[1, 3]], np.float32), np.array([[1, 1]], np.float32)
    check_cancellation(Path(__file__).parent, {"x": first}, {"x": second})
'''
