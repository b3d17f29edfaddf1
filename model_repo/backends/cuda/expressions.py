"""The arithmetic that a config may use for shapes, arguments and the launch."""

import ast
import math
from collections.abc import Collection, Mapping
from typing import Any

from tercet.model_repo.ipc.problems import LoadError, config_error

_FUNCTIONS = {"ceil": math.ceil, "max": max, "min": min}
_SYNTAX = (
    *(ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.UnaryOp, ast.USub),
    *(ast.Compare, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE),
    *(ast.BoolOp, ast.And, ast.Or, ast.Load),
)
_MAX_LENGTH = 4096
_HINT = "use numbers, named dimensions, + - * / // %, comparisons, and, or, ceil, min and max"


class Expression:
    def __init__(self, node: ast.expr, names: Collection[str], parameter: str) -> None:
        """Check and compile an expression. Raises a `LoadError` that names `parameter`."""
        self.text = ast.unparse(node)
        self.parameter = parameter
        self.is_tuple = isinstance(node, ast.Tuple)
        for part in node.elts if isinstance(node, ast.Tuple) else [node]:
            _check(part, names, parameter)
        self._code = compile(ast.Expression(node), parameter, "eval")
        self.is_constant = not any(name in names for name in self._code.co_names)

    def __call__(self, values: Mapping[str, int]) -> Any:
        return eval(self._code, {"__builtins__": _FUNCTIONS}, values)


def parse(text: str, parameter: str) -> ast.expr:
    if len(text) > _MAX_LENGTH:
        raise invalid(parameter, f"it has {len(text)} characters; the limit is {_MAX_LENGTH}")
    try:
        return ast.parse(" ".join(text.split()), mode="eval").body
    except (SyntaxError, ValueError, RecursionError) as error:
        message = f"cannot read {text!r}: {error.args[0]}"
        hint = "the syntax is Python's: 0.5 and `and`, not 0.5f and &&"
        raise invalid(parameter, message, hint) from None


def invalid(parameter: str, message: str, hint: str = "") -> LoadError:
    return config_error(f"parameter '{parameter}': {message}", "parameters", parameter, hint=hint)


def _check(node: ast.AST, names: Collection[str], parameter: str) -> None:
    match node:
        case ast.Constant(int() | float()):
            pass
        case ast.Name(name):
            if name not in names:
                hint = f"the inputs in 'kernel' name these dimensions: {', '.join(names) or 'none'}"
                raise invalid(parameter, f"unknown name '{name}'", hint)
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            for argument in arguments:
                _check(argument, names, parameter)
        case _ if isinstance(node, _SYNTAX):
            for child in ast.iter_child_nodes(node):
                _check(child, names, parameter)
        case _:
            raise invalid(
                parameter, f"cannot use {ast.unparse(node) or type(node).__name__}", _HINT
            )
