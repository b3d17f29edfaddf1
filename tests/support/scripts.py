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


def value_of(pending):
    return json.loads(pending.answer().data()[0])


def run_script(server, model, script, request_id="", **parameters):
    return value_of(start_script(server, model, script, request_id, **parameters))
