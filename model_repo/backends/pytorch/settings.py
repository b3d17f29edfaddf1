"""Triton's parameters and instance kinds for a PyTorch model."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from tercet.model_repo.backends.parameters import boolean_parameter, text_parameter, whole_parameter
from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.problems import config_error

INFERENCE_MODE, CACHE_CLEANING = "INFERENCE_MODE", "ENABLE_CACHE_CLEANING"
_THREADS: dict[tuple[str, str], Callable[[int], object]] = {
    ("INTRA_OP_THREAD_COUNT", "NUM_THREADS"): torch.set_num_threads,
    ("INTER_OP_THREAD_COUNT", "NUM_INTEROP_THREADS"): torch.set_num_interop_threads,
}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_C: Any = torch._C
_SWITCHES: dict[str, Callable[[bool], object]] = {
    "DISABLE_OPTIMIZED_EXECUTION": lambda off: _C._set_graph_executor_optimize(not off),
    "DISABLE_CUDNN": lambda off: _C._set_cudnn_enabled(not off),
    "ENABLE_JIT_EXECUTOR": _C._jit_set_profiling_executor,
    "ENABLE_JIT_PROFILING": _C._jit_set_profiling_mode,
    "ENABLE_TENSOR_FUSER": _C._jit_set_texpr_fuser_enabled,
}
PARAMETERS = {
    *(name for names in _THREADS for name in names),
    *_SWITCHES,
    INFERENCE_MODE,
    CACHE_CLEANING,
    "EXECUTION_ENV_PATH",
}


def apply(config: link.Config) -> None:
    """Set PyTorch's global options, which here reach only this instance's process."""
    for names, set_count in _THREADS.items():
        given = [name for name in names if text_parameter(config, name) not in ("", "0", "-1")]
        if given:
            set_count(whole_parameter(config, given[0]))
    for name, switch in _SWITCHES.items():
        if name in config["parameters"]:
            switch(boolean_parameter(config, name))


def keep_freed_memory() -> None:
    """Have glibc keep one run's freed tensors for the next.

    PyTorch has no allocator of its own on the CPU, and faulting in fresh pages takes a tenth or
    more of ResNet-50's time.
    """
    if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # This is the most that glibc allows.
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def choose_device(load: link.Load) -> torch.device | None:
    """Return the instance's device, or None for KIND_MODEL, whose model is not moved."""
    kind = load.instance_kind
    if kind == "MODEL":
        return None
    if kind == "CPU" or (kind == "AUTO" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if load.device >= (count := torch.cuda.device_count()):
        problem = f"has gpu {load.device}, but PyTorch sees only {count}"
        remedy = "check `gpus` and CUDA_VISIBLE_DEVICES"
        if not count:
            problem = "specifies KIND_GPU but no GPUs are available"
            remedy = "check the driver" if torch.version.cuda else "install PyTorch with CUDA"
        hint = f"{remedy}, or use KIND_CPU with no `gpus`"
        raise config_error(f"the instance group {problem}", "instance_group", hint=hint)
    torch.cuda.set_device(load.device)  # A model's own `.cuda()` then means this GPU.
    return torch.device("cuda", load.device)
