"""Triton's `model.py` form: a subclass of `torch.nn.Module`, with its weights in `model.pt`."""

import inspect
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from tercet.model_repo.backends.parameters import text_parameter
from tercet.model_repo.backends.python import import_model_file
from tercet.model_repo.backends.pytorch.binding import (
    REQUIRED,
    TENSOR,
    TEXT,
    Arguments,
    Slot,
    dict_of,
)
from tercet.model_repo.backends.pytorch.program import Program, check_saved_by, reading
from tercet.model_repo.backends.pytorch.random_weights import RandomWeights
from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.problems import LoadError, Problem, config_error

COMPILE = "TORCH_COMPILE_OPTIONAL_PARAMETERS"
_DICT = re.compile(r"(<class '|[\w.]*\.)?(dict|Dict|Mapping)\b")


class Eager(Program):
    def __init__(
        self, load: link.Load, path: Path, device: torch.device | None, inputs: Sequence[str]
    ) -> None:
        super().__init__()
        seed, weights = torch.initial_seed(), path.with_suffix(".pt")
        model_class = _find_class(import_model_file(load, path), path)
        with nullcontext() if weights.exists() else RandomWeights() as tracker:
            model = model_class()
        if tracker and torch.initial_seed() == seed:  # Weights from a seed are meant to be random.
            self.notes = tracker.check(model, weights)
        first = next(model.parameters(), torch.empty(0))
        self.device = device or first.device
        if tracker is None:
            check_saved_by(weights, "torch.save")
            with reading(weights, "save the model's weights with torch.save(model.state_dict())"):
                model.load_state_dict(torch.load(weights, self.device, weights_only=True))
        self.call = (model if device is None else model.to(device)).eval()
        self.arguments = _arguments(model, inputs)
        if COMPILE in load.config["parameters"]:
            try:
                self.call = torch.compile(model, **json.loads(text_parameter(load.config, COMPILE)))
            except (ValueError, TypeError, RuntimeError) as error:
                hint = "it is a JSON object of torch.compile's keyword arguments"
                raise config_error(
                    f"{COMPILE}: {error}", "parameters", COMPILE, hint=hint
                ) from None


def _find_class(module: ModuleType, path: Path) -> type[torch.nn.Module]:
    """Return the file's model. Triton takes the first by name, even if it is only a layer."""
    members = dict.fromkeys(value for _, value in inspect.getmembers(module, inspect.isclass))
    classes = [value for value in members if issubclass(value, torch.nn.Module)]
    classes = [value for value in classes if value.__module__ == module.__name__] or classes
    # A class that another one extends or builds is only a part of the model.
    parts = {n for value in classes for n in _classes_named(value, module) if n != value.__name__}
    classes = [value for value in classes if value.__name__ not in parts]
    classes = [value for value in classes if _needs_no_arguments(value)]
    if not classes:
        hint = "define a subclass of torch.nn.Module that can be built with no arguments"
        raise LoadError(Problem("the file defines no model", hint, str(path)))
    if len(classes) > 1:
        message = f"any of {', '.join(value.__name__ for value in classes)} could be the model"
        hint = "keep the model's class in this file, and import the others from a file beside it"
        raise LoadError(Problem(message, hint, str(path)))
    return classes[0]


def _classes_named(model_class: type, module: ModuleType) -> Iterator[str]:
    """Yield the names that the class uses, and those of the file's functions that it calls."""
    yield from (base.__name__ for base in model_class.__mro__)
    code = [method.__code__ for method in vars(model_class).values() if inspect.isfunction(method)]
    functions = dict(inspect.getmembers(module, inspect.isfunction))
    while code:
        yield from (block := code.pop()).co_names
        code += filter(inspect.iscode, block.co_consts)  # A comprehension is a block of its own.
        code += [functions.pop(name).__code__ for name in block.co_names if name in functions]


def _needs_no_arguments(model_class: type) -> bool:
    try:
        inspect.signature(model_class).bind()
    except TypeError:
        return False
    return True


def _arguments(model: torch.nn.Module, inputs: Sequence[str]) -> Arguments:
    declared = inspect.signature(model.forward).parameters
    dicts = [p.name for p in declared.values() if _DICT.match(str(p.annotation))]
    args: list[Any] = []
    names, kwargs = [], {}
    for p in declared.values():
        slot: Any = Slot(REQUIRED if p.default is p.empty else p.default, (TENSOR, TEXT))
        if [p.name] == dicts and p.default is p.empty:
            slot = dict_of(inputs, [name for name in declared if name != p.name])
        if p.kind is p.VAR_POSITIONAL:
            unnamed = len([name for name in inputs if name not in list(declared)[len(args) + 1 :]])
            args += [Slot(takes=(TENSOR, TEXT)) for _ in range(len(args), unnamed)]
        elif p.kind is p.KEYWORD_ONLY:
            kwargs[p.name] = slot
        elif p.kind is not p.VAR_KEYWORD:  # That would swallow a misspelt name.
            args.append(slot)
            names.append(p.name)
    return Arguments(args, kwargs, names)
