"""Tercet and Triton get the same requests, and agree but for the differences in the manual."""

import json
from contextlib import ExitStack

import grpc
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from tests.differential.drawing import MODELS, asks, write_repository
from tests.support.http import Client


class Side:
    def __init__(self, server, stack):
        self.http = Client(server.http_port)
        channel = stack.enter_context(grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}"))
        self._stub = GRPCInferenceServiceStub(channel)

    def answer(self, ask, way):
        """The status, and then the response as plain values, or the error's text."""
        return self._over_grpc(ask) if way == "grpc" else self._over_http(ask, way == "binary")

    def _over_grpc(self, ask):
        try:
            reply = self._stub.ModelInfer(ask.as_grpc(), timeout=60)
        except grpc.RpcError as error:
            return error.code().name, error.details()
        pairs = zip(reply.outputs, reply.raw_output_contents, strict=True)
        outputs = {y.name: (y.datatype, list(y.shape), raw) for y, raw in pairs}
        return "OK", (reply.model_name, reply.model_version, reply.id, outputs)

    def _over_http(self, ask, binary):
        answer = self.http.send("POST", *ask.as_http(binary=binary)).answer()
        if answer.status != 200:
            return answer.status, answer.body.decode(errors="replace")
        end = int(answer.headers.get("Inference-Header-Content-Length", len(answer.body)))
        reply, outputs = json.loads(answer.body[:end]), {}
        for y in reply.get("outputs", ()):
            start, end = end, end + y.get("parameters", {}).get("binary_data_size", 0)
            outputs[y["name"]] = y["datatype"], y["shape"], y.get("data", answer.body[start:end])
        return "OK", (reply["model_name"], reply["model_version"], reply.get("id", ""), outputs)


@pytest.fixture(scope="module")
def sides(start_both, tmp_path_factory):
    write_repository(root := tmp_path_factory.mktemp("differential"))
    with ExitStack() as stack:
        yield [Side(server, stack) for server in start_both(root)]


def is_listed(ask, ours, theirs):
    """Whether the difference is a row of the compatibility page."""
    if (ours[0], theirs[0]) == (400, 500):
        return "Unable to parse" in theirs[1]
    if ours[0] == "OK":
        return "unsupported type 'FP16'" in str(theirs[1])
    return "missing required input" in ours[1] and any(x.datatype == "FP16" for x in ask.inputs)


@given(asks(), st.sampled_from(["json", "binary", "grpc"]))
def test_inference(sides, ask, way):
    assume(way != "json" or all(x.datatype != "FP16" for x in ask.inputs))
    ours, theirs = (side.answer(ask, way) for side in sides)
    agrees = ours == theirs or ours[0] == theirs[0] != "OK"
    assert agrees or is_listed(ask, ours, theirs), (ours, theirs)


@pytest.mark.parametrize("model", [*MODELS, "real/versions/1", "real/versions/2", "absent"])
@pytest.mark.parametrize("route", ["", "/ready", "/config"])
def test_what_is_said_of_a_model(sides, model, route):
    ours, theirs = (side.http.get(f"/v2/models/{model}{route}") for side in sides)
    assert ours.status == theirs.status
    if ours.status == 200 and ours.body:
        assert without_defaults(ours.json) == without_defaults(theirs.json)


def without_defaults(config):
    config.pop("optimization", None)
    config.get("ensemble_scheduling", {}).pop("max_inflight_requests", None)  # Since Triton 2.51.
    return config
