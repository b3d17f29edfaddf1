"""This model takes 200 ms to give the mean of a chunk."""

from __future__ import annotations

import time

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(
        self, requests: list[pb_utils.InferenceRequest]
    ) -> list[pb_utils.InferenceResponse]:
        responses = []
        for request in requests:
            time.sleep(0.2)
            chunk = pb_utils.get_input_tensor_by_name(request, "chunk").as_numpy()
            mean = chunk.mean(keepdims=True)
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("mean", mean)]))
        return responses
