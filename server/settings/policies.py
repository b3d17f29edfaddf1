"""The cancel policies and queue orders that `serve` and `simulate` take, built in or a user's."""

import difflib
import inspect
import logging
import sys
import time
import traceback
from collections.abc import Callable, Collection, Iterator, Reversible
from dataclasses import dataclass, replace
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.scheduler.policies import (
    AdaptiveOrder,
    AskAgain,
    CallOrder,
    CancelPolicy,
    Moment,
    RequestView,
    view_of,
)

if TYPE_CHECKING:
    from tercet.scheduler.call import Call

log = logging.getLogger("tercet")

ENFORCED_GRACE = 0.05  # Under `enforced`, a model with no `cancel_grace_ms` gets these seconds.
_MODULE_PREFIX = "tercet_plug_in_"
_FAILURES = (Exception, SystemExit)  # A plug-in's `sys.exit` must not end a server.
_PARAMETERS = {"stops": ("moment", "request", "now"), "arrange": ("waiting", "now")}
_DAY = 86_400

Report = Callable[[LoadError], None]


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
    # The engine acts on a deadline whatever the policy, so a scenario's baseline is sent none.
    sees_deadlines: bool = True

    def start(self, report: Report) -> CancelPolicy | None:
        """Make the policy for one engine. Raises `LoadError`, and reports any later failure."""
        return self.make and _GuardedPolicy(self.name, _make(self), report)


@dataclass(frozen=True, slots=True)
class Order:
    name: str
    make: Callable[[], Any] | None = None

    def start(self, report: Report) -> CallOrder | None:
        """Make the order for one engine. Raises `LoadError`, and reports any later failure."""
        order = _make(self)
        if order is None or isinstance(order, AdaptiveOrder):
            return order
        return _GuardedOrder(self.name, order, report)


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

Choice = TypeVar("Choice", Policy, Order)


def find_policy(text: str) -> Policy:
    """Find a policy by its built-in name, or load `FILE.py:CLASS`. Raises `LoadError`."""
    return POLICIES.get(text.lower()) or Policy(*_load(text, "stops", list(POLICIES)))


def find_order(text: str) -> Order:
    return ORDERS.get(text.lower()) or Order(*_load(text, "arrange", list(ORDERS)))


def as_flag(find: Callable[[str], Choice]) -> Callable[[str], Choice]:
    """Return a parser for a server's flag. It makes the object, so a mistake shows at once."""

    def parse(text: str) -> Choice:
        try:
            made = _make(choice := find(text))
        except LoadError as error:
            raise ValueError(str(error)) from None
        return choice if made is None else replace(choice, make=lambda: made)

    return parse


class FailureLog:
    """A server's `Report`. It logs one failure for each line, since every request may repeat it."""

    def __init__(self, consequence: str) -> None:
        self._consequence = consequence
        self._lines: set[int | None] = set()

    def __call__(self, error: LoadError) -> None:
        if error.problem.line not in self._lines:
            self._lines.add(error.problem.line)
            log.error("%s; %s (this is logged only once)", error, self._consequence)


@dataclass(frozen=True, slots=True)
class _GuardedPolicy:
    """The engine's callbacks must not raise, so a policy that fails gives the default answer."""

    name: str
    policy: CancelPolicy
    report: Report

    def stops(self, moment: Moment, request: RequestView, now: float) -> bool | AskAgain:
        try:
            answer = self.policy.stops(moment, request, now)
            if isinstance(answer, AskAgain):
                return AskAgain(_checked_time(float(answer.at), request))
            if answer not in (True, False):
                raise TypeError(f"`stops` must return True, False or AskAgain; got {answer!r}")
            return bool(answer)
        except _FAILURES as error:
            self.report(_plugin_error(self.name, error))
            return True


def _checked_time(at: float, request: RequestView) -> float:
    """A delay would silently mean "at once", and a time on the wall clock would mean "never"."""
    if 0 < at < request.admitted_at or abs(at - time.time()) < _DAY:
        raise ValueError(
            f"`AskAgain` takes a time on the clock of `now`, such as `now + 0.05`; got {at:g}"
        )
    return at


@dataclass(frozen=True, slots=True)
class _GuardedOrder:
    """What an order that fails has not yet given is served first in, first out."""

    name: str
    order: Any
    report: Report

    def arrange(self, waiting: "Reversible[Call]", now: float) -> "Iterator[Call]":
        """Check the order lazily, because the engine seldom reads more than one batch."""
        views, given = _Views(waiting), set()
        try:
            arranged = self.order.arrange(views, now - next(iter(waiting)).runtime.opened_at)
            if arranged is None:
                raise TypeError("`arrange` must return the requests; got None")
            for view in arranged:
                if view not in views or (call := views.calls[view]) in given:
                    raise ValueError("`arrange` gave a request twice, or one that is not waiting")
                given.add(call)
                yield call
            if len(given) < len(views):
                raise ValueError("`arrange` must give every waiting request")
        except _FAILURES as error:
            self.report(_plugin_error(self.name, error))
            yield from (call for call in waiting if call not in given)


class _Views(Collection[RequestView]):
    """A queue as an order sees it. It makes only the views that the order reads."""

    def __init__(self, waiting: Any) -> None:
        self.calls: dict[RequestView, Call] = {}
        self._waiting = waiting

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[RequestView]:
        return map(self._view, self._waiting)

    def __reversed__(self) -> Iterator[RequestView]:
        return map(self._view, reversed(self._waiting))

    def __getitem__(self, index: int | slice) -> RequestView | list[RequestView]:
        return list(self)[index]

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"`waiting` is read-only, and has no `{name}`: use `sorted(waiting, key=...)` "
            "or `list(waiting)`"
        )

    def __contains__(self, view: object) -> bool:
        # An order may have kept the view from an earlier call.
        return view in self.calls or any(view is each for each in self)

    def _view(self, call: "Call") -> RequestView:
        self.calls[view := view_of(call)] = call
        return view


def _make(choice: Policy | Order) -> Any:
    try:
        return choice.make and choice.make()
    except _FAILURES as error:
        raise _plugin_error(choice.name, error) from None


def _load(text: str, method: str, built_in: list[str]) -> tuple[str, Any]:
    file, colon, name = text.rpartition(":")
    if not colon:
        close = difflib.get_close_matches(text, built_in, 1)
        hint = f"did you mean {close[0]}?" if close else f"expected one of {', '.join(built_in)}"
        hint += " (one of your own is FILE.py:CLASS)"
        raise LoadError(Problem(f"unknown name {text!r}", hint))
    loader = SourceFileLoader(_MODULE_PREFIX + Path(file).stem, file)
    spec = spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = module_from_spec(spec)
    try:
        loader.exec_module(module)
    except _FAILURES as error:
        raise _plugin_error(text, error) from None
    found = getattr(module, name, None)
    if not isinstance(found, type) or not hasattr(found, method):
        raise LoadError(Problem(f"there is no class {name!r} with a method `{method}`", file=file))
    _check_method(found, method, file)
    return name, found


def _check_method(found: type, method: str, file: str) -> None:
    """A server first calls a policy when a caller leaves, which may be hours after its start."""
    function = inspect.getattr_static(found, method, None)
    if not inspect.isfunction(function):
        return
    parameters = ("self", *_PARAMETERS[method])
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        problem = "cannot be async"
    else:
        try:
            inspect.signature(function, follow_wrapped=False).bind(*parameters)
        except TypeError:
            problem = "has the wrong parameters"
        else:
            return
    message = f"`{found.__name__}.{method}` {problem}"
    hint = f"write: def {method}({', '.join(parameters)})"
    code = function.__code__
    line = code.co_firstlineno if Path(code.co_filename) == Path(file) else None
    raise LoadError(Problem(message, hint, file, line))


def _plugin_error(name: str, error: BaseException) -> LoadError:
    """Describe a plug-in's error, at the innermost line of the user's own file."""
    file, line = "", None
    for frame, number in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").startswith(_MODULE_PREFIX):
            file, line = frame.f_code.co_filename, number
    return LoadError(Problem(f"{name} failed: {type(error).__name__}: {error}", "", file, line))
