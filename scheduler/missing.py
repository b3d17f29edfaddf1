"""Tensors that an ensemble's request will never have, and the reason for each.

A step may leave out an output, and every step that requires it is then skipped. That is how an
ensemble branches.
"""

from collections.abc import Iterable, Mapping, Sequence

import msgspec

from tercet.scheduler.spec import ModelSpec, StepSpec

# The response parameter that maps each missing output to its reason, as a JSON object.
PARAMETER = "missing_outputs"
_SO = ", so "


def left_out(by: str, tensors: Iterable[str]) -> dict[str, str]:
    return {name: f"{by} left out '{name}'" for name in sorted(tensors)}


def skipped(step: StepSpec, model: ModelSpec, missing: Mapping[str, str]) -> dict[str, str]:
    """Return the step's outputs if it lacks a required input, each with the omission to blame."""
    for name, source in step.inputs.items():
        if source in missing and not model.inputs[name].optional:
            why = f"{missing[source].partition(_SO)[0]}{_SO}step '{step.model}' was skipped"
            return dict.fromkeys(step.outputs.values(), why)
    return {}


def was_skipped(why: str) -> bool:
    return _SO in why


def encode(missing: Mapping[str, str], outputs: Sequence[str]) -> str:
    return msgspec.json.encode({n: missing[n] for n in outputs if n in missing}).decode()
