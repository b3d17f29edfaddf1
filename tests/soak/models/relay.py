"""Business logic scripting: y is what the model `remote_double` says."""

import json

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        options = json.loads(request.parameters())
        return pb_utils.InferenceRequest(
            model_name="remote_double",
            inputs=request.inputs(),
            requested_output_names=["y"],
            parameters={key: options[key] for key in ("hold", "fail") if key in options},
        ).exec()
