"""Copies x to y, once it has done what the request's parameter named after the model says.

hold: until let go or cancelled.   ignore: until let go.   stubborn: the same, despite interrupts.
fail: once let go, with an error.
"""

import json
import time

import triton_python_backend_utils as pb_utils
from journal import MODEL, is_open, note


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            note("start", request.request_id(), batch=len(requests))
        return [self.answer(request) for request in requests]

    def answer(self, request):
        name, mode = request.request_id(), json.loads(request.parameters()).get(MODEL)
        while mode is not None and not is_open(name):
            if mode == "hold" and request.is_cancelled():
                note("cancelled", name)
                break
            try:
                time.sleep(0.001)
            except BaseException:
                note("interrupted", name)
                if mode != "stubborn":
                    raise
        note("end", name)
        if mode == "fail":
            return pb_utils.InferenceResponse(error=pb_utils.TritonError("the probe failed"))
        x = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
        return pb_utils.InferenceResponse([pb_utils.Tensor("y", x)])

    def finalize(self):
        note("finalize")
