"""Workers that join, disagree, leave and are cut off, as their front ends' clients see it."""

import pytest
from tritonclient.grpc.model_config_pb2 import ModelConfig

import tercet
from tests.server.workers.support import (
    Network,
    Probe,
    is_ready,
    probing,
    program,
    wait_instances,
    worker_port,
)
from tests.support.http import probe_body
from tests.support.repos import write_identity
from tests.support.server import PATIENCE, wait_for


def x_to_y(dims=-1, decoupled=False, **parameters):
    return ModelConfig(
        input=[{"name": "x", "data_type": "TYPE_FP32", "dims": [dims]}],
        output=[{"name": "y", "data_type": "TYPE_FP32", "dims": [dims]}],
        model_transaction_policy={"decoupled": decoupled},
        parameters={name: {"string_value": value} for name, value in parameters.items()},
    )


def by(pending):
    answer = pending.answer()
    assert answer.status == 200, answer.body
    return answer.json["parameters"]["by"]


def hold(server, model, probe, request_id, **parameters):
    pending = server.http.start(model, probe_body(request_id, hold=True, **parameters))
    probe.wait_started(request_id)
    return pending


def crash(probe):
    probe.worker.stop()
    probe.worker.stop()


def test_a_model_is_ready_while_it_has_a_worker(hasty, name):
    assert hasty.http.infer(name, probe_body()).status == 404
    for _ in range(2):
        with probing(name, hasty):
            wait_for(lambda: is_ready(hasty, name))
            assert hasty.http.infer(name, probe_body()).data() == [1]
        wait_instances(hasty, name, 0)
        answer = hasty.http.infer(name, probe_body())
        assert (answer.status, "it has no worker" in answer.error) == (503, True)
        assert not is_ready(hasty, name)
        assert hasty.http.get("/v2/health/ready").status == 200


def test_a_worker_that_disagrees_is_refused_with_the_difference(front, name):
    with probing(name, front, config=x_to_y()):
        wait_instances(front, name, 1)
        with probing(name, front, config=x_to_y(4)) as other:
            refusal = other.ending.exception(PATIENCE)
        assert isinstance(refusal, tercet.WorkerError)
        for text in (str(refusal), front.output):
            assert "input[0].dims is [4], not [-1]" in text
        assert front.http.infer(name, probe_body()).data() == [1]
    wait_instances(front, name, 0)
    with probing(name, front, config=x_to_y(4)):  # With no worker left, the config may change.
        wait_instances(front, name, 1)
        assert front.http.infer(name, probe_body()).status == 400


def test_a_name_in_the_front_ends_own_repository_is_refused(front):
    with probing("own", front) as probe:
        assert "the front end's own repository" in str(probe.ending.exception(PATIENCE))


def test_the_front_end_does_not_load_a_model_over_a_workers(front, name):
    with probing(name, front):
        wait_instances(front, name, 1)
        write_identity(front.root, name)
        answer = front.http.send("POST", f"/v2/repository/models/{name}/load").answer()
        assert "workers serve a model of this name" in answer.error
        assert front.http.infer(name, probe_body()).data() == [1]


def test_an_ensemble_is_ready_with_its_steps_and_their_last_workers_finish_it(front):
    assert "WAITING for first, second" in front.output
    with probing("first", front, config=x_to_y()) as first:
        wait_instances(front, "first", 1)
        assert not is_ready(front, "own")
        with probing("second", front, config=x_to_y()) as second:
            wait_for(lambda: is_ready(front, "own"))
            pending = hold(front, "own", first, "inside")
            second.worker.stop()
            wait_for(lambda: not is_ready(front, "own"))
            first.open.add("inside")
            second.open.add("inside")
            assert pending.answer().data() == [1]
            assert second.ending.result(PATIENCE) is None


def test_the_least_loaded_worker_gets_the_work_by_default(front, name):
    with probing(name, front, name="a", concurrency=8) as a:
        wait_instances(front, name, 1)
        held = hold(front, name, a, "held")
        with probing(name, front, name="b", concurrency=8):
            wait_instances(front, name, 2)
            for _ in range(4):
                assert by(front.http.start(name, probe_body())) == "b"
                front.wait_live(1, model=name)
        held.hang_up()


def test_round_robin_takes_turns_whatever_the_load(hasty, name):
    with probing(name, hasty, name="a", concurrency=8) as a:
        wait_instances(hasty, name, 1)
        held = hold(hasty, name, a, "held")
        with probing(name, hasty, name="b", concurrency=8):
            wait_instances(hasty, name, 2)
            assert [by(hasty.http.start(name, probe_body())) for _ in range(4)] == [*"baba"]
        held.hang_up()


def test_work_waits_at_the_front_end_to_be_cancelled_or_sent_elsewhere(front, name):
    with probing(name, front, name="busy") as busy:
        wait_instances(front, name, 1)
        held = hold(front, name, busy, "held")
        dropped, moved = (front.http.start(name, probe_body(each)) for each in ("dropped", "moved"))
        front.wait_live(3, model=name)
        dropped.hang_up()
        front.wait_live(2, model=name)
        with probing(name, front, name="new") as new:
            assert by(moved) == "new"
        held.hang_up()
        busy.wait_cancelled("held")
    assert (busy.started, new.started) == (["held"], ["moved"])


def test_a_last_worker_that_stops_serves_all_that_was_accepted(front, name):
    with probing(name, front) as probe:
        wait_instances(front, name, 1)
        accepted = [hold(front, name, probe, "held")]
        accepted += [front.http.start(name, probe_body()) for _ in range(3)]
        front.wait_live(4, model=name)
        probe.worker.stop()
        wait_for(lambda: not is_ready(front, name))
        assert "its last worker is stopping" in front.http.infer(name, probe_body()).error
        probe.open.add("held")
        assert [pending.answer().status for pending in accepted] == [200] * 4
        assert probe.ending.result(PATIENCE) is None


def test_a_handler_makes_its_first_call_while_its_worker_stops(front, name):
    async def caller(request, context):
        async for item in gate(request, context):
            yield {"tensors": await context.infer(leaf, {"x": item["tensors"]["y"]})}

    gate, leaf = Probe(), f"{name}_leaf"
    with program(front) as worker:
        worker.register(caller, model=name)
        worker.register(Probe(), model=leaf, config=x_to_y())
        ending = worker.start()
        wait_instances(front, leaf, 1)
        held = hold(front, name, gate, "held")
        worker.stop()
        wait_for(lambda: not is_ready(front, leaf))
        gate.open.add("held")
        assert held.answer().data() == [1]
        assert ending.result(PATIENCE) is None


def test_a_last_worker_that_stops_finishes_an_open_sequence(front, name):
    with probing(name, front, config=ModelConfig(sequence_batching={})) as probe:
        wait_instances(front, name, 1)
        assert front.http.infer(name, probe_body(sequence_id=1, sequence_start=True)).data() == [1]
        probe.worker.stop()
        wait_for(lambda: not is_ready(front, name))
        assert front.http.infer(name, probe_body(sequence_id=2, sequence_start=True)).status == 503
        assert front.http.infer(name, probe_body(sequence_id=1, sequence_end=True)).data() == [1]
        assert probe.ending.result(PATIENCE) is None


def test_a_stop_that_runs_out_of_time_cancels(front, name):
    with probing(name, front, exit_timeout_secs=0.05) as probe:
        wait_instances(front, name, 1)
        held = hold(front, name, probe, "held")
        probe.worker.stop()
        assert held.answer().status == 503
        probe.wait_cancelled("held")


@pytest.mark.parametrize(("safe", "status"), [("false", 503), ("true", 200)])
def test_a_lost_worker_loses_only_what_it_had_started_unless_that_is_safe_to_retry(
    front, name, safe, status
):
    config = x_to_y(decoupled=True, safe_to_retry=safe)
    with probing(name, front, config=config, concurrency=2) as doomed:
        wait_instances(front, name, 1)
        started = hold(front, name, doomed, "started")
        streamed = front.http.start(
            name, {"x": 1, "hold": 1, "chatter": 1}, route="generate_stream"
        )
        response = streamed.connection.getresponse()
        with probing(name, front, name="heir", config=config, concurrency=2) as heir:
            wait_instances(front, name, 2)
            heir.open.add("started")
            crash(doomed)
            assert started.answer().status == status
            assert b"died while running the request" in response.read()
            streamed.hang_up()
    assert heir.started == ["started"] * (status == 200)


def test_a_worker_that_is_cut_off_is_dropped_cancels_its_work_and_comes_back(hasty, name):
    with (
        Network(hasty.ports["workers"]) as network,
        probing(name, network.address, name="far", concurrency=3) as far,
    ):
        wait_instances(hasty, name, 1)
        started = hold(hasty, name, far, "started")
        late = hold(hasty, name, far, "late", deadline_ms=1000)
        wait_for(lambda: hasty.metric("nv_inference_exec_count", model=name) == 2)
        network.cut()
        unstarted = hasty.http.start(name, probe_body("unstarted"))
        wait_for(lambda: hasty.metric("nv_inference_pending_request_count", model=name))
        with probing(name, hasty, name="near") as near:
            assert (late.answer().status, started.answer().status) == (504, 503)
            # The front end cannot know that it never arrived.
            assert b"may have started" in unstarted.answer().body
            assert near.started == []
        far.wait_cancelled("started")
        assert far.cancelled == ["late", "started"]  # It kept the deadline by itself.
        wait_instances(hasty, name, 0)
        network.mend()
        wait_instances(hasty, name, 1)
        assert by(hasty.http.start(name, probe_body("after"))) == "far"
    assert far.started == ["started", "late", "after"]


def test_two_front_ends_share_a_worker_and_avoid_it_while_the_other_holds_it(front, hasty, name):
    with probing(name, worker_port(front), worker_port(hasty), name="shared") as shared:
        for server in (front, hasty):
            wait_instances(server, name, 1)
            assert by(server.http.start(name, probe_body())) == "shared"
        held = hold(hasty, name, shared, "held")
        with probing(name, front, name="spare"):
            wait_instances(front, name, 2)
            # Until its `Busy` arrives, a request may be sent to wait there.
            impatient = probe_body(deadline_ms=200)
            wait_for(lambda: all(front.http.infer(name, impatient).status == 200 for _ in range(5)))
        wait_instances(front, name, 1)
        waiting = front.http.start(name, probe_body())
        held.hang_up()
        assert by(waiting) == "shared"
    assert shared.cancelled == ["held"]


def test_one_instance_of_a_sequence_model_serves_one_front_end_at_a_time(front, hasty, name):
    body = probe_body(sequence_id=1, sequence_start=True, sequence_end=True)
    with Network(front.ports["workers"]) as first, Network(hasty.ports["workers"]) as second:
        second.cut()
        with probing(name, first.address, second.address, config=ModelConfig(sequence_batching={})):
            wait_instances(front, name, 1)
            second.mend()
            wait_for(lambda: "sequences for other front ends" in hasty.http.infer(name, body).error)
            assert front.http.infer(name, body).data() == [1]
            first.break_all()
            wait_instances(hasty, name, 1)
            assert hasty.http.infer(name, body).data() == [1]
