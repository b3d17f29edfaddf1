"""The sentence embedding pipeline: the bundled models in `embedding/`, plus downloaded weights."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.model_repo.ipc.scratch import Scratch

HUB_MODEL = "Xenova/all-MiniLM-L6-v2"
_TEMPLATE = Path(__file__).resolve().parents[1] / "embedding"
_FILES = {
    "tokenizer.json": "embed_tokenize/1/tokenizer.json",
    "onnx/model.onnx": "embed_minilm/1/model.onnx",
}


@contextmanager
def embedding_repository() -> Iterator[Path]:
    """Make a repository that lasts for the block. The weights stay in Hugging Face's cache."""
    for package in ("huggingface_hub", "onnxruntime", "tokenizers"):
        if find_spec(package) is None:
            hint = "in Tercet's checkout: pip install '.[onnx]'"
            raise LoadError(Problem(f"the embedding pipeline needs {package}", hint))
    downloads = {target: _download(name) for name, target in _FILES.items()}
    scratch = Scratch("embedding")
    try:
        root = shutil.copytree(_TEMPLATE, scratch.path / "embedding")
        for target, file in downloads.items():
            (root / target).parent.mkdir(exist_ok=True)
            (root / target).symlink_to(file)
        yield root
    finally:
        scratch.remove()


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(HUB_MODEL, name)).absolute()
    except Exception as error:  # Its errors share no base class.
        hint = "check the network; after one download, HF_HUB_OFFLINE=1 works without it"
        raise LoadError(Problem(f"cannot download {name} of {HUB_MODEL}: {error}", hint)) from None
