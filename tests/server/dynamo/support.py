"""A real Dynamo front end on loopback, with an etcd of its own."""

import socket
import sys
from contextlib import contextmanager, suppress
from importlib.util import find_spec

from tritonclient.utils import InferenceServerException

from tests.server.workers.support import etcd, running
from tests.support.grpc import connect
from tests.support.ports import free_port
from tests.support.server import wait_for

HOSTS = ("TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE", "SYSTEM")


@contextmanager
def dynamo_front_end():
    """Its `env` is what a worker needs to find it."""
    assert find_spec("dynamo.frontend"), "see check_dynamo.py for what to install"
    assert [name for _, name in socket.if_nameindex()] == ["lo"], (
        "use tests/server/workers/isolated"
    )
    with etcd() as store:
        env = {f"DYN_{name}_HOST": "127.0.0.1" for name in HOSTS} | {
            "ETCD_ENDPOINTS": f"http://127.0.0.1:{store.port}",
            "DYN_DISCOVERY_BACKEND": "etcd",
            "DYN_REQUEST_PLANE": "tcp",
            "DYN_EVENT_PLANE": "zmq",
            "DYN_SYSTEM_PORT": "-1",
            "DYN_LOG": "error,request_span=off",
            "HF_HUB_OFFLINE": "1",
        }
        port = free_port()
        flags = ["--kserve-grpc-server", "--http-host=127.0.0.1", f"--http-port={port}"]
        flags += [f"--grpc-metrics-port={free_port()}"]
        with running(sys.executable, "-m", "dynamo.frontend", *flags, env=env) as front:
            front.ports, front.env = {"grpc": port}, env
            yield front


def wait_model(front, model, ready=True):
    def has_changed():
        assert front.process.poll() is None, front.output
        with suppress(InferenceServerException), connect(front) as client:
            return client.is_model_ready(model) == ready
        return not ready

    wait_for(has_changed, f"{model} in Dynamo")
