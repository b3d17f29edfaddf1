"""Work that a cancel policy keeps going: what the policy sees, its timer, and what ends it."""

import gc
import math
import weakref

import pytest
import trio

from tercet import AskAgain, Moment
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.statistics import Cause
from tercet.server.settings.policies import Never, Order, Policy
from tests.support.sim import open_world


class Asked:
    """A policy that notes each question."""

    def __init__(self, answer):
        self.answer, self.moments, self.views = answer, [], []

    def stops(self, moment, request, now):
        self.moments.append((moment, round(now, 6)))
        self.views.append(request)
        return self.answer(moment, request, now)


async def leave_after(seconds, world, *arguments, **options):
    """Call as a port does, in the caller's own task."""
    call = world.call(*arguments, in_callers_task=True, **options)
    with trio.move_on_after(seconds), call:
        await call.result()
    return call


async def test_a_policy_is_asked_again_at_the_time_that_it_names(autojump_clock):
    await trio.sleep(100)  # A policy's times count from the engine's start, and not from Trio's.
    policy = Asked(lambda m, request, _: m is Moment.TIMER or AskAgain(request.left_at + 0.05))
    async with open_world(cancel_policy=policy) as world:
        world.add_model("m", 5)
        await trio.sleep(1)
        await leave_after(2, world, "m", "abc", {"priority": 7}, deadline=110)
        await world.assert_clean()
    assert policy.moments == [(Moment.LEFT, 3), (Moment.TIMER, 3.05)]
    assert world.times("end") == [103.05]
    view, again = policy.views
    assert view is again
    assert (view.model, view.size, view.batch_size, view.priority) == ("m", 3, 1, 7)
    assert (view.admitted_at, view.started_at, view.left_at, view.deadline) == (1, 1, 3, 10)
    with pytest.raises(AttributeError):
        view.deadline = 0


@pytest.mark.parametrize(
    ("at_next_step", "stopped"), [(False, 2.5), (AskAgain(1.5), 1.5), (AskAgain(math.inf), 6)]
)
async def test_a_later_answer_keeps_or_moves_the_timer(autojump_clock, at_next_step, stopped):
    answers = {Moment.LEFT: AskAgain(2.5), Moment.NEXT_STEP: at_next_step, Moment.TIMER: True}
    async with open_world(cancel_policy=Asked(lambda m, *_: answers.get(m, False))) as world:
        world.add_model("a", 1)
        world.add_model("b", 5)
        world.add_ensemble("e", ("a", "x", "t"), ("b", "t", "y"))
        await leave_after(0.5, world, "e", "r")
        await world.assert_clean()
    assert world.times("end") == [1, stopped]


async def test_a_policy_that_names_the_past_does_not_spin(autojump_clock):
    async with open_world(cancel_policy=(policy := Asked(lambda *_: AskAgain(0)))) as world:
        world.add_model("m", 0.1005)
        await leave_after(0.09, world, "m", "r")
        await world.assert_clean()
    assert len(policy.moments) == 11


@pytest.mark.parametrize("ending", ["deadline", "drain", "reload", "unload"])
async def test_deserted_work_is_ended_whatever_the_policy_says(autojump_clock, ending):
    async with open_world(cancel_policy=Never()) as world:
        model = world.add_model("m", 100)
        deadline = 3 if ending == "deadline" else math.inf
        call = await leave_after(1, world, "m", "r", deadline=deadline)
        await trio.sleep(2)
        if ending == "drain":
            world.engine.end_cancel_policy()
        elif ending == "reload":
            world.reload("m")
        elif ending == "unload":
            world.engine.retire(model)
        await world.assert_clean()
    assert world.times("end") == [3]
    assert call.cause is (Cause.DEADLINE if ending == "deadline" else Cause.CLIENT_LEFT)


@pytest.mark.parametrize("ending", ["drain", "unload"])
async def test_a_caller_who_leaves_during_a_drain_is_cancelled_at_once(autojump_clock, ending):
    async with open_world(cancel_policy=Never()) as world:
        model = world.add_model("m", 100)
        with world.call("m", "r"):
            world.engine.end_cancel_policy() if ending == "drain" else world.engine.retire(model)
            await trio.sleep(2)
        await world.assert_clean()
    assert world.times("end") == [2]


async def test_deserted_requests_count_against_the_limits_and_keep_no_responses(autojump_clock):
    async with open_world({"max_requests": 2}, cancel_policy=Never()) as world:
        world.add_model("m", 1, decoupled=True)
        calls = [await leave_after(0.1, world, "m", name, {"m.count": 500}) for name in "ab"]
        with pytest.raises(InferenceError, match="--max-requests"):
            world.call("m", "c")
        await trio.sleep(400)
        assert not calls[0].responses.unread
        await world.assert_clean()
    assert len(world.seen("sent")) == 1000


async def test_a_view_that_is_kept_does_not_keep_its_request(autojump_clock):
    async with open_world(cancel_policy=(policy := Asked(lambda *_: AskAgain(1e6)))) as world:
        world.add_model("m", 2)
        call = weakref.ref(await leave_after(1, world, "m", "r"))
        await world.assert_clean()
        gc.collect()
        assert (call(), policy.views[0].model) == (None, "m")


@pytest.mark.parametrize(
    "fault", [lambda: 1 / 0, lambda: exit(1), lambda: "yes", lambda: AskAgain(math.nan)]
)
async def test_a_policy_that_fails_cancels_only_that_request(autojump_clock, fault):
    errors, policy = [], Asked(lambda _, request, now: request.size == 3 and fault())
    async with open_world(cancel_policy=Policy("P", lambda: policy).start(errors.append)) as world:
        world.add_model("m", 5, concurrency=3)
        stays = world.call("m", "stays")
        calls = [await leave_after(1, world, "m", name) for name in ("bad", "good")]
        await stays.result()
        await world.assert_clean()
    assert ([call.cause for call in calls], len(errors)) == ([Cause.CLIENT_LEFT, Cause.DONE], 1)


class KeepsViews:
    """It gives views that it kept from an earlier call, deserted ones last and then by size."""

    def __init__(self):
        self.kept = {}

    def arrange(self, waiting, now):
        self.kept |= dict.fromkeys(waiting)
        kept = [request for request in self.kept if request in waiting]
        return sorted(kept, key=lambda request: (request.left_at is not None, request.size))


class Fails:
    def arrange(self, waiting, now):
        raise RuntimeError


@pytest.mark.parametrize(("order", "served"), [(KeepsViews, "aa bbb c"), (Fails, "c bbb aa")])
async def test_a_users_order(autojump_clock, order, served):
    started = Order("O", order).start(lambda error: None)
    async with open_world(cancel_policy=Never(), queue_order=started) as world:
        world.add_model("m")
        await trio.sleep(1)
        calls = [world.call("m", name) for name in ("first", "c", "bbb", "aa")]
        calls[1].leave()
        await world.assert_clean()
    assert world.seen("start") == ["first", *served.split()]
