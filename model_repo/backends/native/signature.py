"""Read a native model's inputs and outputs from the annotations of its `infer`."""

import inspect
import sys
import types
import typing
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, get_args, get_origin

import numpy as np
from numpy.typing import NDArray

from tercet.model_repo.backends import supplied
from tercet.model_repo.backends.arrays import Arrays, join_inputs, split_outputs
from tercet.model_repo.backends.native.context import Context
from tercet.model_repo.host.backend import is_async, model_dims, undecorated
from tercet.model_repo.host.session import Work
from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.problems import LoadError, Problem, config_error
from tercet.scheduler.messages import Response
from tercet.scheduler.tensors import (
    datatype_of,
    dtype_of,
    format_shape,
    from_config_type,
    shapes_agree,
    to_config_type,
)

_HINT = "annotate it, such as `str` or `NDArray[np.float32]`, or list it in config.pbtxt"
ONLY_OUTPUT = "output"


@dataclass(frozen=True, slots=True)
class Declared:
    """What an annotation says about one tensor."""

    datatype: str | None = None
    shape: tuple[int, ...] | None = None
    is_text: bool = False
    optional: bool = False


class Signature:
    """The signature of an `infer` that takes and gives only arrays."""

    def __init__(self, function: Callable[..., Any], file: str, *, may_block: bool = False) -> None:
        self._function = function
        self._file = file
        inner = undecorated(function)
        self._line = getattr(getattr(inner, "__code__", None), "co_firstlineno", None)
        self.blocks = not is_async(inner)
        if not inspect.isroutine(inner):
            raise self._error("`infer` is not a function", "write `def infer(...)`")
        parameters = inspect.signature(function).parameters
        if self.blocks and not may_block:
            hint = "write `async def infer(...)`; a decorator on it needs `functools.wraps`"
            raise self._error("`infer` is not an async function", hint)
        if self.blocks and any(p.kind is p.VAR_POSITIONAL for p in parameters.values()):
            hint = "name each input; a decorator on `infer` needs `functools.wraps`"
            raise self._error("`infer` takes `*args`", hint)
        hints = typing.get_type_hints(function, include_extras=True)
        self.context: str | None = None
        self.takes_any = False
        self.parameters: dict[str, inspect.Parameter] = {}
        for name, parameter in parameters.items():
            if hints.get(name) is Context:
                self.context = name
            elif parameter.kind is parameter.VAR_KEYWORD:
                self.takes_any = True
            else:
                self.parameters[name] = parameter.replace(
                    annotation=hints.get(name, parameter.empty)
                )
        self._inputs = {
            name: declared_by(
                parameter.annotation, optional=parameter.default is not parameter.empty
            )
            for name, parameter in self.parameters.items()
        }
        self._text = [name for name, declared in self._inputs.items() if declared.is_text]
        self.returned = hints.get("return")
        self.streams = inspect.isasyncgenfunction(inner) or inspect.isgeneratorfunction(inner)
        self.streams |= self.blocks and get_origin(self.returned) in (Iterable, Iterator, Generator)
        if self.streams and is_array(self.returned):  # It lacks its `Iterator[...]`.
            self.returned = Any
        elif self.streams:
            self.returned = next(iter(get_args(self.returned)), None)

    def complete(self, config: link.Config) -> list[tuple[str, str]]:
        """Add what the config lacks. Return the tensors whose shape neither states."""
        for index, tensor in enumerate(config["input"]):
            if tensor["name"] not in self._inputs and not self.takes_any:
                message = f"`infer` has no parameter '{tensor['name']}'"
                hint = f"it takes: {', '.join(self._inputs)}; `**inputs` takes any name"
                raise config_error(message, "input", index, hint=hint)
        from_server = supplied.supplied_inputs(config)
        self._unused = set() if self.takes_any else from_server - self._inputs.keys()
        listed = [tensor["name"] for tensor in config["output"]]
        states = {s["name"]: s for s in supplied.state_outputs(config) if s["name"] not in listed}
        flat = {*supplied.ragged_inputs(config), *supplied.scattered_outputs(config)}
        any_shape = []
        for kind, tensors in (("input", self._inputs), ("output", self._outputs(listed))):
            own = {
                name: replace(declared, shape=None) if name in flat else declared
                for name, declared in tensors.items()
                if name not in (from_server if kind == "input" else states)
            }
            any_shape += self._merge(config, kind, own)
        outputs = [*config["output"], *states.values()]
        if config.setdefault("model_transaction_policy", {}).get("decoupled") and not self.streams:
            message = "the model is decoupled, but `infer` does not `yield`"
            raise config_error(message, "model_transaction_policy")
        config["model_transaction_policy"]["decoupled"] = self.streams
        self._types = {t["name"]: from_config_type(t["data_type"]) for t in outputs}
        batch = [-1] if config["max_batch_size"] else []
        self._shapes = {
            tensor["name"]: batch + model_dims(tensor)
            for tensor in outputs
            if ("output", tensor["name"]) not in any_shape and tensor["name"] not in flat
        }
        return any_shape

    def inputs(self, works: list[Work], config: link.Config) -> dict[str, Any]:
        """Return the arguments for one call of `infer`. Raises `BadInputs`."""
        arrays = join_inputs(works, config, self._text)
        for name in self._unused:
            del arrays[name]
        return arrays

    def responses(
        self, works: list[Work], returned: Any, config: link.Config
    ) -> Sequence[Response | Exception]:
        """Divide what a call of `infer` returned among its requests."""
        return split_outputs(works, self.outputs(returned), config)

    def outputs(self, returned: Any) -> Arrays:
        if isinstance(returned, tuple) and hasattr(returned, "_asdict"):
            returned = returned._asdict()
        elif not isinstance(returned, Mapping):
            if returned is None or len(self._types) != 1:
                raise TypeError(
                    f"`infer` gave a {type(returned).__name__}; expected the outputs "
                    f"{', '.join(self._types)} as a dict, or an array if there is only one"
                )
            returned = dict.fromkeys(self._types, returned)
        if unknown := returned.keys() - self._types.keys():
            raise TypeError(f"`infer` gave the unknown output {unknown.pop()!r}")
        if missing := getattr(self.returned, "__required_keys__", set()) - returned.keys():
            raise TypeError(f"`infer` left out the output {min(missing)!r}")
        return self._checked(returned)

    def _checked(self, returned: Mapping[str, Any]) -> Arrays:
        arrays = {name: converted(name, v, self._types[name]) for name, v in returned.items()}
        for name, array in arrays.items():
            if not shapes_agree(self._shapes.get(name, array.shape), array.shape):
                found, declared = format_shape(array.shape), format_shape(self._shapes[name])
                raise TypeError(f"output '{name}' has shape {found}; expected {declared}")
        return arrays

    def _outputs(self, listed: list[str]) -> dict[str, Declared]:
        returned = self.returned
        if typing.is_typeddict(returned) or hasattr(returned, "_fields"):
            fields = typing.get_type_hints(returned, include_extras=True)
            return {name: declared_by(hint) for name, hint in fields.items()}
        only = declared_by(returned)
        if listed:
            return {listed[0]: only} if len(listed) == 1 else {}
        if only.datatype is None:
            hint = "annotate it, such as `str`, `NDArray[np.float32]`, or a TypedDict of such types"
            hint += f", inside an `{'' if self.blocks else 'Async'}Iterator[...]`" * self.streams
            raise self._error("the return type of `infer` names no outputs", hint)
        return {ONLY_OUTPUT: only}

    def _merge(
        self, config: link.Config, kind: str, tensors: dict[str, Declared]
    ) -> list[tuple[str, str]]:
        listed = {tensor["name"]: index for index, tensor in enumerate(config[kind])}
        batch = 1 if config["max_batch_size"] else 0
        any_shape = []
        for name, declared in tensors.items():
            if name in listed:
                _check(config[kind][listed[name]], declared, batch, kind, listed[name])
            elif declared.datatype is not None:
                entry: link.Config = {"name": name, "data_type": to_config_type(declared.datatype)}
                if declared.shape is None:
                    any_shape.append((kind, name))
                    entry["dims"] = [-1]
                elif dims := list(declared.shape[batch:]):
                    entry["dims"] = dims
                else:
                    entry |= {"dims": [1], "reshape": {"shape": []}}
                config[kind].append(entry | ({"optional": True} if declared.optional else {}))
            else:
                hint = _HINT + ("; annotate a context as `tercet.Context`" * (kind == "input"))
                raise self._error(f"{kind} '{name}' has no data type", hint)
        return any_shape

    def _error(self, message: str, hint: str) -> LoadError:
        return LoadError(Problem(message, hint, self._file, self._line))


def _unwrapped(hint: Any) -> tuple[Any, tuple[int, ...] | None]:
    """Return the type inside an annotation, and any shape that it states."""
    shape = None
    wrappers = (Annotated, typing.Union, types.UnionType, typing.NotRequired, typing.Required)
    while get_origin(hint) in wrappers:
        parts = [part for part in get_args(hint) if part is not types.NoneType]
        if get_origin(hint) is Annotated:
            shape = tuple(dim for dim in parts[1:] if type(dim) is int) or None
        hint = parts[0]
    return hint, shape


def is_array(hint: Any) -> bool:
    hint, _ = _unwrapped(hint)
    return any((get_origin(hint) or hint) is kind or hint is kind for kind in (np.ndarray, NDArray))


def declared_by(hint: Any, *, optional: bool = False) -> Declared:
    hint, shape = _unwrapped(hint)
    if get_origin(hint) not in (np.ndarray, NDArray):  # Which one depends on NumPy's version.
        return Declared(shape=shape, optional=optional)
    scalar = get_args(hint)[-1]
    scalar = get_args(scalar)[0] if get_origin(scalar) is np.dtype else scalar
    try:
        datatype = None if scalar is Any else datatype_of(np.dtype(scalar))
    except TypeError:
        datatype = None
    return Declared(datatype, shape, scalar in (np.str_, str), optional)


def _check(tensor: link.Config, declared: Declared, batch: int, *field: str | int) -> None:
    name = tensor["name"]
    if declared.datatype not in (None, from_config_type(tensor["data_type"])):
        message = f"'{name}' is {tensor['data_type']} here, but {declared.datatype} in `infer`"
        raise config_error(message, *field, "data_type")
    shape = [-1] * batch + model_dims(tensor)
    if declared.shape is not None and not shapes_agree(declared.shape, shape):
        here, there = format_shape(shape), format_shape(declared.shape)
        raise config_error(f"'{name}' is {here} here, but {there} in `infer`", *field, "dims")
    if tensor.get("optional") and not declared.optional:
        message = f"'{name}' is optional, but has no default in `infer`"
        raise config_error(message, *field, "optional")


def converted(name: str, value: Any, datatype: str) -> NDArray[Any]:
    """Convert an output to its datatype. Floats may be rounded, but no other value may change."""
    if datatype == "BYTES":
        strings = np.asarray(value, object)
        for item in strings.flat:
            if not isinstance(item, bytes | str):
                raise TypeError(f"output '{name}' holds a {type(item).__name__}, not a string")
        return strings
    array, dtype = np.asarray(_from_pytorch(value)), dtype_of(datatype)
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in "OSUTc":
        with np.errstate(all="ignore"):
            result = array.astype(dtype)
        if datatype.startswith(("FP", "BF")):
            fits = np.array_equal(np.isfinite(result), np.isfinite(array))
        else:
            fits = np.array_equal(result, array)
        if fits:
            return result
    raise TypeError(f"output '{name}' holds {array.dtype} values that do not fit {datatype}")


def _from_pytorch(value: Any) -> Any:
    """NumPy refuses a tensor that has a gradient, is on a GPU, or is of a type that it lacks."""
    tensor: Any = getattr(sys.modules.get("torch"), "Tensor", ())
    if not isinstance(value, tensor):
        return value
    is_narrow = value.is_floating_point() and value.element_size() < 4
    return (value.float() if is_narrow else value).detach().cpu().numpy()
