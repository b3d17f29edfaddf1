"""TorchScript's `model.pt`, with checks for a cancel inserted in its graph."""

import re
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tercet.model_repo.backends.pytorch.binding import (
    REQUIRED,
    TENSOR,
    TEXT,
    Arguments,
    Slot,
    dict_of,
    leaves,
)
from tercet.model_repo.backends.pytorch.program import Program, check_saved_by, reading
from tercet.model_repo.backends.pytorch.training import check_mode, script_operators
from tercet.model_repo.ipc.problems import LoadError, Problem

_HINT = "save it with torch.jit.save, and check that it is whole, and not a Git LFS pointer"
# The write is never needed, but without one the optimizer would merge all the reads into the first.
_CHECK = """
def check(cancelled: List[bool]):
    if cancelled[0]:
        cancelled[0] = True
        raise Exception("cancelled")
"""
# A check ends a fused kernel, so most go before operators like these, which are never fused.
_SLOW = re.compile(
    r"conv|linear|mm$|matmul|einsum|attention|transformer|lstm|gru|rnn|embedding|pool|upsample"
    r"|sort|topk|fft|linalg|cdist|^(?!aten::)"
)
_MOST_UNCHECKED = 16


class TorchScript(Program):
    def __init__(self, path: Path, device: torch.device | None, inputs: Sequence[str]) -> None:
        jit: Any = torch.jit
        check_saved_by(path, "torch.jit.save")
        with reading(path, _HINT), warnings.catch_warnings(action="ignore"):  # It is deprecated.
            module = jit.load(path, map_location=device).eval()
            schema, graph = module.forward.schema, module.forward.inlined_graph
            self.cancelled = jit.script([False])  # The interpreter would copy a plain list.
        self.notes = check_mode(script_operators(graph), path)
        self.device = device or torch.device("cpu")
        self.arguments = _arguments(path, schema.arguments[1:], inputs)
        self.results = _template(schema.returns[0].type)
        if any(not leaf.value.takes for leaf in leaves(self.results)):
            self.results = None  # Only a run shows the keys of a dict or the length of a list.
        _insert_checks(graph)
        function = torch._C._create_function_from_graph("forward", graph)
        self.call = partial(function, module._c, cancelled_by_tercet=self.cancelled)


def _arguments(path: Path, declared: Sequence[Any], inputs: Sequence[str]) -> Arguments:
    names = [argument.name for argument in declared]
    dicts = [a.name for a in declared if str(a.type) == "Dict[str, Tensor]"]
    args: list[Any] = []
    for argument in declared:
        if [argument.name] == dicts:
            args.append(dict_of(inputs, [name for name in names if name not in dicts]))
            continue
        default = argument.default_value if argument.has_default_value() else REQUIRED
        args.append(_template(argument.type, default))
        if any(x.value.default is REQUIRED and not x.value.takes for x in leaves(args[-1])):
            message = f"forward's argument '{argument.name}' has the type {argument.type}"
            hint = "it may take tensors, tuples of them, lists of strings, and one dict of tensors"
            raise LoadError(Problem(message, hint, str(path)))
    return Arguments(args, {}, names)


def _template(declared: Any, default: Any = REQUIRED) -> Any:
    if declared.kind() == "OptionalType":
        return _template(declared.getElementType(), None if default is REQUIRED else default)
    if str(declared).startswith("Tuple[") and default is REQUIRED:
        return tuple(map(_template, declared.elements()))
    return Slot(default, {"Tensor": (TENSOR,), "List[str]": (TEXT,)}.get(str(declared), ()))


def _insert_checks(graph: Any) -> None:
    """Give the graph a last argument, and have it raise soon after that list's item is set."""
    cancelled = graph.addInput("cancelled_by_tercet")
    cancelled.setType(torch._C.ListType.ofBools())
    unit: Any = torch.jit.CompilationUnit(_CHECK)

    def check_before(node: Any) -> None:
        graph.setInsertPoint(node)
        graph.insertGraph(unit.check.graph, [cancelled])

    def visit(block: Any, unchecked: int) -> int:
        for node in list(block.nodes()):
            for inner in node.blocks():
                unchecked = max(unchecked, visit(inner, unchecked))
                if node.kind() == "prim::Loop":
                    check_before(inner.returnNode())
            if not node.kind().startswith("prim::"):
                unchecked += 1
                if unchecked > _MOST_UNCHECKED or _SLOW.search(node.kind()):
                    check_before(node)
                    unchecked = 0
        return unchecked

    visit(graph, 0)
