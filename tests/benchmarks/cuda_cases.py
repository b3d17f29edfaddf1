"""For each bundled kernel: inputs too large for a GPU's cache, and the same job in PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.cuda.support import unit_vectors

STEPS = 500


class Case(NamedTuple):
    inputs: dict
    in_torch: Callable
    traffic: int  # The bytes that it cannot avoid reading and writing, if memory bounds it.
    megabytes: int
    usual_rows: int  # How many of the rows make a batch that a server would see.
    corpus: np.ndarray | None = None


def floats(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def add_sub(tiny):
    def in_torch(torch, INPUT0, INPUT1):
        return {"OUTPUT0": INPUT0 + INPUT1, "OUTPUT1": INPUT0 - INPUT1}

    a, b = floats(2, 2, 99) if tiny else floats(2, 512, 1 << 16)
    return Case({"INPUT0": a, "INPUT1": b}, in_torch, 4 * a.nbytes, 520, 16)


def pool(tiny):
    def in_torch(torch, hidden, mask):
        sums = torch.bmm(mask.float()[:, None], hidden)[:, 0]
        return {"output": torch.nn.functional.normalize(sums)}

    hidden = floats(2, 9, 384) if tiny else floats(1024, 256, 384)
    mask = np.ones(hidden.shape[:2], np.int64)
    return Case({"hidden": hidden, "mask": mask}, in_torch, hidden.nbytes + mask.nbytes, 400, 32)


def resize(tiny):
    def in_torch(torch, image):
        if not constants:
            for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]):
                constants.append(255 * torch.tensor(values, device=image.device)[:, None, None])
        planes = image.permute(0, 3, 1, 2).float()
        small = torch.nn.functional.interpolate(planes, (224, 224), mode="bilinear")
        return {"pixels": small.sub_(constants[0]).div_(constants[1])}

    constants = []
    shape = (1, 30, 301, 3) if tiny else (256, 400, 400, 3)  # Every pixel of these is read.
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    return Case({"image": image}, in_torch, image.nbytes + len(image) * 3 * 224 * 224 * 4, 300, 16)


def search(tiny):
    def in_torch(torch, query, corpus):
        return {"scores": torch.topk(query @ corpus.T, 10).values}

    corpus = unit_vectors(99 if tiny else 500_000, 384)
    return Case({"query": unit_vectors(8, 384, seed=1)}, in_torch, corpus.nbytes, 256, 8, corpus)


def heat(tiny):
    def in_torch(torch, plates):
        plates = plates.clone()
        for _ in range(STEPS):
            vertical = plates[:, :-2, 1:-1] + plates[:, 2:, 1:-1]
            plates[:, 1:-1, 1:-1] = (vertical + plates[:, 1:-1, :-2] + plates[:, 1:-1, 2:]) / 4
        return {"temperatures": plates}

    return Case({"plates": floats(1, 9, 9) if tiny else floats(128, 128, 128)}, in_torch, 0, 17, 8)


CASES = {
    "cuda_add_sub": add_sub,
    "embed_pool": pool,
    "resize": resize,
    "search": search,
    "heat": heat,
}
