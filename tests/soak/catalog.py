"""The soak's models: their files, what each should answer, and which others it needs."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.support.grpc_loads import write_swell
from tests.support.repos import (
    DECOUPLED,
    X_TO_Y,
    parameter,
    step,
    tensor,
    write_ensemble,
    write_model,
)

SEQUENCE_IDLE = 3  # Seconds.

_TENSORS = "max_batch_size: 8\n" + X_TO_Y
_MANY = parameter("max_concurrency", 64)
_SEQUENCES = f"""max_batch_size: 8
{tensor("input", "x", dims="1")}{tensor("output", "y", dims="1")}
sequence_batching {{
  max_sequence_idle_microseconds: {SEQUENCE_IDLE * 1_000_000}
  oldest {{ max_candidate_sequences: 16 }}
  state {{ input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: [1]
    initial_state {{ name: "zero" data_type: TYPE_FP32 dims: [1] zero_data: true }} }}
}}
"""
# A name, its file in `models/`, and its config.
LOCAL = {
    "add_one": ("add_one", _TENSORS + "dynamic_batching {}\ninstance_group { count: 2 }\n"),
    "deaf": ("add_one", _TENSORS + parameter("cancel_grace_ms", 20)),
    "double": ("double", _TENSORS + _MANY),
    "cached": ("edition", _TENSORS + "response_cache { enable: true }\n"),
    "count": ("count", _TENSORS + DECOUPLED),
    "count_in_thread": ("count_in_thread", _TENSORS + DECOUPLED),
    "accumulate": ("accumulate", _SEQUENCES),
    "relay": ("relay", _TENSORS),
}
REMOTE = {
    "remote_double": ("double", _TENSORS + _MANY),
    "remote_count": ("count", _TENSORS + DECOUPLED),
    "remote_accumulate": ("accumulate", _SEQUENCES),
    "remote_caller": ("caller", _TENSORS + _MANY),
}
# Only the worker that is killed has this one, so at times it has no instance at all.
UNREPLICATED = "remote_caller"
_ENSEMBLES = {"chain": ("add_one", "remote_double", "double"), "flow": ("count", "double")}

ALL = [*LOCAL, *REMOTE, *_ENSEMBLES]


class Model(NamedTuple):
    name: str
    right: Callable  # y, from x. A stream's nth y is that of x + n.
    uses: tuple[str, ...] = ()  # Other models that it calls, and passes `hold` and `fail` to.
    also: tuple[str, ...] = ()  # The rest that it calls.

    @property
    def needs(self):
        return {self.name, *self.uses, *self.also}

    @property
    def controllable(self):
        """The models on its way that can be told to hold or to fail."""
        return self.uses or (self.name,)


UNARY = [
    Model("add_one", lambda x: x + 1),
    Model("double", lambda x: 2 * x),
    Model("remote_double", lambda x: 2 * x),
    Model("chain", lambda x: 4 * (x + 1), _ENSEMBLES["chain"]),
    Model("relay", lambda x: 2 * x, ("remote_double",)),
    Model("remote_caller", lambda x: 2 * (x + 1) + 1, ("add_one", "double"), ("count",)),
]
DEAF = Model("deaf", lambda x: x + 1)
STREAMS = [
    *(Model(name, lambda x: x) for name in ("count", "count_in_thread", "remote_count")),
    Model("flow", lambda x: 2 * x, also=_ENSEMBLES["flow"]),
]
SEQUENCES = ["accumulate", "remote_accumulate"]


def write_repositories(local, remote):
    for root, models in ((local, LOCAL), (remote, REMOTE)):
        for name, (file, config) in models.items():
            code = Path(__file__).with_name("models").joinpath(f"{file}.py").read_text()
            write_model(root, name, config, code)
    for name, models in _ENSEMBLES.items():
        tensors = ["x", *(f"after_{model}" for model in models[:-1]), "y"]
        write_ensemble(local, name, list(map(step, models, tensors, tensors[1:])), _TENSORS)
    write_swell(local)
    for name in LOCAL:
        write_edition(local, name, 0)


def write_edition(local, name, number):
    """Change a model's files, so that the next load replaces its processes."""
    (local / name / "1" / "edition").write_text(str(number))
