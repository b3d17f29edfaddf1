"""Runs the request's parameter `script`, the body of a function, and answers with what it returns.

The script has `request`, `pb_utils`, `note` and `call`. Its value comes back as JSON in `y`.
"""

import json
import textwrap

import numpy as np
import triton_python_backend_utils as pb_utils
from journal import is_open, note


def call(model, request_id="", x=(1,), **options):
    """A request to a probe model."""
    inputs = [pb_utils.Tensor("x", np.array(x, np.float32))]
    return pb_utils.InferenceRequest(
        model_name=model,
        request_id=request_id,
        inputs=inputs,
        **{"requested_output_names": ["y"]} | options,
    )


def seen(response):
    """Its y, or its error's code and message."""
    if response.has_error():
        codes = ("INTERNAL", "NOT_FOUND", "INVALID_ARG", "UNAVAILABLE", "CANCELLED", "UNSUPPORTED")
        error = response.error()
        named = (name for name in codes if getattr(pb_utils.TritonError, name) == error.code())
        return {"code": next(named, "other"), "message": error.message()}
    y = pb_utils.get_output_tensor_by_name(response, "y")
    return y and y.as_numpy().tolist()


def compiled(request, keyword):
    body = textwrap.indent(textwrap.dedent(json.loads(request.parameters())["script"]), " ")
    names = {"pb_utils": pb_utils, "np": np, "call": call, "seen": seen}
    names |= {"note": note, "is_open": is_open}
    exec(f"{keyword} script(self, request):\n{body}", names)
    return names["script"]


def answer(value):
    return pb_utils.InferenceResponse([pb_utils.Tensor("y", np.array([json.dumps(value)], object))])


class TritonPythonModel:
    def execute(self, requests):
        return [answer(compiled(request, "def")(self, request)) for request in requests]


class AsyncModel:
    async def execute(self, requests):
        return [answer(await compiled(r, "async def")(self, r)) for r in requests]
