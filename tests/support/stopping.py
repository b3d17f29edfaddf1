"""Models that run a script with `probes/frameworks.py` at hand, in each style of Python model."""

import json
import shutil
import textwrap

from tests.support.http import probe_body
from tests.support.repos import PROBES, tensor, write_model
from tests.support.scripts import write_script_model
from tests.support.server import wait_for

_NATIVE = """
import json, textwrap
import numpy as np
import tercet

class Model: ...
self = Model()

{keyword} infer(x, context: tercet.Context):
    names = {{"np": np}}
    exec("{keyword} script(self):\\n" + textwrap.indent(context.parameters["script"], " "), names)
    return np.array([json.dumps({wait} names["script"](self))], object)
"""
_PRELUDE = """
import asyncio, concurrent.futures, queue, sys, threading, time, trio, tercet
from threading import Thread
from frameworks import count_to, counts, forward, gpt2, layers, spin
from journal import is_open, note
"""


def write_runner(root, name, style, extra=""):
    """`style` is triton, asyncio, trio or plain."""
    if style in ("triton", "asyncio"):
        folder = write_script_model(root, name, extra, asynchronous=style == "asyncio")
    else:
        words = ("async def", "await") if style == "trio" else ("def", "")
        code = _NATIVE.format(keyword=words[0], wait=words[1])
        config = tensor("input", "x") + tensor("output", "y", "STRING") + extra
        folder = write_model(root, name, config, code)
    shutil.copy(PROBES / "frameworks.py", folder)


def script(name, body):
    return f"{_PRELUDE}name = {name!r}\n{textwrap.dedent(body)}"


def start(server, model, name, body, **options):
    return server.http.start(model, probe_body(name, script=script(name, body), **options))


def run(server, model, body, name="other", **options):
    return json.loads(start(server, model, name, body, **options).answer().data()[0])


def hang_up(server, model, pending):
    """Hang up, and wait until the server has sent the cancel."""

    def cancels():
        return server.metric("nv_inference_request_failure", model=model, reason="CANCELED")

    before = cancels()
    pending.hang_up()
    wait_for(lambda: cancels() > before)


def assert_stopped(server, name, pending):
    """Hang up on work that would never end, and see it end by the stop alone."""
    server.wait_event("start", name)
    pending.hang_up()
    server.wait_live(0)
    assert [event["error"] for event in server.events("finally", name)] == ["Stopped"]
    assert not server.events("swallowed", name)
    assert server.metric("tercet_instance_restarts") == 0
