"""Run the machine against one planted fault."""

import re
from dataclasses import dataclass
from textwrap import indent

from hypothesis import HealthCheck, Phase, Verbosity, seed, settings
from hypothesis.stateful import invariant, run_state_machine_as_test
from rich.pretty import pretty_repr

from tests.faults.machine import STEPS, Scheduler
from tests.faults.planted import FAULTS
from tests.faults.stage import Setting, play


@dataclass
class Catch:
    plays: int = 0  # Until the first failure.
    first_steps: int = 0
    setting: Setting | None = None
    script: list | None = None
    problem: str = ""

    def describe(self):
        models, ensembles, exclusive = self.setting.repository
        used = {step[1] for step in self.script if step[0] in ("submit", "converse")}
        used |= set(re.findall(r"(?:calls|cleans)': '(\w)'", str(self.script)))
        for name in reversed(ensembles):
            used |= {step[0] for step in ensembles[name][0] if name in used}
        shown = {name: spec for name, spec in (models | ensembles).items() if name in used}
        if exclusive:
            shown["exclusive"] = exclusive
        for name, default in Setting._field_defaults.items():
            if (value := getattr(self.setting, name)) != default:
                shown[name] = value
        lines = [f"{name} = {pretty_repr(value, max_width=90)}" for name, value in shown.items()]
        lines += [f"{name}({', '.join(map(repr, rest))})" for name, *rest in self.script]
        return "\n".join([*lines, self.problem])


class _CaughtError(Exception):
    pass


def hunt(fault, number, *, shrink=True):
    """Only the invariant that the fault should break counts, and only if it holds without it."""
    catch = Catch()
    verdicts = {}  # Shrinking plays the same beginnings many times.

    def judge(setting, script):
        catch.plays += not catch.first_steps
        with fault.planted():
            try:
                play(setting, script)
            except AssertionError as error:
                return str(error)
            except ExceptionGroup:
                pass  # The fault crashed the engine, which any test would notice.
        return ""

    class Hunter(Scheduler):
        themes = (fault.theme,)

        @invariant()
        def the_contract_holds(self):
            if (key := repr((self.setting, self.script))) not in verdicts:
                verdicts[key] = judge(self.setting, self.script)
            if verdicts[key].startswith(fault.breaks):
                catch.first_steps = catch.first_steps or len(self.script)
                catch.setting, catch.script, catch.problem = (
                    self.setting,
                    self.script,
                    verdicts[key],
                )
                raise _CaughtError

    options = settings(
        max_examples=1000,
        stateful_step_count=STEPS,
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
        database=None,
        derandomize=False,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    try:
        run_state_machine_as_test(seed(number)(Hunter), settings=options)
    except _CaughtError:  # Hypothesis ends with its smallest, but keeps a pair of rivals whole.
        for index in reversed(range(len(catch.script))):
            shorter = catch.script[:index] + catch.script[index + 1 :]
            if (problem := judge(catch.setting, shorter)).startswith(fault.breaks):
                catch.script, catch.problem = shorter, problem
        play(catch.setting, catch.script)
        return catch
    return None


def report(name, number):
    """Whether the fault was caught, and what to say of it."""
    title = f"{name}: {FAULTS[name].replacement.__doc__}"
    if (catch := hunt(FAULTS[name], number)) is None:
        return False, f"{title}\n  MISSED"
    steps = f"{catch.first_steps} to {len(catch.script)}"
    found = f"caught in play {catch.plays}, and its steps shrunk from {steps}"
    return True, f"{title}\n  {found}\n{indent(catch.describe(), '    ')}"
