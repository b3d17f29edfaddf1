"""Open a `model.pt2`, and run it if it is a graph from `torch.export`."""

import os
import warnings
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

from tercet.model_repo.backends.pytorch.binding import Arguments, Slot
from tercet.model_repo.backends.pytorch.compiled import Compiled
from tercet.model_repo.backends.pytorch.program import Program, check_saved_by, reading
from tercet.model_repo.backends.pytorch.tensors import datatype_of
from tercet.model_repo.backends.pytorch.training import check_mode, exported_operators
from tercet.model_repo.ipc import link

_HINT = (
    "save it with torch.export.save or aoti_compile_and_package, in this version of PyTorch, from "
    "a model that takes and returns only tensors, tuples, lists and dicts"
)


def open_archive(load: link.Load, path: Path, device: torch.device | None) -> Program:
    check_saved_by(path, "torch.export.save")
    # Otherwise PyTorch unpickles any object that it finds among the weights and sample inputs.
    os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"
    with reading(path, _HINT), warnings.catch_warnings(action="ignore"):
        with ZipFile(path) as archive:
            is_compiled = any("data/aotinductor/" in name for name in archive.namelist())
        return Compiled(load, path) if is_compiled else Exported(path, device)


class Exported(Program):
    def __init__(self, path: Path, device: torch.device | None) -> None:
        super().__init__()
        with path.open("rb") as file:  # Given a path, PyTorch insists on the suffix .pt2.
            program = torch.export.load(file)
        if device is not None:
            program = move_to_device_pass(program, device)
        self.device = device or torch.device("cpu")
        values = {node.name: node.meta.get("val") for node in program.graph.nodes}
        flat, call = program.graph_signature, program.module_call_graph[0].signature
        assert call is not None
        inputs = [_slot(s.arg, values) for s in flat.input_specs if s.kind is InputKind.USER_INPUT]
        args, kwargs = pytree.tree_unflatten(inputs, call.in_spec)
        self.arguments = Arguments(args, kwargs, call.forward_arg_names or ())
        if len(kwargs) > 1:  # They are in the order of the example call, not that of `forward`.
            self.unordered = [value for value in kwargs.values() if isinstance(value, Slot)]
        outputs = [s.arg for s in flat.output_specs if s.kind is OutputKind.USER_OUTPUT]
        self.results = pytree.tree_unflatten([_slot(a, values) for a in outputs], call.out_spec)
        self.call = module = program.module()
        for part in module.modules():  # The bodies of loops and branches are graphs too.
            if isinstance(part, torch.fx.GraphModule):
                self.notes = [*self.notes, *check_mode(exported_operators(part.graph), path)]
                self._insert_checks(part)

    def _insert_checks(self, module: torch.fx.GraphModule) -> None:
        def check_cancelled() -> None:
            if self.cancelled[0]:
                raise RuntimeError("cancelled")

        for node in list(module.graph.nodes):
            if node.op == "call_function":
                with module.graph.inserting_before(node):
                    module.graph.call_function(check_cancelled)
        module.recompile()


def _slot(argument: Any, values: dict[str, Any]) -> Slot:
    value = values.get(argument.name)
    if isinstance(value, torch.Tensor):
        shape = tuple(size if isinstance(size, int) else -1 for size in value.shape)
        return Slot(datatype=datatype_of(value.dtype), shape=shape)
    # A number or a string was fixed when the model was exported.
    return Slot(argument.value, ()) if hasattr(argument, "value") else Slot(takes=())
