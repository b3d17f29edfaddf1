"""The cancellation contract, over generated ensembles, arrivals, cancels and crashes."""

from collections import Counter

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from trio.testing import MockClock

from tercet.scheduler.graph import GraphError
from tercet.scheduler.spec import Batching
from tercet.scheduler.statistics import Cause
from tests.support.sim import open_world, text_of

# All times fall on one grid, so that cancels often meet starts and ends in the same instant.
TIMES = st.integers(0, 12).map(lambda halves: halves / 2)
UNARY = st.fixed_dictionaries(
    {
        "seconds": st.sampled_from([0, 0.5, 1]),
        "instances": st.integers(1, 2),
        "cancel_grace": st.sampled_from([None, 0.5]),
        "batching": st.none()
        | st.builds(Batching, delay=st.sampled_from([0, 0.5]), preserve_ordering=st.booleans()),
    }
).map(lambda fields: fields | {"max_batch_size": 3 if fields["batching"] else 0})
STREAMING = st.fixed_dictionaries(
    {
        "seconds": st.sampled_from([0, 0.5]),
        "instances": st.integers(1, 2),
        "concurrency": st.integers(1, 2),
        "blocking": st.booleans(),
        "decoupled": st.just(True),
    }
).filter(lambda fields: fields["concurrency"] == 1 or not fields["blocking"])


@st.composite
def ensembles(draw, models):
    count = draw(st.integers(1, 3))
    steps, tensors = [], ["x"]
    for index in range(count):
        sources = draw(st.lists(st.sampled_from(tensors), min_size=1, max_size=2))
        tensors.append("y" if index == count - 1 else f"t{index}")
        model = draw(st.sampled_from(models))
        steps.append((model, tuple(sources[:1] if model == "e" else sources), tensors[-1]))
    return steps, draw(st.sampled_from([0, 1, 2]))


@st.composite
def repositories(draw):
    models = {"a": draw(UNARY), "b": draw(UNARY | STREAMING), "c": draw(UNARY | STREAMING)}
    return models, {"e": draw(ensembles([*models])), "f": draw(ensembles([*models, "e", "e"]))}


def build(world, repository):
    """Return a function that gives the responses that a model owes to an input."""
    models, graphs = repository
    for name, fields in models.items():
        world.add_model(name, **fields)
    for name, (steps, limit) in graphs.items():
        try:
            world.add_ensemble(name, *steps, limit=limit)
        except GraphError as error:
            assert "different decoupled models" in str(error) or "depends on 'e'" in str(error)  # noqa: PT017

    def expected(name, inputs, count):
        if name in models:
            text = "&".join(inputs) + f">{name}"
            return [f"{text}{n}" for n in range(count)] if "decoupled" in models[name] else [text]
        streams = {"x": inputs[:1]}
        for model, sources, target in graphs[name][0]:
            joined = zip(*(streams[source] for source in sources), strict=False)
            streams[target] = [text for pair in joined for text in expected(model, pair, count)]
        return streams["y"]

    return expected


CALLERS = st.fixed_dictionaries(
    {
        "model": st.sampled_from("abceefff"),
        "arrives": TIMES,
        "leaves": st.none() | TIMES,
        "turns": st.integers(0, 4),  # Scheduler turns between that instant and the leaving.
        "count": st.sampled_from([0, 1, 2, 7]),
        "trouble": st.sampled_from(
            [{}, {}, {}, {"a.fail": 1}, {"b.fail": 1}, {"a.deaf": 1}, {"a.deaf": 2, "a.seconds": 3}]
        ),
        "deadline": st.none() | TIMES,
    }
)


@given(
    repositories(),
    st.lists(CALLERS, min_size=1, max_size=6),
    st.lists(st.tuples(TIMES, st.sampled_from("abc")), max_size=1),
)
def test_the_contract_holds(repository, callers, crashes):
    async def call(world, expected, name, caller):
        await trio.sleep(caller["arrives"])
        parameters = caller["trouble"] | {f"{model}.count": caller["count"] for model in "bc"}
        if caller["deadline"] is not None:
            parameters["deadline_ms"] = caller["deadline"] * 1000
        if not world.engine.versions(caller["model"]):
            return
        admitted[caller["model"]] += 1
        responses = []
        with world.call(caller["model"], name, parameters) as call:
            with trio.move_on_after(
                9_000 if caller["leaves"] is None else caller["leaves"]
            ) as wait:
                async for response in call:
                    responses.append(response)
            assert caller["leaves"] is not None or not wait.cancelled_caught, "it hangs"
            for _ in range(caller["turns"]):
                await trio.lowlevel.checkpoint()
        world.note("left", "", name)

        # Isolation: whatever others do, these are its own results, in order.
        owed = expected(caller["model"], [name], caller["count"])
        found = [text_of(response) for response in responses if response.outputs]
        assert found == owed[: len(found)]
        if not wait.cancelled_caught:
            assert [response.final for response in responses].count(True) == 1
            assert (call.cause is Cause.DONE) == (responses[-1].error is None)
            assert call.cause is not Cause.DONE or found == owed
        if caller["deadline"] is not None:
            assert trio.current_time() <= caller["arrives"] + caller["deadline"]
        elif caller["leaves"] is None and not crashes and "fail" not in str(caller["trouble"]):
            assert call.cause is Cause.DONE, responses[-1].error

    async def crash(world, time, model):
        await trio.sleep(time + 0.25)
        world.instances[model, 0].terminate()

    async def main():
        async with open_world() as world:
            expected = build(world, repository)
            async with trio.open_nursery() as nursery:
                for number, caller in enumerate(callers):
                    nursery.start_soon(call, world, expected, f"r{number}", caller)
                for time, model in crashes:
                    nursery.start_soon(crash, world, time, model)
            await world.assert_clean()
            assert_no_late_start(world.log)
            if admitted["f"]:  # Nothing but callers calls this one.
                assert world.engine.model("f").tally.outcomes.total() == admitted["f"]

    admitted = Counter()
    trio.run(main, clock=MockClock(autojump_threshold=0))


def assert_no_late_start(log):
    left = set()
    for event in log:
        assert not (event.kind in ("submit", "start") and event.request in left), event
        if event.kind == "left":
            left.add(event.request)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_cancel_at_every_turn_of_the_scheduler(streaming):
    async def cancel_after(turns):
        async with open_world() as world:
            world.add_model("a", 0, decoupled=streaming)
            world.add_model("b", 0, max_batch_size=2, batching=Batching())
            world.add_ensemble(
                "e", ("b", "x", "t"), ("b", "x", "u"), ("b", ("t", "u"), "y"), limit=1
            )
            world.add_ensemble("f", ("a", "x", "t"), ("e", "t", "y"), limit=1)
            with world.call("f", "r", {"a.count": 1}) as call:
                other = world.call("f", "s", {"a.count": 1})
                for _ in range(turns):
                    await trio.lowlevel.checkpoint()
                finished = call.cause is not None or call.full
            world.note("left", "", "r")
            x = "s>a0" if streaming else "s>a"
            assert [text_of(r) async for r in other if not r.empty] == [f"{x}>b&{x}>b>b"]
            await world.assert_clean()
            assert_no_late_start(world.log)
            return finished

    turns = 0
    while not trio.run(cancel_after, turns, clock=MockClock(autojump_threshold=0)):
        turns += 1
    assert turns > 10
