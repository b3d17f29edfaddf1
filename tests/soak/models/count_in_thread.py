"""The same stream from a Triton model, with a thread for each request."""

import json
import threading
import time

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            x = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
            arguments = (request.get_response_sender(), x, json.loads(request.parameters()))
            threading.Thread(target=count, args=arguments).start()


def count(sender, x, options):
    for number in range(options["count"]):
        time.sleep(options.get("pause_ms", 0) / 1000)
        if sender.is_cancelled():
            break
        sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("y", x + number)]))
    sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
