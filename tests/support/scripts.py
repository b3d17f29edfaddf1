"""Models that run a script from their request: see `probes/script.py`."""

import json

from tests.support.http import probe_body
from tests.support.repos import PROBES, tensor, write_model


def write_script_model(root, name, extra="", *, asynchronous=False):
    code = (PROBES / "script.py").read_text()
    code += "\nTritonPythonModel = AsyncModel\n" if asynchronous else ""
    config = 'backend: "python"\n' + tensor("input", "x") + tensor("output", "y", "STRING") + extra
    return write_model(root, name, config, code)


def start_script(server, model, script, request_id="", **parameters):
    return server.http.start(model, probe_body(request_id, script=script, **parameters))


def start_bytes(server, model, value, **parameters):
    """Send one row of BYTES as the input x, in binary, so that it need not be text."""
    data = len(value).to_bytes(4, "little") + value
    x = {"name": "x", "datatype": "BYTES", "shape": [1, 1]}
    x["parameters"] = {"binary_data_size": len(data)}
    head = json.dumps({"inputs": [x], "parameters": parameters}).encode()
    headers = {"Inference-Header-Content-Length": str(len(head))}
    return server.http.send("POST", f"/v2/models/{model}/infer", head + data, headers)


def value_of(pending):
    return json.loads(pending.answer().data()[0])


def run_script(server, model, script, request_id="", **parameters):
    return value_of(start_script(server, model, script, request_id, **parameters))
