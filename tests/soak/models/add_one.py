"""y = x + 1, as a Triton model. With `deaf`, only an interrupt ends a hold."""

import json
import time

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.name = args["model_name"]

    def execute(self, requests):
        time.sleep(0.01)
        return [self.answer(request) for request in requests]

    def answer(self, request):
        options = json.loads(request.parameters())
        while options.get("hold") == self.name and (
            self.name == "deaf" or not request.is_cancelled()
        ):
            time.sleep(0.005)
        if options.get("fail") == self.name:
            return pb_utils.InferenceResponse(error=pb_utils.TritonError("asked to fail"))
        x = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
        return pb_utils.InferenceResponse([pb_utils.Tensor("y", x + 1)])
