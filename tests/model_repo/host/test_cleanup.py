"""How a host tells clean-up from other code."""

import ast
import importlib
import inspect
import math
import sys
from types import CodeType

import pytest
import trio

from tercet.model_repo.backends.native.child_calls import is_shielded
from tercet.model_repo.host.cleanup import finally_lines, in_cleanup
from tercet.model_repo.host.interrupts import call_model


def lines_of(code):
    nested = [lines_of(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return finally_lines(code).union(*nested)


def calls_in(statements):
    """The lines of calls, without those of functions and generators that are only defined here."""
    for node in statements:
        if isinstance(node, ast.Call):
            yield node.end_lineno if node.lineno == node.end_lineno else None
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            yield from calls_in(ast.iter_child_nodes(node))


@pytest.mark.parametrize(
    "module", ["asyncio.base_events", "subprocess", "shutil", "threading", "trio._core._run"]
)
def test_the_bytecode_agrees_with_the_source(module):
    source = inspect.getsource(importlib.import_module(module))
    blocks = [n.finalbody for n in ast.walk(ast.parse(source)) if getattr(n, "finalbody", None)]
    calls = {line for block in blocks for line in calls_in(block)} - {None}
    spans = {line for b in blocks for line in range(b[0].lineno, b[-1].end_lineno + 1)}
    assert calls
    assert calls <= lines_of(compile(source, module, "exec")) - {0} <= spans


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("try: ask()\nfinally: ask()\nask()", [False, True, False]),
        ("try: 1 / 0\nexcept Exception: ask()\nfinally: ask()", [False, True]),
        ("try: 1 / 0\nexcept: ask()", [False]),
        ("try: 1 / 0\nexcept* ZeroDivisionError: ask()\nfinally: ask()", [False, True]),
        ("try: ask()\nexcept KeyError: pass\nelse: ask()", [False, False]),
        ("try:\n try: 1 / 0\n finally: ask()\nexcept Exception as e: ask()", [True, False]),
        ("try: ask()\nfinally:\n try: 1 / 0\n except Exception:\n  ask()", [False, True]),
        ("for _ in 'a':\n try: ask(); break\n finally: [ask() for _ in 'a']", [False, True]),
        (
            "from contextlib import *\nwith ExitStack() as s:\n s.callback(ask)\n ask()",
            [False, True],
        ),
    ],
)
def test_each_way_into_a_block(source, expected):
    answers = []
    call_model(exec, source, {"ask": lambda: answers.append(in_cleanup(sys._getframe()))})
    assert answers == expected


@pytest.mark.parametrize("cancelled", [False, True])
@pytest.mark.parametrize("seconds", [math.inf, 1000])
def test_a_shield_is_seen_with_or_without_a_timeout(cancelled, seconds):
    async def main():
        with trio.CancelScope() as scope:
            with trio.move_on_after(seconds):
                assert not is_shielded(scope)
                await trio.lowlevel.checkpoint()
            if cancelled:
                scope.cancel()
            with trio.move_on_after(seconds, shield=True), trio.CancelScope():
                assert is_shielded(scope)
                await trio.lowlevel.checkpoint()
            assert (scope.deadline, scope.cancel_called) == (math.inf, cancelled)
        assert not scope.cancelled_caught

    trio.run(main)
