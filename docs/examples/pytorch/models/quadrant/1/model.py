"""Serves the TorchScript `model.pt` beside it, as Triton's PyTorch backend would.

Nothing here is particular to one network: the config lists `forward`'s arguments and results, in
their order.
"""

from pathlib import Path

import torch

import tercet

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
network = torch.jit.load(Path(__file__).with_name("model.pt"), map_location=DEVICE).eval()


async def infer(context: tercet.Context, **inputs):
    arguments = [torch.tensor(inputs[t["name"]], device=DEVICE) for t in context.config["input"]]
    with torch.inference_mode():
        results = network(*arguments)
    results = [results] if isinstance(results, torch.Tensor) else results
    names = [tensor["name"] for tensor in context.config["output"]]
    return {name: result.cpu().numpy() for name, result in zip(names, results, strict=True)}
