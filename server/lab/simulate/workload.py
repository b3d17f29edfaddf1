"""Draws the workload from a seed: who arrives when, how long they wait, and how long calls take.

Each draw is keyed by its request and not by its order, so every policy meets the same workload.
"""

import heapq
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import count
from typing import NamedTuple

from tercet.scheduler.tensors import Tensor
from tercet.server.lab.simulate.distributions import draw, stream
from tercet.server.lab.simulate.scenario import Callers, Error, Hang, Model, Slowdown
from tercet.server.lab.simulate.setup import Setup

MAX_REQUESTS = 1_000_000
MAX_RESPONSES = 10_000_000


class Arrival(NamedTuple):
    time: float
    id: str  # This is the group's index, and the caller's number in it.
    timeout: float
    callers: Callers
    deadline: float = math.inf  # A log's caller sends this, whatever the policy and its patience.
    cached: bool = False  # The response cache answered it, in a log.
    overhead: float = 0  # A log's server took this long itself. It has been taken off the timeout.


class Demand(NamedTuple):
    """The work that one response takes."""

    seconds: float
    heeds: str
    fails: bool
    size: int
    lag: float = 0  # It takes this long to stop, once it heeds a cancel.


class Workload:
    def __init__(self, setup: Setup, seed: int, load: float) -> None:
        self.duration = setup.scenario.duration_s
        self._scenario = setup.scenario
        self._seed = seed
        self._load = load
        self._calls: Counter[tuple[str, str]] = Counter()

    def arrivals(self) -> Iterator[Arrival]:
        return heapq.merge(*map(self._arrivals_of, range(len(self._scenario.callers))))

    def service(self, model: Model, request_id: str) -> "Service":
        """Draw the request's next call of this model. A step after a stream has several."""
        self._calls[model.name, request_id] += 1
        key = (model.name, request_id, self._calls[model.name, request_id])
        faults = [fault for fault in self._scenario.faults if fault.model == model.name]
        return Service(model, faults, self._seed, key)

    def batch_seconds(self, model: Model, demands: Sequence[Demand]) -> float:
        extra = (len(demands) - 1) * model.per_item_ms / 1000
        return max(demand.seconds for demand in demands) + extra

    def _arrivals_of(self, index: int) -> Iterator[Arrival]:
        callers = self._scenario.callers[index]
        gaps, waits = stream(self._seed, "arrivals", index), stream(self._seed, "patience", index)
        end = min(callers.until_s, self._scenario.duration_s)
        # This counts mean gaps, so a higher load has the same callers closer together.
        position = 0.0
        for number in count():
            position = number if callers.arrivals == "even" else position + gaps.expovariate(1)
            time = round(callers.from_s + position / (callers.rate * self._load), 6)
            if time >= end:
                return
            timeout = math.inf if callers.patience_ms is None else draw(callers.patience_ms, waits)
            yield Arrival(time, f"{index}.{number}", timeout, callers)


class Service:
    def __init__(self, model: Model, faults: Collection[object], seed: int, key: object) -> None:
        self.calls: Sequence[Sequence[str]] = [[callee] for callee in model.calls]
        self.responses = model.responses or 0
        self._model = model
        self._faults = faults
        self._times = stream(seed, "service", key)
        # Faults have their own generator, so that adding one leaves the service times unchanged.
        self._fault_draws = stream(seed, "faults", key) if faults else self._times

    def next(self, now: float) -> Demand:
        seconds, heeds, fails = draw(self._model.service_ms, self._times), self._model.heeds, False
        factor = 1.0
        for fault in self._faults:
            # Each draws whether or not it is active, since `now` depends on the policy.
            if isinstance(fault, Error):
                fails |= self._fault_draws.random() < fault.share and fault.covers(now)
            elif isinstance(fault, Hang):
                length = draw(fault.for_ms, self._fault_draws)
                if self._fault_draws.random() < fault.share and fault.covers(now):
                    seconds, heeds = length, fault.heeds
            elif isinstance(fault, Slowdown) and fault.covers(now):
                factor *= fault.factor
        return Demand(seconds * factor, heeds, fails, self._model.output_bytes)

    def end(self, now: float) -> Demand | None:
        """The work that follows a stream's last response. A scenario has none."""
        return None


def blobs(names: Collection[str], size: int) -> list[Tensor]:
    """Make tensors of `size` bytes in all. Tensors of one size share their memory."""
    data = _zeros(size // len(names))
    return [Tensor(name, "UINT8", (1, len(data)), data) for name in names]


_zeros = lru_cache(256)(bytes)


def check_size(setup: Setup, load: float) -> None:
    """Refuse a run that would take hours. Raises `LoadError`."""
    lengths: dict[str, int] = {}  # One call of each model gives this many responses.
    totals: dict[str, int] = {}  # This adds the responses of its steps and callees.
    for name, spec in setup.specs.items():
        totals[name] = 1 if spec.steps else setup.models[name].responses or 1
        length = totals[name]
        if not spec.steps:
            totals[name] += sum(totals[callee] for callee in setup.models[name].calls)
        written: dict[str, int] = {}
        for step in spec.steps:
            calls = min(written.get(tensor, 1) for tensor in step.inputs.values())
            written |= dict.fromkeys(step.outputs.values(), calls * lengths[step.model])
            totals[name] += calls * totals[step.model]
        lengths[name] = max(written.values(), default=length)

    requests = responses = 0
    for index, callers in enumerate(setup.scenario.callers):
        seconds = min(callers.until_s, setup.scenario.duration_s) - callers.from_s
        expected = math.ceil(load * callers.rate * seconds) * callers.sequence_length
        requests += expected
        responses += expected * totals[callers.model]
        if requests > MAX_REQUESTS:
            message = f"a run may have {MAX_REQUESTS:,} requests; this one would have {requests:,}"
        elif responses > MAX_RESPONSES:
            message = f"a run may have {MAX_RESPONSES:,} responses, those of steps included"
        else:
            continue
        hint = "lower `rate`, `duration_s`, `responses` or --load"
        raise setup.source.error(message, "callers", index, "rate", hint=hint)
