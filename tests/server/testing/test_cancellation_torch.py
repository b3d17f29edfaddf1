"""`check_cancellation` stops a model at its PyTorch modules, as a host does."""

import numpy as np
import pytest

from tercet.testing import check_cancellation
from tests.support.repos import DECOUPLED, X_TO_Y, write_model

torch = pytest.importorskip("torch")

CODE = """
import torch

encoder, decoder = torch.nn.Linear(1, 64), torch.nn.Linear(64, 1)
cache = []

@torch.no_grad()
def infer(x):
    {}
    cache.append(encoder(torch.from_numpy(x)))
    yield decoder(cache[0]).numpy()
    cache.clear()
"""


def test_modules_are_stopping_points(tmp_path):
    def sweep(name, first_line):
        folder = write_model(tmp_path, name, X_TO_Y + DECOUPLED, CODE.format(first_line)).parent
        return check_cancellation(
            folder, {"x": np.float32([1])}, {"x": np.float32([900])}, within=60
        )

    lines = [point.split(":")[1] for point in sweep("correct", "cache.clear()")]
    assert lines == ["10", "11", "11"]
    with pytest.raises(AssertionError, match=r"model.py:11: yield decoder.*\n.*answer is wrong"):
        sweep("stale", "pass")
    assert not torch.nn.modules.module._global_forward_pre_hooks
