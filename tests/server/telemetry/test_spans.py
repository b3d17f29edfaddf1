"""OpenTelemetry spans, as a collector on loopback receives them."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support import grpc
from tests.support.http import probe_body
from tests.support.repos import parameter, write_chain, write_model, write_probe
from tests.support.scripts import write_script_model
from tests.support.server import serve, wait_for
from tests.support.tiny_llm import write_tiny

CALLER = "00f067aa0ba902b7"


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.server.spans += [span for scope in resource.scope_spans for span in scope.spans]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("tracing")
    write_probe(root, "leaf")
    write_probe(root, "sampled")
    write_chain(root, "chain", "leaf", "leaf")
    write_script_model(root, "script")
    write_tiny(write_model(root, "tiny", 'backend: "llm"\n' + parameter("threads", 1)))
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as collector:
        collector.spans = []
        threading.Thread(target=collector.serve_forever).start()
        url = f"opentelemetry,url=127.0.0.1:{collector.server_port}/v1/traces"
        settings = ["mode=opentelemetry", "level=TIMESTAMPS", "rate=0", url]
        settings.append("opentelemetry,bsp_schedule_delay=20")
        try:
            with serve(root, *(f"--trace-config={setting}" for setting in settings)) as server:
                server.spans = collector.spans
                yield server
        finally:
            collector.shutdown()


def traceparent(number):
    return {"traceparent": f"00-{number:032x}-{CALLER}-01"}


def spans_of(server, number):
    """Once the root has come, which ends last."""

    def found():
        spans = [span for span in server.spans if int.from_bytes(span.trace_id) == number]
        return any(span.parent_span_id.hex() == CALLER for span in spans) and spans

    return wait_for(found)


def tree(spans, parent=CALLER):
    children = [span for span in spans if span.parent_span_id.hex() == parent]
    return sorted((span.name, *tree(spans, span.span_id.hex())) for span in children)


def attribute(span, key):
    return next((a.value.string_value for a in span.attributes if a.key == key), None)


def test_a_trace_follows_child_calls_and_steps(server):
    script = "call('chain').exec(); return request.trace().get_context()"
    answer = server.http.infer("script", probe_body(script=script), traceparent(1))
    leaf = ("leaf", ("compute",))
    spans = spans_of(server, 1)
    assert tree(spans) == [("script", ("chain", leaf, leaf), ("compute",))]
    [own] = [span.span_id.hex() for span in spans if span.name == "script"]
    assert json.loads(json.loads(answer.data()[0])) == {"traceparent": f"00-{1:032x}-{own}-01"}


def test_each_choice_of_a_completion_joins_its_callers_trace(server):
    body = {"prompt": "Hi", "max_tokens": 1, "n": 40, "stream": True}  # Some choices start late.
    assert server.http.send("POST", "/v1/completions", body, traceparent(19)).answer().status == 200
    wait_for(lambda: tree(spans_of(server, 19)) == [("tiny", ("compute",))] * 40)


def test_a_span_carries_the_cause_of_its_cancel(server, name):
    with grpc.connect(server) as client:
        request = grpc.probe("chain", name, leaf="hold")
        future = client.async_infer(**request, callback=grpc.Answers(), headers=traceparent(2))
        server.wait_event("start", name)
        future.cancel()
        spans = [span for span in spans_of(server, 2) if span.name != "compute"]
    assert [(s.name, attribute(s, "tercet.cause"), s.events[0].name) for s in spans] == [
        ("leaf", "client_left", "cancelled"),
        ("chain", "client_left", "cancelled"),
    ]


def test_requests_without_a_trace_are_sampled_by_rate_and_count(server):
    with grpc.connect(server) as client:
        settings = client.update_trace_settings("sampled", {"trace_rate": "2", "trace_count": "2"})
        assert settings.settings["trace_rate"].value == ["2"]
        for number in range(1, 8):
            server.http.infer("sampled", probe_body(str(number)), {"traceparent": "nonsense"})
        server.http.infer("sampled", probe_body("last"), traceparent(3))
        spans_of(server, 3)
        ids = [attribute(span, "request_id") for span in server.spans if span.name == "sampled"]
        assert ids == ["2", "4", "last"]
        assert server.http.get("/v2/trace/setting").json["trace_rate"] == "0"
        cleared = client.update_trace_settings("sampled", {"trace_rate": None})
        assert cleared.settings["trace_rate"].value == ["0"]
