"""The adapter for each value of the YAML's `engine`."""

from tercet.server.llm.proxy.adapters.llama_cpp import LlamaCppAdapter
from tercet.server.llm.proxy.adapters.tensorrt_llm import TensorRtLlmAdapter
from tercet.server.llm.proxy.adapters.tercet_llm import TercetAdapter
from tercet.server.llm.proxy.adapters.vllm import VllmAdapter
from tercet.server.llm.proxy.config import Engine
from tercet.server.llm.proxy.request import Adapter

ADAPTERS: dict[Engine, type[Adapter]] = {
    "tercet": TercetAdapter,
    "tensorrt-llm": TensorRtLlmAdapter,
    "vllm": VllmAdapter,
    "llama.cpp": LlamaCppAdapter,
}
