"""The `pytorch` backend on a real GPU. PyTorch cannot run on the emulated driver."""

import numpy as np
import pytest

from tests.cuda.conftest import ON_GPU
from tests.support.http import given, probe_body
from tests.support.server import serve, wait_for

if not ON_GPU:
    pytest.skip("run `python -m tests.cuda` on a GPU", allow_module_level=True)
torch = pytest.importorskip("torch")
if not torch.cuda.is_available():
    pytest.skip("PyTorch has no GPU", allow_module_level=True)

from tests.model_repo.backends.pytorch import models  # noqa: E402

GPU = "instance_group { kind: KIND_GPU }"


class Where(torch.nn.Module):
    """It tells whether its input and its weights are on a GPU, and loops if the input is not 0."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, x):
        if bool(x.sum() > 0):
            print("looping")
        while bool(x.sum() > 0):
            x = x + 1
        return torch.tensor([float(x.is_cuda), float(self.weight.is_cuda)])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for form in ("script", "exported", "eager"):  # These are saved on the CPU, and must be moved.
        models.save_network(root, form, GPU)
    models.save_network(root, "compiled", GPU, "cuda")
    for kind in ("GPU", "AUTO", "CPU", "MODEL"):
        config = models.tensors("x", "y") + f"instance_group {{ kind: KIND_{kind} }}"
        models.save_script(root, kind, config, Where().cuda())
    with serve(root) as server:
        yield server


@pytest.mark.parametrize("form", ["script", "exported", "eager", "compiled"])
def test_each_form_gives_pytorchs_answers(server, form):
    x = torch.randn(3, 4)
    answer = server.http.infer(form, {"inputs": [given("input", x.tolist(), shape=[3, 4])]})
    np.testing.assert_allclose(answer.data(), models.network()(x).detach().ravel(), atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "expected"), [("GPU", [1, 1]), ("AUTO", [1, 1]), ("CPU", [0, 0]), ("MODEL", [0, 1])]
)
def test_the_kind_places_the_inputs_and_the_weights(server, kind, expected):
    assert server.http.infer(kind, probe_body(x=[0])).data() == expected


def test_a_hang_up_stops_a_loop(server):
    pending = server.http.start("GPU", probe_body(x=[1]))
    wait_for(lambda: "looping" in server.output)
    pending.hang_up()
    assert server.http.infer("GPU", probe_body(x=[0])).data() == [1, 1]
