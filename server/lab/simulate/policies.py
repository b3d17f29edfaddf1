"""The cancellation policies and queue orders that are compared, built in or from a user's file."""

import sys
import traceback
from collections.abc import Callable, Iterator, Reversible
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from typing import Any

from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.scheduler.policies import (
    AdaptiveOrder,
    CancelPolicy,
    Moment,
    QueueOrder,
    R,
    RequestView,
)
from tercet.server.lab.simulate.source import suggestion


class Never:
    def stops(self, moment: Moment, request: RequestView, now: float) -> bool:
        return False


class AtBoundaries:
    def stops(self, moment: Moment, request: RequestView, now: float) -> bool:
        return moment is not Moment.LEFT


@dataclass(frozen=True, slots=True)
class Policy:
    name: str
    make: Callable[[], CancelPolicy] | None = None  # None is the engine's own.
    enforces: bool = False
    # The engine acts on a deadline whatever the policy, so a baseline sees only the hang-up.
    sees_deadlines: bool = True


@dataclass(frozen=True, slots=True)
class Order:
    name: str
    make: Callable[[], QueueOrder] | None = None


POLICIES = {
    policy.name: policy
    for policy in (
        Policy("none", Never, sees_deadlines=False),
        Policy("checked", AtBoundaries, sees_deadlines=False),
        Policy("structured"),
        Policy("enforced", enforces=True),
    )
}
ORDERS = {"fifo": Order("fifo"), "adaptive": Order("adaptive", AdaptiveOrder)}


def find_policy(text: str) -> Policy:
    """Find a policy by its built-in name, or load `FILE.py:CLASS`. Raises `LoadError`."""
    return POLICIES.get(text) or Policy(*_load(text, "stops", list(POLICIES)))


def find_order(text: str) -> Order:
    return ORDERS.get(text) or Order(*_load(text, "arrange", list(ORDERS)))


class PluginGuard:
    """Wraps a user's policy and order, which may raise, since the engine's callbacks must not.

    It passes an error to `fail`, and gives the default answer so that the run can unwind.
    """

    def __init__(self, policy: Policy, order: Order, fail: Callable[[Exception], None]) -> None:
        self._names = policy.name, order.name
        self._fail = fail
        self._policy: Any = _make(policy)
        self._order: Any = _make(order)

    def stops(self, moment: Moment, request: RequestView, now: float) -> bool:
        try:
            answer = self._policy.stops(moment, request, now)
            if answer not in (True, False):
                raise TypeError(f"`stops` must return True or False; got {answer!r}")
        except Exception as error:
            self._fail(_plugin_error(self._names[0], error))
            return True
        return bool(answer)

    def arrange(self, waiting: Reversible[R], now: float) -> Iterator[R]:
        """Check the order lazily, because the engine seldom reads more than one batch."""
        given: dict[R, None] = {}
        try:
            for request in self._order.arrange(waiting, now):
                if request in given or request not in waiting:
                    raise ValueError("`arrange` gave a request twice, or one that is not waiting")
                given[request] = None
                yield request
            if any(request not in given for request in waiting):
                raise ValueError("`arrange` must give every waiting request")
        except Exception as error:
            self._fail(_plugin_error(self._names[1], error))
            yield from (request for request in waiting if request not in given)


def _make(choice: Policy | Order) -> object:
    try:
        return choice.make and choice.make()
    except Exception as error:
        raise _plugin_error(choice.name, error) from None


def _load(text: str, method: str, built_in: list[str]) -> tuple[str, Any]:
    file, colon, name = text.rpartition(":")
    if not colon:
        hint = f"{suggestion(text, built_in)} (one of your own is FILE.py:CLASS)"
        raise LoadError(Problem(f"unknown name {text!r}", hint))
    loader = SourceFileLoader(f"tercet_plug_in_{Path(file).stem}", file)
    spec = spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = module_from_spec(spec)
    try:
        loader.exec_module(module)
    except Exception as error:
        raise _plugin_error(text, error) from None
    found = getattr(module, name, None)
    if not isinstance(found, type) or not hasattr(found, method):
        raise LoadError(Problem(f"there is no class {name!r} with a method `{method}`", file=file))
    return name, found


def _plugin_error(name: str, error: Exception) -> LoadError:
    """Describe a plug-in's error, at the innermost line of the user's own file."""
    file, line = "", None
    for frame, number in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").startswith("tercet_plug_in_"):
            file, line = frame.f_code.co_filename, number
    return LoadError(Problem(f"{name} failed: {type(error).__name__}: {error}", "", file, line))
