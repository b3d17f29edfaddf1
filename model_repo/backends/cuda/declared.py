"""A model with no Python: its config spells out one launch, from which an `infer` is made.

    pool(hidden[rows, tokens, 384], mask[rows, tokens], output[rows, 384], tokens, cancel)

Inputs give names to their dimensions. A request in which one name has two sizes is refused, since
the kernel would read past the end of the smaller tensor.
"""

import ast
import functools
import keyword
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tercet.model_repo.backends.arrays import Arrays
from tercet.model_repo.backends.cuda import api
from tercet.model_repo.backends.cuda.expressions import Expression, invalid, parse
from tercet.model_repo.backends.cuda.kernels import Flags, Kernel, Pointer, find_kernel
from tercet.model_repo.backends.cuda.lease import CANCEL, MAX_THREADS
from tercet.model_repo.backends.cuda.settings import PARAMETERS
from tercet.model_repo.backends.native.signature import Signature
from tercet.model_repo.backends.parameters import text_parameter, unused_parameters
from tercet.model_repo.backends.supplied import ragged_inputs, scattered_outputs, supplied_inputs
from tercet.model_repo.host.backend import model_dims
from tercet.model_repo.host.interrupts import await_model
from tercet.model_repo.ipc.link import Config
from tercet.model_repo.ipc.problems import LoadError, Problem, config_error
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.tensors import dtype_of, format_shape, from_config_type

LAUNCH_PARAMETERS = ("kernel", "grid", "block", "shared_bytes", "requires")
_EXAMPLE = "such as `scale(x[n], y[n], n, 0.5)`"


@dataclass(frozen=True, slots=True)
class _Tensor:
    name: str
    dtype: np.dtype[Any]
    dims: list[Expression] | None  # Only an input may leave them out.
    is_output: bool


class Declaration:
    def __init__(self, config: Config) -> None:
        """Read and check the launch's parameters. Raises `LoadError`."""
        self._config = config
        for name in ("kernel", "grid", "block"):
            if not text_parameter(config, name):
                hint = "set the parameters kernel, grid and block, or add a launch.py"
                raise config_error(f"the model has no parameter '{name}'", hint=hint)
        if needs := _beyond_one_launch(config):
            message = f"a model with no launch.py cannot have {needs}"
            raise config_error(message, hint="add a launch.py, in place of the parameter 'kernel'")
        if not config["output"]:
            raise config_error("the model has no outputs", hint="list its inputs and outputs")
        match parse(text_parameter(config, "kernel"), "kernel"):
            case ast.Call(ast.Name(name), nodes, []):
                self._kernel = name
                self._read_arguments(nodes)
            case _:
                raise invalid("kernel", "it must be a call, with no keywords", _EXAMPLE)
        self._grid = self._expression("grid")
        self._block = self._expression("block")
        self._shared = self._expression("shared_bytes", default="0")
        self._requires = self._expression("requires", default="1")
        self._check_sizes()
        self._try(self._requires)
        if self._requires.is_tuple:  # It would always count as true.
            message = f"{self._requires.text} must be one condition"
            raise invalid("requires", message, "join conditions with `and`")
        self.notes = unused_parameters(config, (*PARAMETERS, *LAUNCH_PARAMETERS))

    def checking(self, reference: Callable[..., Any], file: Path) -> Callable[..., Any]:
        """Wrap the NumPy reference, so that it refuses the shapes that the kernel would."""
        if Signature(reference, str(file)).streams:
            message = "`infer` yields, but one launch gives one response"
            raise LoadError(Problem(message, "write `return`", str(file)))

        @functools.wraps(reference)
        async def infer(**inputs: Any) -> Any:
            self._measure(inputs)
            return await await_model(reference(**inputs))

        return infer

    def launching(self, kernels: Mapping[str, Kernel]) -> Callable[..., Any]:
        """Make an `infer` that launches the kernel. Raises `LoadError` if the call is wrong."""
        try:
            kernel = find_kernel(kernels, self._kernel)
            with suppress(ZeroDivisionError):
                kernel.pack([*map(self._placeholder, self._arguments)])
        except (LookupError, TypeError) as error:
            raise invalid("kernel", str(error)) from None

        async def infer(**inputs: Any) -> Any:
            return await self._launch(inputs)

        return infer

    async def _launch(self, inputs: Arrays) -> Arrays:
        sizes = self._measure(inputs)
        arguments: list[Any] = []
        outputs = {}
        for argument in self._arguments:
            if not isinstance(argument, _Tensor):
                arguments.append(CANCEL if argument is None else self._value(argument, sizes))
            elif argument.is_output:
                # This is cleared, so that a skipped element shows no other caller's data.
                shape = self._shape(argument, sizes)
                outputs[argument.name] = await api.zeros(shape, argument.dtype)
                arguments.append(outputs[argument.name])
            else:
                given = inputs.get(argument.name)
                arguments.append(None if given is None else await api.upload(given))
        grid, block = self._value(self._grid, sizes), self._value(self._block, sizes)
        shared = self._value(self._shared, sizes)
        try:
            await api.launch(self._kernel, *arguments, grid=grid, block=block, shared_bytes=shared)
        except (TypeError, ValueError) as error:  # The load has checked all but the sizes.
            model = self._config["name"]
            raise InferenceError(f"model '{model}' cannot take {_listed(sizes)}: {error}") from None
        return dict(zip(outputs, await api.download(*outputs.values()), strict=True))

    def _measure(self, inputs: Arrays) -> dict[str, int]:
        """Check the shapes, and return each named dimension's size: zero if no input gave it."""
        shaped = [(t, inputs[t.name].shape) for t in self._shaped_inputs if t.name in inputs]
        sizes = dict.fromkeys(self._names, 0)
        for tensor, shape in reversed(shaped):  # The first to name a dimension decides it.
            named = zip(tensor.dims or (), shape, strict=True)
            sizes |= {dim.text: size for dim, size in named if dim.text in sizes}
        model = f"model '{self._config['name']}'"
        for tensor, shape in shaped:
            if shape != (wanted := self._shape(tensor, sizes)):
                pattern = ", ".join(dim.text for dim in tensor.dims or ())
                raise InferenceError(
                    f"input '{tensor.name}' for {model} has shape {format_shape(shape)}, "
                    f"but [{pattern}] is {format_shape(wanted)} here"
                )
        if not self._value(self._requires, sizes):
            raise InferenceError(f"{model} requires {self._requires.text}; got {_listed(sizes)}")
        for tensor in self._tensors:
            if tensor.is_output and min(shape := self._shape(tensor, sizes), default=0) < 0:
                raise InferenceError(
                    f"output '{tensor.name}' of {model} would have shape {list(shape)} "
                    f"for {_listed(sizes)}"
                )
        return sizes

    def _shape(self, tensor: _Tensor, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(self._value(dim, sizes) for dim in tensor.dims or ())

    def _value(self, expression: Expression, sizes: Mapping[str, int]) -> Any:
        try:
            return expression(sizes)
        except ZeroDivisionError:
            model = self._config["name"]
            message = f"model '{model}' cannot work out {expression.text} for {_listed(sizes)}"
            raise InferenceError(message) from None

    def _expression(self, parameter: str, default: str = "") -> Expression:
        node = parse(text_parameter(self._config, parameter) or default, parameter)
        return Expression(node, self._names, parameter)

    def _read_arguments(self, nodes: list[ast.expr]) -> None:
        config = self._config
        listed = {
            _identifier(tensor["name"]): (kind, tensor)
            for kind in ("input", "output")
            for tensor in config[kind]
        }
        if len(listed) < len(config["input"]) + len(config["output"]):
            raise invalid("kernel", "two of the model's tensors would have the same name in it")
        parts = [_split(node) for node in nodes]
        self._names = {
            dim.id: None
            for name, dims in parts
            if name in listed and listed[name][0] == "input"
            for dim in dims or ()
            if isinstance(dim, ast.Name)
        }
        self._arguments: list[_Tensor | Expression | None] = []  # None is `cancel`.
        for node, (name, dims) in zip(nodes, parts, strict=True):
            if name in listed:
                self._arguments.append(self._tensor(*listed[name], dims))
            elif dims is not None:
                raise invalid("kernel", f"unknown tensor '{name}'", f"it has {', '.join(listed)}")
            else:
                scalar = None if name == "cancel" else Expression(node, self._names, "kernel")
                self._arguments.append(scalar)
        self._tensors = [each for each in self._arguments if isinstance(each, _Tensor)]
        self._shaped_inputs = [t for t in self._tensors if not t.is_output and t.dims is not None]
        for output in config["output"]:
            if [tensor.name for tensor in self._tensors].count(output["name"]) != 1:
                message = f"output '{output['name']}' must be in the call, once"
                raise invalid("kernel", message, _EXAMPLE)

    def _tensor(self, kind: str, tensor: Config, dims: list[ast.expr] | None) -> _Tensor:
        name, data_type = tensor["name"], tensor["data_type"]
        if data_type in ("TYPE_STRING", "TYPE_INVALID"):
            raise invalid("kernel", f"{kind} '{name}' needs a numeric data_type")
        rank = bool(self._config["max_batch_size"]) + len(model_dims(tensor))
        if len(dims or ()) != rank and (dims is not None or kind == "output"):
            hint = "give them in brackets, with the batch's first if there is a max_batch_size"
            raise invalid("kernel", f"{kind} '{name}' has {rank} dimensions", hint)
        sizes = None if dims is None else [Expression(d, self._names, "kernel") for d in dims]
        return _Tensor(name, dtype_of(from_config_type(data_type)), sizes, kind == "output")

    def _check_sizes(self) -> None:
        """Try each expression that must give whole numbers, so that no request meets the error."""
        dims = [dim for tensor in self._tensors for dim in tensor.dims or ()]
        for expression in (*dims, self._shared, self._grid, self._block):
            if (value := self._try(expression)) is None:
                continue
            most = 3 if expression in (self._grid, self._block) else 0
            values = value if isinstance(value, tuple) and 0 < len(value) <= most else (value,)
            if not all(isinstance(each, int) for each in values):
                wanted = "one to three whole numbers" if most else "a whole number"
                message = f"{expression.text} must be {wanted}"
                raise invalid(expression.parameter, message, "round a quotient with // or ceil")
            is_fixed_block = expression is self._block and expression.is_constant
            if is_fixed_block and math.prod(values) > MAX_THREADS:
                message = f"a block has {MAX_THREADS} threads at most; got {expression.text}"
                raise invalid("block", message)

    def _try(self, expression: Expression) -> Any:
        """Evaluate with every dimension as 1. Return None if that divides by zero."""
        try:
            return expression(dict.fromkeys(self._names, 1))
        except ZeroDivisionError:
            return None
        except TypeError as error:
            raise invalid(expression.parameter, f"{expression.text}: {error}") from None

    def _placeholder(self, argument: _Tensor | Expression | None) -> Any:
        """Make a value of the argument's type, to check against the kernel's parameter."""
        if not isinstance(argument, Expression):
            return Flags(0, 0) if argument is None else Pointer(0, argument.dtype)
        value = argument(dict.fromkeys(self._names, 1))
        # Only a request can show whether `n - 2` fits an unsigned parameter.
        return value if argument.is_constant or argument.is_tuple else type(value)(1)


def _beyond_one_launch(config: Config) -> str:
    """Name anything in the config that only a launch.py can do."""
    policy = config.get("model_transaction_policy", {})
    found = {
        "a decoupled transaction policy": policy.get("decoupled"),
        "control inputs, state or a batch_input": supplied_inputs(config),
        "a ragged input or a batch_output": ragged_inputs(config) or scattered_outputs(config),
    }
    return next((what for what, present in found.items() if present), "")


def _split(node: ast.expr) -> tuple[str, list[ast.expr] | None]:
    """Return an argument's name, if it has one, and what is in its brackets."""
    match node:
        case ast.Subscript(ast.Name(name), ast.Tuple(dims)):
            return name, dims
        case ast.Subscript(ast.Name(name), dim):
            return name, [dim]
        case ast.Name(name):
            return name, None
    return "", None


def _identifier(name: str) -> str:
    name = re.sub(r"\W|^(?=\d)", "_", name)
    return f"{name}_" if keyword.iskeyword(name) else name


def _listed(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {size}" for name, size in sizes.items())
