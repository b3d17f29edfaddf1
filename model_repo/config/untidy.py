"""Mend the likely mistakes in a config that Triton tolerates, and return a note on each."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from tercet.model_repo.config.source import NOT_UTF8, UNREADABLE, ConfigSource
from tercet.model_repo.ipc.problems import Problem


def tidy(config: Any, folder: Path) -> list[Problem]:
    notes = []
    for index, sample in enumerate(config.model_warmup):
        if not sample.batch_size:
            message = f"warmup sample '{sample.name}' is skipped, as it has no batch_size"
            notes.append(Problem(message, "add `batch_size: 1`", field=("model_warmup", index)))
    oldest = config.sequence_batching.oldest
    if oldest.preserve_ordering and config.model_transaction_policy.decoupled:
        at = ("sequence_batching", "oldest", "preserve_ordering")
        notes.append(Problem("'preserve_ordering' has no effect on a decoupled model", field=at))
    for kind in ("input", "output"):
        tensors = getattr(config, kind)
        names = [tensor.name for tensor in tensors]
        for index, name in reversed(list(enumerate(names))):
            if name and names.index(name) < index:
                message = f"model {kind} '{name}' is listed twice, and the first one counts"
                notes.append(Problem(message, "remove one", field=(kind, index, "name")))
                del tensors[index]
    for file in (folder / y.label_filename for y in config.output if y.label_filename):
        with suppress(OSError, ValueError):  # The load reports that.
            before, found, _ = file.read_text("utf-8", errors="replace").partition(UNREADABLE)
            if found:
                line = before.count("\n") + 1
                notes.append(Problem(NOT_UTF8, "save it as UTF-8", str(file), line))
    return notes


def fill_step_versions(
    config: Any, folder: Path, source: ConfigSource, override: str | None
) -> list[Problem]:
    """Give the latest version to each step that has no `model_version` and no version 0.

    To Triton, such a step means version 0, and so it fails.
    """
    notes, lines, given = [], source.lines(), _steps_of(override)
    for index, step in enumerate(config.ensemble_scheduling.step):
        at = ("ensemble_scheduling", "step", index)
        if override is None:
            is_written = (*at, "model_version") in lines
        else:
            is_written = "model_version" in given[index] or "modelVersion" in given[index]
        if is_written or any(p.parent.name == step.model_name for p in folder.parent.glob("*/0")):
            continue
        step.model_version = -1
        message = f"step {index} has no model_version, so it runs the latest '{step.model_name}'"
        notes.append(Problem(message, "add `model_version: -1`, which Triton needs", field=at))
    return notes


def _steps_of(override: str | None) -> Any:
    config = json.loads((override or "{}").removeprefix("\N{BYTE ORDER MARK}"))
    return config.get("ensemble_scheduling", config.get("ensembleScheduling", {})).get("step")
