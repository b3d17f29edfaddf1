"""Generated model repositories, and the results that their models owe."""

from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from hypothesis import strategies as st

from tercet.scheduler.graph import GraphError
from tercet.scheduler.spec import Batching, QueuePolicy, RateLimit, Resource, Sequencing
from tests.support.sim import STATES

# All times are multiples of this, so that cancels often meet starts and ends in the same instant.
TICK = 1 / 16
IDLE = 12 * TICK
_MOST_RESPONSES = 50


class Repository(NamedTuple):
    models: dict  # Each name's arguments to `World.add_model`.
    ensembles: dict  # Each name's steps, and its limit.
    exclusive: str = ""  # The models that share one copy of a resource.

    def add_to(self, world):
        for name, fields in self.models.items():
            limits = (RateLimit({Resource("r", None): 1}),) * fields.get("instances", 1)
            world.add_model(name, rate_limits=limits * (name in self.exclusive), **fields)
        for name, (steps, limit) in self.ensembles.items():
            try:
                world.add_ensemble(name, *steps, limit=limit)
            except GraphError as error:
                if not any(why in str(error) for why in ("different decoupled", "depends on 'e'")):
                    raise

    def owed(self, name, inputs, count, trouble):
        """The responses to these inputs, where each stream has `count`, or 1 for a model."""
        if name in self.models:
            text = "&".join(inputs)
            if (callee := trouble.get(f"{name}.calls")) and not trouble.get(f"{name}.forgets"):
                text = self.owed(callee, [text], 1, trouble | {f"{name}.calls": None})[-1]
            text += f">{name}"
            return [f"{text}{n}" for n in range(count)] if self._depth(name) else [text]
        return self._streams(name, inputs, count, trouble)[0]["y"]

    def joins_unequal_streams(self, name, count):
        return name in self.ensembles and any(
            len(set(lengths)) > 1
            or any(self.joins_unequal_streams(step[0], count) for step in self.ensembles[name][0])
            for lengths in self._streams(name, ["r"], count, {})[1]
        )

    def _streams(self, name, inputs, count, trouble):
        """Each tensor's values, and for each step the lengths of the streams that it joins."""
        values, streams, joins = {"x": inputs[:1]}, set(), []
        for model, sources, target in self.ensembles[name][0]:
            joins.append([len(values[source]) for source in sources if source in streams])
            rounds = range(min(joins[-1], default=1))
            joined = [[values[s][n if s in streams else 0] for s in sources] for n in rounds]
            values[target] = [t for pair in joined for t in self.owed(model, pair, count, trouble)]
            if joins[-1] or self._streams_at_all(model):
                streams.add(target)
        return values, joins

    def _streams_at_all(self, name):
        if name in self.models:
            return "decoupled" in self.models[name]
        return any(self._streams_at_all(step[0]) for step in self.ensembles[name][0])

    def affordable(self, name, count):
        """Streams of streams multiply, so shorten them."""
        while count ** self._depth(name) > _MOST_RESPONSES:
            count -= 1
        return count

    def has_cycle(self, calls):
        """Whether these pairs of caller and callee could make a model wait for itself."""
        graph = TopologicalSorter({n: [s[0] for s in e[0]] for n, e in self.ensembles.items()})
        for caller, callee in calls:
            graph.add(caller, callee)
        for caller, _ in calls:  # It keeps the resource while it waits.
            if caller in self.exclusive:
                return True
        try:
            graph.prepare()
        except CycleError:
            return True
        return False

    @property
    def may_refuse(self):
        batchings = filter(None, (fields.get("batching") for fields in self.models.values()))
        return any(batching.default_policy != QueuePolicy() for batching in batchings)

    def _depth(self, name):
        if name in self.models:
            return int("decoupled" in self.models[name])
        depths = {"x": 0}
        for model, sources, target in self.ensembles[name][0]:
            depths[target] = self._depth(model) + max(depths[source] for source in sources)
        return max(depths.values())


def _some(**fields):
    """Leave out what is false, so that a shrunk example shows only what matters."""
    return st.fixed_dictionaries(fields).map(
        lambda drawn: {name: value for name, value in drawn.items() if value or name == "seconds"}
    )


_POLICIES = [*[QueuePolicy()] * 4, QueuePolicy(max_size=1), QueuePolicy(timeout=TICK)]
_UNARY = _some(
    seconds=st.sampled_from([TICK, 0, 2 * TICK]),
    instances=st.sampled_from([None, 2]),
    cancel_grace=st.sampled_from([None, TICK, TICK]),
    retry=st.booleans(),
    blocking=st.booleans(),
    batching=st.none()
    | st.builds(
        Batching,
        delay=st.sampled_from([0, TICK]),
        preserve_ordering=st.booleans(),
        default_policy=st.sampled_from(_POLICIES),
    ),
).map(lambda fields: fields | ({"max_batch_size": 3} if "batching" in fields else {}))
_STREAMING = _some(
    seconds=st.sampled_from([0, TICK]),
    decoupled=st.just(True),
    instances=st.sampled_from([None, 2]),
    concurrency=st.sampled_from([None, 2]),
    blocking=st.booleans(),
).filter(lambda fields: not ("concurrency" in fields and "blocking" in fields))
_BLOCKING = _some(
    seconds=st.sampled_from([0, TICK]), decoupled=st.just(True), blocking=st.just(True)
)
_STATEFUL = _some(
    seconds=st.sampled_from([TICK, 0]),
    instances=st.sampled_from([None, 2]),
    concurrency=st.sampled_from([None, 2]),
    max_batch_size=st.just(2),
    sequencing=st.builds(
        Sequencing,
        slots=st.sampled_from([1, 2]),
        idle=st.just(IDLE),
        batching=st.sampled_from(
            [None, Batching(), Batching(delay=TICK), Batching(preserve_ordering=True)]
        ),
        states=st.sampled_from([{}, STATES]),
    ),
)


@st.composite
def _graphs(draw, models):
    """Forks, joins, and steps that feed no output."""
    count = draw(st.integers(1, 3))
    steps, tensors = [], ["x"]
    for index in range(count):
        sources = draw(st.lists(st.sampled_from(tensors), min_size=1, max_size=2))
        tensors.append("y" if index == count - 1 else f"t{index}")
        model = draw(st.sampled_from(models))
        steps.append((model, tuple(sources[:1] if model == "e" else sources), tensors[-1]))
    return steps, draw(st.sampled_from([0, 1, 2]))


def chain(pair):
    """One model into another, under a limit of 1."""
    return [(pair[0], ("x",), "t"), (pair[1], ("t",), "y")], 1


# A step that may fail while a sequence's step is running.
_BESIDE = [("s", ("x",), "y"), ("a", ("x",), "t")], 1


def _chains(models):
    return st.tuples(st.sampled_from(models), st.sampled_from(models)).map(chain)


def _repositories(others, graphs):
    return st.builds(
        Repository,
        st.fixed_dictionaries({"a": _UNARY, "b": others, "c": others, "s": _STATEFUL}),
        st.fixed_dictionaries(
            {
                "e": graphs("bca"),
                "f": graphs("eebca"),
                "g": st.sampled_from([chain("as"), chain("sa"), _BESIDE]),
            }
        ),
        st.sampled_from(["", "", "", "ab", "abcs"]),
    )


# Chance seldom gives all that a deadlock needs, so some repositories are made of nothing else:
# streams that block their only instance, chained and nested under a limit of 1.
REPOSITORIES = _repositories(_UNARY | _STREAMING, _graphs) | _repositories(_BLOCKING, _chains)
