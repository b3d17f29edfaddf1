"""Llama-family language models, with continuous batching over a pool of KV blocks."""

from importlib.util import find_spec

from tercet.model_repo.host.backend import Backend
from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.problems import LoadError, Problem

_PACKAGES = (
    *("httpx2", "huggingface_hub", "jinja2", "llguidance", "onnx"),
    *("onnxruntime", "safetensors", "tokenizers", "yaml"),
)


def require() -> None:
    """Raise `LoadError` unless the `llm` extra is installed."""
    for package in _PACKAGES:
        if find_spec(package) is None:
            hint = "in Tercet's checkout: pip install '.[llm]'"
            raise LoadError(Problem(f"language models need {package}", hint))


def open_llm(load: link.Load) -> Backend:
    require()
    from tercet.model_repo.backends.llm.backend import LlmBackend

    return LlmBackend(load)
