"""Flow control, limits and malformed frames, through a client that controls every byte."""

import pytest

from tests.support import grpc_wire as h2
from tests.support.grpc_wire import Wire, call, frame, headers, message, number, request
from tests.support.repos import write_probe
from tests.support.server import serve, wait_for

OK = (0, "")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_probe(root, "first")
    write_probe(root, "producer", "producer")
    return root


@pytest.fixture(scope="module")
def server(root):
    with serve(root) as server:
        yield server


@pytest.fixture
def wire(server):
    with Wire(server) as wire:
        yield wire


MALFORMED = {
    "data on stream 0": frame(h2.DATA, 0, 0, b"x"),
    "even stream": headers(2, "ServerLive"),
    "bad hpack": frame(h2.HEADERS, h2.END_HEADERS, 1, b"\xff\xff\xff\xff\xff\xff"),
    "short ping": frame(h2.PING, 0, 0, b"x"),
    "bad padding": headers(1, "ServerLive") + frame(h2.DATA, 8, 1, b"\x09x"),
    "window overflow": frame(h2.WINDOW_UPDATE, 0, 0, number(2**31 - 1)),
    "huge frame begun": b"\xff\xff\xff" + frame(h2.DATA, 0, 1)[3:],
    "stray continuation": frame(h2.CONTINUATION, 0, 1, b"x"),
    "endless headers": frame(h2.HEADERS, 0, 1) + frame(h2.CONTINUATION, 0, 1, bytes(99_000)) * 3,
}


@pytest.mark.parametrize("case", MALFORMED)
def test_a_malformed_frame_ends_only_its_connection(server, wire, case):
    with Wire(server) as broken:
        broken.send(MALFORMED[case])
        broken.until_closed()
    _, code, why = broken.goaways[-1]
    assert code != 0
    assert why
    wire.send(call(1, "ServerLive"))
    assert wire.status(1) == OK


@pytest.mark.parametrize(
    ("body", "extra", "status", "words"),
    [
        (b"", {}, 13, "without a request"),
        (message(b"abc")[:-1], {}, 13, "ended inside a message"),
        (message(b"\xff\xff"), {}, 13, "Unable to parse request"),
        (message(b"", 2), {}, 13, "compressed flag is 2"),
        (message(b"x", 1), {}, 13, "no grpc-encoding"),
        (message(b"x", 1), {"grpc-encoding": "gzip"}, 13, "not valid gzip"),
        (b"", {"grpc-encoding": "snappy"}, 12, "'snappy' is not supported"),
        (b"", {"grpc-timeout": "1x"}, 13, "malformed grpc-timeout"),
        (b"", {"content-type": "text/plain"}, 13, "speaks gRPC"),
        (b"", {"big": "x" * 70_000}, 8, "the limit is 65536"),
        (b"\0\xff\xff\xff\xff", {}, 8, "larger than max"),
    ],
    ids=range(11),
)
def test_a_malformed_call_ends_only_itself(wire, body, extra, status, words):
    wire.send(call(1, "ModelInfer", body, extra) + call(3, "ServerLive"))
    assert wire.status(1)[0] == status
    assert words in wire.status(1)[1]
    assert wire.status(3) == OK


@pytest.mark.parametrize("method", ["ModelInfer", "ModelStreamInfer"])
def test_the_server_keeps_the_deadline_itself(server, wire, method, name):
    before = server.metric("tercet_request_outcomes_total", cause="deadline")
    wire.send(call(1, method, request("first", name, first="hold"), {"grpc-timeout": "200m"}))
    assert wire.status(1) == (4, "Deadline Exceeded")
    assert server.metric("tercet_request_outcomes_total", cause="deadline") == before + 1


def test_each_call_on_a_connection_keeps_its_own_deadline(server, wire, name):
    timeouts = {1: "1H", 3: "400m", 5: "1n", 7: "100m"}
    held = {n: request("first", f"{name}-{n}", first="hold") for n in timeouts}
    wire.send(b"".join(call(n, "ModelInfer", held[n], {"grpc-timeout": timeouts[n]}) for n in held))
    assert [wire.status(n) for n in (3, 5, 7)] == [(4, "Deadline Exceeded")] * 3
    server.let_go(f"{name}-1")
    assert wire.status(1) == OK


def test_calls_are_admitted_in_order(server, wire, name):
    names = [f"{name}-{n}" for n in range(20)]
    wire.send(
        b"".join(call(2 * n + 1, "ModelInfer", request("first", names[n])) for n in range(20))
    )
    assert [wire.status(2 * n + 1) for n in range(20)] == [OK] * 20
    assert [event["id"] for event in server.events("start") if event["id"] in names] == names


def test_a_stalled_stream_stops_its_producer_and_no_other_stream(server, wire, name):
    wire.send(frame(h2.WINDOW_UPDATE, 0, 0, number(1 << 30)))
    wire.send(call(3, "ModelStreamInfer", request("producer", name, count=500, size=1 << 18)))
    wire.until(lambda: len(wire.data[3]) == 65535)
    wire.send(call(5, "ModelInfer", request("first")))
    assert wire.status(5) == OK
    wire.send(frame(h2.RST_STREAM, 0, 3, number(8)))
    server.wait_event("cancelled", name)
    assert len(server.events("sent", name)) <= 8
    assert len(wire.data[3]) == 65535


def test_a_slow_reader_is_cancelled_and_counted(root):
    no_window = h2.PREFACE + frame(h2.SETTINGS, 0, 0, b"\0\4" + number(0))
    with serve(root, "--slow-reader-timeout-secs=0.3") as server, Wire(server, no_window) as wire:
        wire.send(call(1, "ModelStreamInfer", request("producer", "many", count=500, thread=1)))
        wire.send(
            call(3, "ModelStreamInfer", request("producer", "one", count=1, hold=1, thread=1))
        )
        wire.send(call(5, "ModelInfer", request("first")))
        for stream in (1, 3, 5):
            assert wire.status(stream)[0] == 1
            assert "slow reader" in wire.status(stream)[1]
        server.wait_live(0)
        assert server.metric("tercet_request_outcomes_total", cause="slow_reader") == 2


def test_a_stream_with_many_unanswered_requests_is_not_read(server, wire, name):
    body = request("first", name, first="hold") + request("first") * 1500
    wire.send(call(1, "ModelStreamInfer", body, end=False))
    server.wait_live(256)
    wire.sync()
    assert server.metric("tercet_requests_live") == 256
    wire.send(
        frame(h2.WINDOW_UPDATE, 0, 0, number(1 << 20))
        + frame(h2.WINDOW_UPDATE, 0, 1, number(1 << 20))
    )
    server.let_go(name)
    wire.send(frame(h2.DATA, h2.END_STREAM, 1))
    assert wire.status(1) == OK
    assert wire.data[1].count(b"triton_final_response") == 1501


def test_one_stream_too_many_is_refused(wire):
    wire.send(b"".join(headers(2 * n + 1, "ModelStreamInfer") for n in range(1025)))
    wire.sync()
    assert wire.resets == {2049: 7}
    wire.send(frame(h2.RST_STREAM, 0, 1, number(8)) + call(2051, "ServerLive"))
    assert wire.status(2051) == OK


def test_rapid_resets_leave_nothing(server, wire):
    for stream in range(1, 4000, 2):
        wire.send(
            call(stream, "ModelInfer", request("first"))
            + frame(h2.RST_STREAM, 0, stream, number(8))
        )
    wire.send(call(4001, "ServerLive") + frame(h2.WINDOW_UPDATE, 0, 0, number(1 << 20)))
    assert wire.status(4001) == OK
    server.wait_live(0)


def test_a_clients_goaway_leaves_its_calls_running(wire):
    wire.send(call(1, "ModelInfer", request("first")) + frame(h2.GOAWAY, 0, 0, bytes(8)))
    assert wire.status(1) == OK


def test_a_drain_names_the_last_call_and_waits_for_no_silent_client(root):
    with serve(root, "--exit-timeout-secs=1000") as server, Wire(server, b""), Wire(server) as wire:
        wire.send(call(1, "ModelInfer", request("first", "a", first="hold")))
        wait_for(lambda: server.events("start", "a"))
        server.process.terminate()
        wire.until(lambda: len(wire.goaways) == 2)
        assert [goaway[:2] for goaway in wire.goaways] == [(2**31 - 1, 0), (1, 0)]
        wire.send(call(3, "ServerLive"))
        wire.until(lambda: 3 in wire.resets)
        server.let_go("a")
        assert (wire.status(1), wire.resets[3]) == (OK, 7)
        assert server.process.wait(60) == 0
