"""Find the operators that a trace or an export has fixed in training mode, which `eval` misses."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from tercet.model_repo.ipc.problems import LoadError, Problem

# This is an operator's name and arguments. One that is known only at run time is `UNKNOWN`.
Operator = tuple[str, Mapping[str, Any]]
UNKNOWN = object()

_HINT = "call model.eval() before you trace or export it"
_MIXES_ROWS = (
    "it was saved in training mode, so its batch norm ignores what it learnt and mixes rows"
)


def check_mode(operators: Iterable[Operator], path: Path) -> list[Problem]:
    """Return a note on batch norm or dropout that is in training mode."""
    notes = []
    for name, given in operators:
        is_training = given.get("training", given.get("train", True)) is True
        if is_training and "batch_norm" in name and given.get("running_mean") is not None:
            if "training" in given:
                return [Problem(_MIXES_ROWS, _HINT, str(path))]
            continue
        rate = given.get("p") if "dropout" in name else given.get("dropout", given.get("dropout_p"))
        if is_training and isinstance(rate, float) and rate > 0:
            message = "its dropout was saved in training mode, so its answers are random"
            notes = [Problem(message, _HINT, str(path))]
    return notes


def refuse_mixed_rows(notes: Iterable[Problem]) -> None:
    """In a model whose requests share batches, one caller's rows would change another's answer."""
    for note in notes:
        if note.message == _MIXES_ROWS:
            raise LoadError(note)


def script_operators(block: Any) -> Iterator[Operator]:
    """Walk a TorchScript graph, except for its branches, which may be there only for training."""
    for node in block.nodes():
        if node.kind().startswith("aten::") and (schema := node.schema()) != "(no schema)":
            names = [argument.name for argument in torch._C.parse_schema(schema).arguments]
            yield node.kind(), dict(zip(names, map(_constant, node.inputs()), strict=False))


def _constant(value: Any) -> Any:
    return value.toIValue() if value.node().kind() == "prim::Constant" else UNKNOWN


def exported_operators(graph: torch.fx.Graph) -> Iterator[Operator]:
    for node in graph.nodes:
        if schema := getattr(node.target, "_schema", None):
            names = [argument.name for argument in schema.arguments]
            yield schema.name, dict(zip(names, node.args, strict=False)) | node.kwargs
