"""Write model repositories for tests."""

import shutil
import textwrap
from pathlib import Path

PROBES = Path(__file__).with_name("probes")


def tensor(kind, name, datatype="FP32", dims="-1", extra=""):
    return f'{kind} {{ name: "{name}" data_type: TYPE_{datatype} dims: [{dims}] {extra} }}\n'


def parameter(name, value):
    return f'parameters {{ key: "{name}" value {{ string_value: "{value}" }} }}\n'


X_TO_Y = tensor("input", "x") + tensor("output", "y")
DECOUPLED = "model_transaction_policy { decoupled: true }\n"


def write_model(root, name, config=None, code=None, version=1):
    folder = root / name / str(version)
    folder.mkdir(parents=True, exist_ok=True)
    if config is not None:
        (folder.parent / "config.pbtxt").write_text(textwrap.dedent(config))
    if code is not None:
        (folder / "model.py").write_text(textwrap.dedent(code))
    shutil.copy(PROBES / "journal.py", folder)
    return folder


def write_probe(root, name, kind="triton", extra=""):
    """`kind` names a file in `probes/`, which says what the model can be told to do."""
    config = X_TO_Y + (DECOUPLED if kind == "producer" else "") + extra
    return write_model(root, name, config, (PROBES / f"{kind}.py").read_text())


def write_identity(root, name, datatype="FP32", dims="-1", extra=""):
    tensors = tensor("input", "INPUT0", datatype, dims) + tensor(
        "output", "OUTPUT0", datatype, dims
    )
    return write_model(root, name, 'backend: "identity"\n' + tensors + extra)


def step(model, source, target):
    return (
        f'  step {{ model_name: "{model}" model_version: -1\n'
        f'    input_map {{ key: "x" value: "{source}" }}\n'
        f'    output_map {{ key: "y" value: "{target}" }} }}\n'
    )


def write_ensemble(root, name, steps, tensors=X_TO_Y, limit=None):
    limited = "" if limit is None else f"  max_inflight_requests: {limit}\n"
    scheduling = "ensemble_scheduling {\n" + "".join(steps) + limited + "}\n"
    return write_model(root, name, 'platform: "ensemble"\n' + tensors + scheduling)


def write_chain(root, name, *models, limit=None):
    """An ensemble that passes x through the models in turn."""
    names = ["x", *(f"t{index}" for index in range(1, len(models))), "y"]
    steps = [step(model, *names[index : index + 2]) for index, model in enumerate(models)]
    return write_ensemble(root, name, steps, limit=limit)
