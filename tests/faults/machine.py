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
_REQUESTS = st.tuples(
    st.sampled_from("aefabeffc"),
    st.sampled_from([1, 0, 2, 20, 20, 20]),
    st.sampled_from(_TROUBLES),
    st.sampled_from([None, None, None, 1, 1, 0, 2, 4]),
)
# Long streams through both ensembles at once, so that two requests may wait for each other.
_RIVALS = st.permutations([(model, 20, {}, None) for model in "ef"])
_CALLERS = st.integers(0, 5)
# Now, or in the midst of whatever the next steps set going.
_CHECKPOINTS = st.sampled_from(range(60))


class Scheduler(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.script = []

    @initialize(
        repository=REPOSITORIES,
        seed=st.integers(0, 255),
        max_requests=st.sampled_from([100, 100, 2]),
        adaptive=st.booleans(),
        requests=st.lists(_REQUESTS, min_size=1, max_size=4) | _RIVALS,
    )
    def open(self, requests, **setting):
        self.setting = Setting(**setting)
        self.script += [("submit", *request) for request in requests]

    @rule(request=_REQUESTS)
    def submit(self, request):
        self.script.append(("submit", *request))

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

    @precondition(lambda self: any(s[0] == "submit" and s[-1] for s in self.script))
    @rule()
    def reach_deadline(self):
        self.script.append(("reach_deadline",))

    @rule(model=st.sampled_from("abc"), after=_CHECKPOINTS)
    def crash(self, model, after):
        self._add(after, "crash", model)

    # Little can happen after it, so it comes late, and once.
    @precondition(lambda self: len(self.script) > 5 and "shut_down" not in str(self.script))
    @rule(after=_CHECKPOINTS)
    def shut_down(self, after):
        self._add(after, "shut_down")

    @invariant()
    def the_contract_holds(self):
        play(self.setting, self.script)

    def _add(self, after, *step):
        self.script.append(("after", after, *step) if after else step)
