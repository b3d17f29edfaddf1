"""Who may join: the token, the link's version, TLS, and a worker that breaks the rules later."""

import socket
import struct
from contextlib import contextmanager

import pytest
import trio
import trustme
from tritonclient.grpc.model_config_pb2 import ModelConfig

import tercet
from tercet.model_repo.ipc import link
from tercet.scheduler.messages import Job, Request, Response
from tercet.scheduler.tensors import Tensor
from tercet.server.workers.frontend.remote_instance import RemoteInstance
from tercet.server.workers.protocol import handshake, messages, sockets
from tercet.server.workers.protocol.multiplexer import Multiplexer
from tests.server.workers.support import (
    TOKEN,
    Network,
    Probe,
    front_end,
    probing,
    program,
    wait_instances,
)
from tests.support.http import given, probe_body
from tests.support.server import PATIENCE, wait_for


def refusal(probe):
    error = probe.ending.exception(PATIENCE)
    assert isinstance(error, tercet.WorkerError)
    return str(error)


@contextmanager
def dial(server):
    with socket.create_connection(("127.0.0.1", server.ports["workers"]), PATIENCE) as sock:
        yield sock


def test_the_token_is_proved_and_never_sent_and_a_proof_works_once(front, name):
    with Network(front.ports["workers"]) as network:
        with probing(name, network.address, token=f" {TOKEN}\r\n"):
            wait_instances(front, name, 1)
        assert TOKEN.encode() not in network.heard
    with dial(front) as sock, sock.makefile("rb") as answer:
        sock.sendall(network.heard[:42] + network.heard[84:116])
        assert answer.read()[42:] == bytes(32)


def test_a_wrong_token_is_a_clear_error_at_both_ends(front, name):
    with probing(name, front, token="not the token of the tests") as probe:
        assert "different tokens (TERCET_WORKER_TOKEN)" in refusal(probe)
    wait_for(lambda: "different tokens" in front.output)


def test_a_front_end_must_prove_itself_too(name):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        probing(name, f"127.0.0.1:{listener.getsockname()[1]}") as probe,
    ):
        with listener.accept()[0] as sock, sock.makefile("rb") as heard:
            sock.sendall(heard.read(42))
            sock.sendall(heard.read(32))  # The worker's own proof, sent back.
            assert heard.read() == b""
        assert "different tokens" in refusal(probe)


def test_another_version_is_a_clear_error_at_both_ends(front, name, monkeypatch):
    ours = handshake.VERSION
    monkeypatch.setattr(handshake, "VERSION", 999)
    with probing(name, front) as probe:
        assert f"speaks version {ours} of the worker link, and this end version 999" in refusal(
            probe
        )
    wait_for(lambda: "speaks version 999" in front.output)


def test_a_stranger_is_turned_away_unheard(front):
    with dial(front) as sock:
        sock.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert sock.recv(100) == b""
    wait_for(lambda: "does not speak Tercet's worker link" in front.output)


async def test_a_silent_stranger_has_three_seconds(autojump_clock):
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    with ours, theirs, pytest.raises(handshake.LinkError, match=r"within 3 s.*--worker-port"):
        await handshake.greet_worker(ours, b"token", handshake.Terms(5, 1 << 20))
    assert trio.current_time() == 3


def test_tls(tmp_path, name):
    authority, impostor = trustme.CA(), trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    for file, blob in {
        "cert": issued.cert_chain_pems[0],
        "key": issued.private_key_pem,
        "authority": authority.cert_pem,
        "impostor": impostor.cert_pem,
    }.items():
        blob.write_to_path(tmp_path / file)
    flags = [f"--worker-tls-{each}={tmp_path / each}" for each in ("cert", "key")]
    with front_end(*flags) as server, Network(server.ports["workers"]) as network:
        with probing(name, network.address, tls_ca=tmp_path / "authority"):
            wait_instances(server, name, 1)
            for size in (1, 4096, 200_000):  # Under, at and over the size of a TLS record.
                values = [1.5] * size
                assert server.http.infer(name, {"inputs": [given("x", values)]}).data() == values
        assert name.encode() not in network.heard
        with probing(name, server, tls_ca=tmp_path / "impostor") as probe:
            assert "its certificate is not trusted" in refusal(probe)
        with probing(name, server):
            wait_for(lambda: "WRONG_VERSION_NUMBER" in server.output)
        assert "do both ends use TLS or neither?" in server.output


def test_a_worker_needs_a_token_and_a_front_end(monkeypatch):
    monkeypatch.delenv("TERCET_WORKER_TOKEN", raising=False)
    with pytest.raises(tercet.WorkerError, match="TERCET_WORKER_TOKEN is not set"):
        tercet.Worker("127.0.0.1:1")
    with pytest.raises(tercet.WorkerError, match="needs a front end"):
        tercet.Worker(token=TOKEN)
    for text in ("8003", "http://host:1", "host:99999", "host:1/path", "a b:1"):
        with pytest.raises(ValueError, match="expected HOST:PORT"), program(text):
            pass


@pytest.mark.parametrize("seconds", [None, "30", -1, float("nan")])
def test_a_bad_exit_timeout_is_refused_long_before_the_stop(seconds):
    with pytest.raises(ValueError, match="exit_timeout_secs"):
        tercet.Worker("127.0.0.1:1", token=TOKEN, exit_timeout_secs=seconds)


def test_a_model_that_is_too_large_to_offer_is_refused_alone(front, name):
    large = ModelConfig(parameters={"table": {"string_value": "x" * (17 << 20)}})
    with probing(f"{name}_large", front, config=large) as probe:
        assert "--worker-max-message-size" in refusal(probe)
    with program(front) as worker:
        worker.register(Probe(), model=f"{name}_large", config=large)
        worker.register(Probe(), model=name)
        worker.start()
        wait_instances(front, name, 1)


async def test_a_worker_cannot_finish_a_batch_that_was_too_large_to_send_it():
    """Or the refusal that is on its way would raise in Trio's own task, and end the front end."""
    with socket.socket() as sock:
        mux = Multiplexer(sock, messages.FromWorker, handshake.Terms(5, limit := 10))
        instance = RemoteInstance(mux, 1, 1, lambda: None)
        instance.submit([Job(1, Request([], id="x" * limit), 1, 1, 1)])
        instance.is_attached = False
        with pytest.raises(handshake.LinkError, match="work that it did not have"):
            instance.report(link.Finished(1, None))
    await trio.lowlevel.checkpoint()


def test_the_port_does_not_open_without_a_token():
    with front_end(ready=False, env={"TERCET_WORKER_TOKEN": " "}) as server:
        assert server.process.wait(PATIENCE) == 1
        assert server.output.startswith("error: cannot open the worker port: TERCET_WORKER_TOKEN")


SHORT = Response([Tensor("y", "FP32", (2,), bytes(4))])


@pytest.mark.parametrize(
    ("reports", "words"),
    [
        ([link.Responded(1, SHORT)], "does not hold what its shape implies"),
        ([link.Responded(1, Response([], final=False))] * 5000, "a response without credit"),
        ([link.Released(2)], "work that it did not have"),
        ([link.Measured("a\nb", "", 1)], "cannot be a gauge's name"),
        ([link.Measured(f"g{n}", "", 1) for n in range(65)], "over 64 gauges"),
        ([link.Finished(1, float("nan"))], "a batch took nan s"),
        ([messages.InstanceAdded(1, 1)], "an instance twice"),
        ([messages.InstanceAdded(1, 2**63)], "Expected `int` <= 9223372036854775807"),
        ([messages.Hello("a"), messages.Hello("b"), link.Released(2)], "lost worker b (127."),
        (struct.pack("<BI", 0, 1 << 31), "2147483648 bytes"),
    ],
    ids=[
        "tensor",
        "credit",
        "job_id",
        "gauge",
        "gauges",
        "time",
        "instance",
        "slots",
        "name",
        "frame",
    ],
)
async def test_a_worker_that_breaks_the_rules_ends_only_its_link(front, name, reports, words):
    def handle(channel, message):
        if isinstance(message, messages.Accepted):
            mux.send(2, messages.InstanceAdded(1, 1))
            pending.append(front.http.start(name, probe_body()))
        elif isinstance(message, link.Submit):
            if isinstance(reports, bytes):
                sock.send(reports)
            for report in () if isinstance(reports, bytes) else reports:
                mux.send(2, report)

    pending, config = [], ModelConfig(name=name, model_transaction_policy={"decoupled": True})
    with dial(front) as plain, sockets.adopt(plain, None, None) as sock:
        mux = Multiplexer(
            sock, messages.ToWorker, await handshake.greet_front_end(sock, TOKEN.encode())
        )
        mux.send(1, messages.Offer(config.SerializeToString(), 1, endpoint="generate"))
        await mux.run(handle)
    assert pending[0].answer().status in (400, 503)
    wait_for(lambda: words in front.output)


def test_a_large_tensor_holds_up_neither_a_cancel_nor_a_heartbeat(hasty, name):
    size = 10 << 20
    header = (
        b'{"id":"large","inputs":[{"name":"x","datatype":"UINT8","shape":[%d],'
        b'"parameters":{"binary_data_size":%d}}],"outputs":[{"name":"none"}]}' % (size, size)
    )
    with (
        Network(hasty.ports["workers"]) as network,
        probing(name, network.address, concurrency=2) as probe,
    ):
        wait_instances(hasty, name, 1)
        held = hasty.http.start(name, probe_body("held", hold=True))
        probe.wait_started("held")
        network.bytes_per_second = size / 2  # It takes longer than the link's timeout.
        headers = {"Inference-Header-Content-Length": len(header)}
        large = hasty.http.start(name, header + bytes(size), headers)
        wait_for(lambda: network.carried > 1 << 18)
        held.hang_up()
        probe.wait_cancelled("held")
        assert probe.started == ["held"]
        assert large.answer().status == 200
