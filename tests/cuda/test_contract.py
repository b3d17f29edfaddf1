"""The cancellation contract on the device. The probe's kernel counts what it saw."""

import itertools

import pytest

from tests.cuda.support import CRASH, FOR_EVER, UNTIL_CANCELLED, write_kernel, write_probe
from tests.support import repos
from tests.support.http import given, probe_body
from tests.support.server import serve, wait_for

PAIRS = "dynamic_batching { preferred_batch_size: 3 max_queue_delay_microseconds: 60000000 }\n"
MIB = 1 << 20
_numbers = itertools.count()


@pytest.fixture(scope="module")
def server(gpu, tmp_path_factory):
    root = tmp_path_factory.mktemp("contract")
    write_probe(root, "probe")
    write_probe(root, "batched", PAIRS)
    write_probe(root, "fragile", max_concurrency=2, cancel_grace_ms=50)
    write_probe(root, "sequenced", "sequence_batching { direct {} }\n")
    tensors = repos.tensor("input", "x.1", "INT32", extra="optional: true")
    tensors += repos.tensor("input", "in", "UINT8") + repos.tensor("output", "y", "FP64")
    call = "echo(n > 2, y[8], -n, n / 4, x_1[one], 100 // n, 0.1, n * 10000000000, in_[n])"
    write_kernel(root, "echo", tensors, kernel=call, grid=1, block=7)
    with serve(root, env=gpu) as server:
        yield server


@pytest.fixture
def name():
    return f"request{next(_numbers)}"


def body(name, *rows, **parameters):
    return probe_body(name, list(rows), [len(rows), 1], **parameters)


def counters(server, model="probe"):
    """The rows that kernels have begun, and those that a flag has stopped."""
    answer = server.http.infer(model, body("", 0, counters=True))
    return tuple(answer.data())


def launched(server, model, name, *rows, **parameters):
    pending = server.http.start(model, body(name, *rows, **parameters))
    server.wait_event("launched", name)
    return pending


def test_a_running_kernel_stops_when_its_caller_leaves(server, name):
    begun, stopped = counters(server)
    pending = launched(server, "probe", name, UNTIL_CANCELLED)
    wait_for(lambda: counters(server) == (begun + 1, stopped), "the kernel to begin")
    pending.hang_up()
    server.wait_live(0, model="probe")
    assert counters(server) == (begun + 1, stopped + 1)


def test_a_deadline_stops_it_too(server, name):
    stopped = counters(server)[1]
    pending = launched(server, "probe", name, UNTIL_CANCELLED, deadline_ms=1000)
    assert pending.answer().status == 504
    server.wait_live(0, model="probe")
    assert counters(server)[1] == stopped + 1


def test_streams_overlap_and_what_waits_for_one_never_launches(server, name):
    begun, stopped = counters(server)
    running = [launched(server, "probe", f"{name}-{n}", UNTIL_CANCELLED) for n in range(3)]
    waiting = server.http.start("probe", body(name, 1))
    server.wait_live(4, model="probe")
    waiting.hang_up()
    server.wait_live(3, model="probe")
    running.pop().hang_up()
    # It gets the stream that was cancelled, whose flags are down again, while two still run.
    assert server.http.infer("probe", body("", 21)).data() == [42]
    for pending in running:
        pending.hang_up()
    server.wait_live(0, model="probe")
    assert counters(server) == (begun + 4, stopped + 3)


def test_work_cancelled_between_upload_and_launch_never_launches(server, name):
    before = counters(server)
    left = server.metric("tercet_request_outcomes", model="probe", cause="client_left")
    pending = server.http.start("probe", body(name, 1, pause=True))
    server.wait_event("paused", name)
    pending.hang_up()
    wait_for(
        lambda: server.metric("tercet_request_outcomes", model="probe", cause="client_left") > left
    )
    assert counters(server) == before  # The host reads its cancels before it starts this.
    server.let_go(name)
    server.wait_live(0, model="probe")
    assert counters(server) == before


@pytest.mark.parametrize("leaver_first", [True, False])
def test_each_request_of_a_batch_has_its_own_flag(server, name, leaver_first):
    bodies = [body(name, UNTIL_CANCELLED, UNTIL_CANCELLED), body("stayer", 21)]
    order = slice(None, None, 1 if leaver_first else -1)
    pending = []
    for each in bodies[order]:
        server.wait_live(len(pending), model="batched")
        pending.append(server.http.start("batched", each))
    leaver, stayer = pending[order]
    assert server.wait_event("launched", name)["rows"] == 3
    leaver.hang_up()
    assert stayer.answer().data() == [42]


@pytest.mark.parametrize("when", ["at once", "while downloading"])
def test_a_kernel_is_stopped_when_its_own_infer_fails(server, name, when):
    stopped = counters(server)[1]
    answer = server.http.infer("probe", body(name, UNTIL_CANCELLED, **{"raise": when}))
    assert (answer.status, answer.error) == (400, "changed its mind")
    assert counters(server)[1] == stopped + 1


def test_a_kernel_that_ignores_its_flag_keeps_its_place_until_the_process_is_replaced(server, name):
    restarts = server.metric("tercet_instance_restarts", model="fragile")
    bystander = launched(server, "fragile", f"{name}-bystander", UNTIL_CANCELLED)
    deaf = launched(server, "fragile", name, FOR_EVER, deadline_ms=1000)
    assert deaf.answer().status == 504
    assert server.metric("tercet_requests_live", model="fragile") == 2
    assert server.metric("tercet_instance_restarts", model="fragile") == restarts
    bystander.hang_up()
    server.wait_live(0, model="fragile")
    assert server.http.infer("fragile", body("", 21)).data() == [42]
    assert server.metric("tercet_instance_restarts", model="fragile") == restarts + 1


def test_an_illegal_access_fails_only_the_started_work(server, name):
    bystander = launched(server, "fragile", f"{name}-bystander", UNTIL_CANCELLED)
    culprit = server.http.start("fragile", body(name, CRASH, pause=True))
    old = server.wait_event("paused", name)["pid"]
    waiting = server.http.start("fragile", body(f"{name}-waiting", 21))
    server.wait_live(3, model="fragile")
    server.let_go(name)
    for answer in (culprit.answer(), bystander.answer()):
        assert answer.status == 500
        assert "a kernel of model 'fragile' faulted on the device" in answer.error
        assert "illegal memory access" in answer.error
    assert waiting.answer().data() == [42]
    assert server.wait_event("launched", f"{name}-waiting")["pid"] != old


def test_a_request_that_cannot_fit_is_told_so(server):
    answer = server.http.infer("probe", body("", 1, scratch=MIB + 1))
    assert answer.status == 400
    assert answer.error == (
        f"out of device memory: the request needs at least {MIB + 1} bytes, "
        f"and the model parameter device_memory_mb allows {MIB}"
    )
    assert server.http.infer("probe", body("", 21, scratch=MIB - 512)).data() == [42]


def test_a_batch_that_cannot_fit_is_split(server):
    small, large = (body("", *rows, scratch=MIB // 2 + 1) for rows in ([21], [1, 2]))
    small, large = server.http.start("batched", small), server.http.start("batched", large)
    assert small.answer().data() == [42]
    assert "out of device memory" in large.answer().error


def test_a_split_batch_is_cancelled_half_by_half(server, name):
    halves = [(f"{name}-a", UNTIL_CANCELLED), (f"{name}-b", UNTIL_CANCELLED, UNTIL_CANCELLED)]
    pending = []
    for half in halves:
        server.wait_live(len(pending), model="batched")
        pending.append(server.http.start("batched", body(*half, scratch=MIB // 3 + 1)))
    assert server.wait_event("launched", f"{name}-a")["rows"] == 1
    pending[0].hang_up()
    assert server.wait_event("launched", f"{name}-b")["rows"] == 2
    pending[1].hang_up()
    server.wait_live(0, model="batched")
    assert "Cancelled" not in server.output


def test_a_cancel_in_a_sequence_s_row_ends_only_that_sequence(server, name):
    for sequence in (7, 8):
        first = body("", 21, sequence_id=sequence, sequence_start=True)
        assert server.http.infer("sequenced", first).data() == [42]
    launched(server, "sequenced", name, UNTIL_CANCELLED, sequence_id=8).hang_up()
    server.wait_event("ended", "8")
    assert server.http.infer("sequenced", body("", 1, sequence_id=7)).data() == [2]


def test_mistakes_in_launch_py_cost_only_their_request(server, name):
    answer = server.http.infer("probe", body(name, 1, shared=MIB))
    assert f"kernel 'obey' with grid (1, 1, 1), block (1, 1, 1) and {MIB} bytes" in answer.error
    assert server.http.infer("probe", body("", 1, keep=True)).data() == [2]
    assert "belongs to another call" in server.http.infer("probe", body("", 1, keep=True)).error
    assert server.http.infer("probe", body("", 21)).data() == [42]
    assert server.metric("tercet_instance_restarts", model="probe") == 0


def test_a_config_s_arguments_reach_the_kernel_in_its_own_types(server):
    def echo(n, *optional):
        return server.http.infer("echo", {"inputs": [given("in", [0] * n, "UINT8"), *optional]})

    assert echo(3).data() == [1, -3, 0.75, -1, 33, 0.1, 3e10, 0]
    assert echo(1, given("x.1", [7], "INT32")).data() == [0, -1, 0.25, 7, 100, 0.1, 1e10, 0]
    assert echo(0).error == "model 'echo' cannot work out 100 // n for one = 0, n = 0"
    assert echo(40000).error == (
        "model 'echo' cannot take one = 0, n = 40000: "
        "argument 3 of kernel 'echo' is of type short, which cannot hold -40000"
    )


def test_models_with_one_source_compile_it_once(server):
    assert server.output.count(": compiling ") <= 1  # An earlier test may have done it.


def test_the_memory_that_a_model_holds_is_a_metric(server):
    assert server.metric("tercet_cuda_memory_bytes", model="probe") == 3 * MIB + 8
