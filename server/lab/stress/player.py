"""Plays scenarios against the server, and checks all that comes back."""

import math
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

import trio

from tercet.server.client.answers import Answer, Broken, Malformed, Refused
from tercet.server.lab.stress.checks import (
    Fault,
    Kind,
    Outcome,
    array_of,
    check_answer,
    classify_refusal,
)
from tercet.server.lab.stress.client import Attempt, Client, Target
from tercet.server.lab.stress.metrics import MetricsClient, MetricsUnavailable
from tercet.server.lab.stress.scenario import LEAVING, SLOW_READS, Behavior, Caller, Scenario
from tercet.server.lab.values import Values

_MAX_RESPONSES = 1000  # A stream may be endless, so after these its reader leaves.
_MAX_KEPT = 1 << 22  # An answer with more elements than this is not kept to be judged.
_POLL = 0.01


class Heard(NamedTuple):
    """A whole answer. A request that was rejected has no values."""

    caller: Caller
    values: Values
    is_after: bool = False  # It was sent alone, after the scenario.


class Player:
    """Plays scenarios and counts their outcomes. Each method may run in a different Trio run."""

    def __init__(self, client: Client, target: Target, timeout: float, canary: Caller) -> None:
        self.target = target
        self.timeout = timeout
        self.canary = canary  # This is the plainest request, which a healthy server answers.
        self.outcomes: Counter[Outcome] = Counter()
        self.elements = 0  # All the responses so far had this many.
        self.longest_wait = 0.0
        self.last_rejection = ""
        self.metrics: MetricsClient | None = None
        self.no_metrics = ""  # This says why `metrics` is None.
        self.on_progress: Callable[[], None] = lambda: None
        self._client = client
        self._prefix = f"stress-{secrets.token_hex(3)}-"
        self._numbers = count(1)
        self._restarts = math.inf  # This is infinite until the count is first read.

    @contextmanager
    def with_timeout(self, timeout: float | None) -> Iterator[None]:
        whole, self.timeout = self.timeout, timeout or self.timeout
        try:
            yield
        finally:
            self.timeout = whole

    async def play(
        self, scenario: Scenario, end: float, probes: Sequence[Caller], heard: list[Heard]
    ) -> Fault | None:
        """Play and check a scenario. After `end`, its callers leave at the next response."""
        if fault := await self.call(scenario, end, heard):
            return fault
        leaves = any(caller.behavior in LEAVING for caller in scenario)
        if not leaves and len(scenario) == 1:
            return None
        # What a hang-up breaks shows only afterwards. This also lets abandoned work drain.
        if leaves and (fault := await self._check_released()):
            return fault
        for probe in probes or [self.canary]:
            after: list[Heard] = []
            if fault := await self.call((probe,), end, after):
                detail = f"{fault.detail} (for a plain request, after this scenario)"
                return Fault(fault.kind, detail)
            heard += (each._replace(is_after=True) for each in after)
        return await self.check_restarts() if leaves else None

    async def is_healthy(self) -> bool:
        fault = await self.call((self.canary,)) or await self._check_released()
        await self.check_restarts()  # The next scenario must not be blamed for earlier restarts.
        return fault is None

    async def finish(self) -> Fault | None:
        return await self._check_released() or await self.check_restarts()

    async def check_restarts(self) -> Fault | None:
        """Report a crash if a model's process was replaced, which its callers may not see."""
        before = self._restarts
        try:
            if self.metrics is not None:
                self._restarts = await self.metrics.restarts(self.target.never_killed)
        except MetricsUnavailable as error:
            self.metrics, self.no_metrics = None, str(error)
        if self._restarts > before:
            detail = "a model's process died and was replaced; see the server's log"
            return Fault(Kind.CRASH, detail)
        return None

    async def call(
        self, scenario: Scenario, end: float = math.inf, heard: list[Heard] | None = None
    ) -> Fault | None:
        """Run the callers in order, with none of the checks that `play` makes afterwards."""
        faults: list[Fault] = []
        keep = ([] if heard is None else heard).append
        silence = trio.CancelScope(relative_deadline=self.timeout)

        def on_activity() -> None:
            # Callers wait behind one another, so only silence towards all of them is a hang.
            waited = self.timeout - (silence.deadline - trio.current_time())
            self.longest_wait = max(self.longest_wait, waited)
            silence.deadline = trio.current_time() + self.timeout
            if trio.current_time() >= end:
                nursery.cancel_scope.cancel()

        async def run(caller: Caller, sent: trio.Event) -> None:
            try:
                self.outcomes[await self._run_caller(caller, sent, on_activity, keep)] += 1
            except Fault as fault:
                faults.append(fault)
                nursery.cancel_scope.cancel()
            sent.set()

        async def tick() -> None:
            while True:
                self.on_progress()
                await trio.sleep(0.2)

        async with trio.open_nursery() as ticker:
            ticker.start_soon(tick)
            with silence:
                async with trio.open_nursery() as nursery:
                    for caller in scenario:
                        nursery.start_soon(run, caller, sent := trio.Event())
                        await sent.wait()
            ticker.cancel_scope.cancel()
        if silence.cancelled_caught:
            faults.append(Fault(Kind.HANG, f"no response for {self.timeout:g} s (--timeout)"))
        return faults[0] if faults else None

    async def _run_caller(
        self,
        caller: Caller,
        sent: trio.Event,
        on_activity: Callable[[], None],
        keep: Callable[[Heard], None],
    ) -> Outcome:
        number = next(self._numbers)
        request_id, responses = f"{self._prefix}{number}", 0
        values: Values = {}
        elements = 0
        pauses = [caller.ms / 1000] * SLOW_READS if caller.behavior is Behavior.READ_SLOWLY else []
        scope, patience = trio.CancelScope(), math.inf
        if caller.behavior is Behavior.HANG_UP:
            patience = caller.ms / 1000
        elif caller.behavior is Behavior.DEADLINE and not self.target.is_tercet:
            # Over HTTP only Tercet can be told of it. Over gRPC the deadline comes first.
            patience = 2 * caller.ms / 1000

        def on_answer(answer: Answer) -> None:
            nonlocal responses, elements
            check_answer(self.target, caller, request_id, answer)
            responses += 1
            size = sum(math.prod(o.shape or [len(o.data)]) for o in answer.outputs)
            self.elements, elements = self.elements + size, elements + size
            for output in answer.outputs if elements <= _MAX_KEPT else ():
                values.setdefault(output.name, []).append(array_of(self.target, output))
            on_activity()
            if responses == _MAX_RESPONSES:
                scope.cancel()

        async def before_read() -> None:
            if not sent.is_set():  # Time counts from here, so that a replay hangs up as late.
                scope.relative_deadline = patience
                sent.set()
            await trio.sleep(pauses.pop() if pauses else 0)

        attempt = Attempt(caller, request_id, on_answer, before_read)
        if self.target.sequences:  # Each request is a whole sequence.
            sequence = 1 + secrets.randbits(31)
            attempt.parameters.update(sequence_id=sequence, sequence_start=True, sequence_end=True)
        try:
            with scope:
                await self._client.infer(self.target, attempt)
        except Broken as error:
            raise Fault(Kind.CONNECTION, str(error)) from None
        except Malformed as error:
            raise Fault(Kind.MALFORMED, str(error)) from None
        except Refused as refusal:
            outcome = classify_refusal(refusal, caller, begun=responses > 0)
            if outcome is not Outcome.EXPIRED:
                self.last_rejection = str(refusal)
                on_activity()
            if outcome is Outcome.REJECTED:
                keep(Heard(caller, {}))
            return outcome
        except trio.Cancelled:
            self.outcomes[Outcome.VERIFIED if responses else Outcome.LEFT] += 1
            raise
        if scope.cancelled_caught and responses < _MAX_RESPONSES:
            return Outcome.EXPIRED if caller.behavior is Behavior.DEADLINE else Outcome.LEFT
        if responses:
            if elements <= _MAX_KEPT:
                keep(Heard(caller, values))
            return Outcome.VERIFIED
        if caller.behavior is Behavior.CUT_OFF:
            return Outcome.LEFT
        on_activity()
        return Outcome.EMPTY

    async def _check_released(self) -> Fault | None:
        if self.metrics is None:
            return None
        fewest, end = math.inf, math.inf
        try:
            while alive := await self.metrics.alive(self._prefix):
                if len(alive) < fewest:
                    fewest, end = len(alive), trio.current_time() + self.timeout
                elif trio.current_time() > end:
                    detail = f"not released {self.timeout:g} s after its caller left (--timeout)"
                    return Fault(Kind.LEFT_ALIVE, f"request {alive[0]} is {detail}")
                self.on_progress()
                await trio.sleep(_POLL)
        except MetricsUnavailable as error:
            self.metrics, self.no_metrics = None, str(error)
        return None
