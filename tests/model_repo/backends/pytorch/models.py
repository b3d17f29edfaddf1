"""Small PyTorch models, and the ways to save them."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tests.support.repos import tensor, write_model

LIBTORCH = 'platform: "pytorch_libtorch"\n'
ROWS = torch.export.Dim("rows", min=1, max=64)


class Subtract(nn.Module):
    def forward(self, a, b):
        return a - b, a + b


class Pair(NamedTuple):
    low: Tensor
    high: Tensor


class Nested(nn.Module):
    def forward(self, pair: tuple[Tensor, Tensor], extra: dict[str, Tensor]):
        return {"difference": pair[0] - pair[1], "scaled": pair[0] * extra["scale"]}


def network():
    torch.manual_seed(0)
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 2)
    return nn.Sequential(*layers).eval()


def tensors(inputs, outputs, datatype="FP32", dims="-1"):
    listed = [("input", name) for name in inputs.split()]
    listed += [("output", name) for name in outputs.split()]
    return "".join(tensor(kind, name, datatype, dims) for kind, name in listed)


def save_script(root, name, config, model, example=None):
    """Script the model, or trace it if there is an example."""
    folder = write_model(root, name, config)
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated.
        script = torch.jit.script(model) if example is None else torch.jit.trace(model, example)
        script.save(folder / "model.pt")
    return folder.parent


def export(model, args, kwargs=None):
    """Export the model, with a free first dimension in each tensor."""
    shapes = torch.export.ShapesCollection()
    for leaf in torch.utils._pytree.tree_leaves((args, kwargs)):
        if isinstance(leaf, Tensor):
            shapes[leaf] = {0: ROWS}
    return torch.export.export(model, args, kwargs, dynamic_shapes=shapes)


def save_export(root, name, config, model, args, kwargs=None):
    folder = write_model(root, name, config)
    with warnings.catch_warnings(action="ignore"):
        torch.export.save(export(model, args, kwargs), folder / "model.pt2")
    return folder.parent


def save_compiled(root, name, config, model, args, kwargs=None):
    folder = write_model(root, name, config)
    with warnings.catch_warnings(action="ignore"):
        program = export(model, args, kwargs)
        torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))
    return folder.parent


NETWORK_CODE = """
from torch import nn

class Block(nn.Linear):
    def __init__(self):
        super().__init__(4, 8)

class Network(nn.Sequential):
    def __init__(self):
        super().__init__(Block(), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 2))
"""


def save_network(root, form, extra="", device="cpu"):
    """Save `network()` in one of the four forms, as a model of that name."""
    config = tensor("input", "input", dims=4) + tensor("output", "scores", dims=2)
    config += 'backend: "pytorch" max_batch_size: 8\n' + extra
    model, example = network().to(device), (torch.ones(2, 4, device=device),)
    if form == "script":
        return save_script(root, form, config, model.train())
    if form in ("exported", "compiled"):
        save = save_export if form == "exported" else save_compiled
        return save(root, form, config, model, example)
    folder = write_model(root, form, config + ' runtime: "model.py"', NETWORK_CODE)
    torch.save(model.state_dict(), folder / "model.pt")
    return folder.parent
