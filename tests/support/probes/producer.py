"""A decoupled model. It sends `count` responses, each y of `size` copies of its number.

Parameters: count (3), size (1), fail_at, thread (send from one), and hold (wait before the end).
"""

import json
import threading
import time

import numpy as np
import triton_python_backend_utils as pb_utils
from journal import is_open, note


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            options = json.loads(request.parameters())
            arguments = (request.get_response_sender(), request.request_id(), options)
            if options.get("thread"):
                threading.Thread(target=produce, args=arguments).start()
            else:
                produce(*arguments)


def produce(sender, name, options):
    note("start", name)
    for number in range(options.get("count", 3)):
        if sender.is_cancelled():
            break
        y = pb_utils.Tensor("y", np.full(options.get("size", 1), number, np.float32))
        error = (
            pb_utils.TritonError("the probe failed") if number == options.get("fail_at") else None
        )
        sender.send(pb_utils.InferenceResponse([y], error))
        note("sent", name, number=number)
    while options.get("hold") and not is_open(name) and not sender.is_cancelled():
        time.sleep(0.001)
    note("cancelled" if sender.is_cancelled() else "end", name)
    sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
