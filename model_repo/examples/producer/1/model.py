"""This model streams `count` chunks of 1 MiB, each filled with its number, as fast as it can."""

from __future__ import annotations

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests: list[pb_utils.InferenceRequest]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            for number in range(pb_utils.get_input_tensor_by_name(request, "count").as_numpy()[0]):
                if sender.is_cancelled():
                    break
                chunk = pb_utils.Tensor("chunk", np.full(1 << 18, number, np.float32))
                sender.send(pb_utils.InferenceResponse([chunk]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
