"""A Hypothesis state machine over the real engine.

Its state is the script so far. After each step the script is played from the start, which gives
the same history again, and then run out. So each state is checked not only for what has happened
but for whether all can still finish, which a look at a running engine could not tell.
"""

import math

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.faults.repositories import REPOSITORIES, TICK
from tests.faults.stage import Setting, play

STEPS = 10

_TROUBLES = [
    {},
    {},
    {"a.deaf": 2, "a.seconds": 12 * TICK},
    {"b.deaf": 2, "b.seconds": 2 * TICK},
    {"a.fail": 1},
    {"b.fail": 1},
    {"a.deaf": 1, "a.seconds": 12 * TICK},
]
_CALLS = [
    {"a.calls": "b"},
    {"a.calls": "b", "b.seconds": 4 * TICK},
    {"a.calls": "b", "b.seconds": 4 * TICK, "a.forgets": 1},
    {"a.calls": "b", "b.calls": "c", "c.fail": 1},
    {"a.calls": "a"},
    {"a.calls": "e"},
    {"b.calls": "a"},
    {"c.calls": "b"},
    {"a.cleans": "b"},
    {"a.cleans": "e", "a.calls": "b"},
]
_DEADLINES = st.sampled_from([None, None, None, 1, 1, 0, 2, 4])
_COUNTS = st.sampled_from([1, 0, 2, 20, 20, 20])
_REQUESTS = st.tuples(
    st.just("submit"), st.sampled_from("aefabeffc"), _COUNTS, st.sampled_from(_TROUBLES), _DEADLINES
)
_PARENTS = st.tuples(
    st.just("submit"),
    st.sampled_from("aaaefb"),
    _COUNTS,
    st.sampled_from(_CALLS),
    st.none() | _DEADLINES,
)
_CONVERSATIONS = st.tuples(
    st.just("converse"),
    st.sampled_from("sg"),
    st.sampled_from([1, 1, 2]),
    st.sampled_from([("S", ""), ("",), ("S",), ("S", "", "E"), ("E",), ("SE",)]),
    st.sampled_from(
        [{}, {}, {"a.seconds": 3 * TICK}, {"s.deaf": 2, "s.seconds": 3 * TICK}, {"a.fail": 1}]
    ),
    st.none() | _DEADLINES,
)
# Each script keeps to a theme, since ten steps of everything would seldom meet each other.
_THEMES = {
    "streams": _REQUESTS,
    "calls": _PARENTS,
    "sequences": _CONVERSATIONS,
    "everything": _REQUESTS | _PARENTS | _CONVERSATIONS,
}
_MODELS = st.sampled_from("abc")
# Long streams through both ensembles at once, so that two requests may wait for each other.
_RIVALS = st.permutations([("submit", model, 20, {}, None) for model in "ef"])
_CALLERS = st.integers(0, 5)
# Now, or in the midst of whatever the next steps set going. With None, once all that can has begun.
_CHECKPOINTS = st.sampled_from(range(60)) | st.none()


class Scheduler(RuleBasedStateMachine):
    themes = tuple(_THEMES)

    def __init__(self):
        super().__init__()
        self.script = []

    @initialize(
        repository=REPOSITORIES,
        seed=st.integers(0, 255),
        max_requests=st.sampled_from([100, 100, 2]),
        adaptive=st.booleans(),
        in_callers_task=st.booleans(),
        data=st.data(),
    )
    def open(self, data, **setting):
        self.setting = Setting(**setting)
        self.theme = data.draw(st.sampled_from(self.themes))
        requests = st.lists(_THEMES[self.theme], min_size=1, max_size=4)
        self.script += data.draw(requests | _RIVALS if self.theme == "streams" else requests)

    @rule(data=st.data())
    def submit(self, data):
        self.script.append(data.draw(_THEMES[self.theme]))

    @rule(caller=_CALLERS, count=st.sampled_from([math.inf, 1, 3]))
    def read(self, caller, count):
        self.script.append(("read", caller, count))

    @rule(caller=_CALLERS)
    def stall(self, caller):
        self.script.append(("stall", caller))

    @rule(caller=_CALLERS, after=_CHECKPOINTS)
    def cancel(self, caller, after):
        self._add(after, "cancel", caller)

    @rule(ticks=st.integers(0, 4))
    def wait(self, ticks):
        self.script.append(("wait", ticks))

    @precondition(lambda self: any(s[0] in ("submit", "converse") and s[-1] for s in self.script))
    @rule()
    def reach_deadline(self):
        self.script.append(("reach_deadline",))

    @rule(model=_MODELS, after=_CHECKPOINTS)
    def crash(self, model, after):
        self._add(after, "crash", self._in_theme(model))

    @precondition(lambda self: self.theme != "streams")
    @rule(model=st.sampled_from("abceg"), after=_CHECKPOINTS)
    def reload(self, model, after):
        self._add(after, "reload", self._in_theme(model))

    @precondition(lambda self: self.theme != "streams")
    @rule(move=st.sampled_from(["leave", "partition", "join"]), model=_MODELS, after=_CHECKPOINTS)
    def move_worker(self, move, model, after):
        self._add(after, move, self._in_theme(model))

    # Little can happen after it, so it comes late, and once.
    @precondition(lambda self: len(self.script) > 5 and "shut_down" not in str(self.script))
    @rule(after=_CHECKPOINTS)
    def shut_down(self, after):
        self._add(after, "shut_down")

    @invariant()
    def the_contract_holds(self):
        play(self.setting, self.script)

    def _in_theme(self, model):
        """The model with sequences takes the place of others, where a script has sequences."""
        return "s" if model in {"sequences": "bc", "everything": "c"}.get(self.theme, "") else model

    def _add(self, after, *step):
        if after is None:
            self.script.append(("settle",))
        self.script.append(("after", after, *step) if after else step)
