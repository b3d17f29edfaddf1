"""Triton's settings for an ONNX model, as ONNX Runtime's options and execution providers."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from tercet.model_repo.backends.parameters import (
    DEFAULT_BATCH_SIZE,
    boolean_parameter,
    whole_parameter,
)
from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.problems import Problem, config_error

Providers = dict[str, dict[str, str]]  # Each has its options. The first is preferred.

CUDA = "CUDAExecutionProvider"
SHRINKAGE = "memory.enable_memory_arena_shrinkage"
SHARED_POOL = "enable-global-threadpool"
_INITIALIZERS = "session.use_device_allocator_for_initializers"
_SWITCHES = {"enable_mem_arena": "enable_cpu_mem_arena", "enable_mem_pattern": "enable_mem_pattern"}
_THREADS = {
    "intra_op_thread_count": "intra_op_num_threads",
    "inter_op_thread_count": "inter_op_num_threads",
}
_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}
_ACCELERATORS = {
    "gpu_execution_accelerator": {"tensorrt": "TensorrtExecutionProvider", "cuda": CUDA},
    "cpu_execution_accelerator": {"openvino": "OpenVINOExecutionProvider"},
}
# These parameters are options of the CUDA provider. Some are numbers that stand for these words.
_CUDA_PARAMETERS = {
    "cudnn_conv_algo_search": ("EXHAUSTIVE", "HEURISTIC", "DEFAULT"),
    "arena_extend_strategy": ("kNextPowerOfTwo", "kSameAsRequested"),
    "do_copy_in_default_stream": (),
    "gpu_mem_limit": (),
}
_TENSORRT_NAMES = {
    "max_workspace_size_bytes": "trt_max_workspace_size",
    "int8_calibration_table_name": "trt_int8_calibration_table_name",
    "int8_use_native_calibration_table": "trt_int8_use_native_calibration_table",
}
_TENSORRT_SWITCHES = (  # The names of TensorRT's boolean options end like this.
    "_enable",
    "_native_calibration_table",
    "_subgraphs",
    "_engine_build",
    "_fallback",
    "_force_timing_cache",
    "_build_log",
    "_context_model",
)
PARAMETERS = {*_THREADS, *_SWITCHES, *_CUDA_PARAMETERS, _INITIALIZERS, SHRINKAGE, "execution_mode"}


def used_settings(given: dict[str, str]) -> list[str]:
    """Name the --backend-config settings that take effect. Thread counts need the shared pool."""
    shares_pool = given.get(SHARED_POOL, "").lower() in ("1", "true", "on")
    return [DEFAULT_BATCH_SIZE, *([SHARED_POOL, *_THREADS] if shares_pool else [])]


def session_options(onnxruntime: Any, load: link.Load) -> Any:
    config, options = load.config, onnxruntime.SessionOptions()
    for name, option in _THREADS.items():
        own = whole_parameter(config, name)
        setattr(
            options, option, load.settings.get(name, 0) if SHARED_POOL in load.settings else own
        )
    # The server puts this instance's share of the cores here, which only recent releases read.
    share = int(os.environ.get("ORT_INTRA_OP_NUM_THREADS") or 0)
    options.intra_op_num_threads = options.intra_op_num_threads or share
    if _choice(config, "execution_mode", 2):
        options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    for name, option in _SWITCHES.items():
        if name in config["parameters"]:
            setattr(options, option, boolean_parameter(config, name))
    if boolean_parameter(config, _INITIALIZERS):
        options.add_session_config_entry(_INITIALIZERS, "1")
    level = _LEVELS.get(config.get("optimization", {}).get("graph", {}).get("level"))
    if level is not None:
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    # Threads that spin after a run take the cores from the server and the next step.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def choose_providers(load: link.Load, available: Collection[str]) -> Providers:
    """Return the providers that the config wants for this instance, whether available or not."""
    on_gpu = load.instance_kind == "GPU" or (load.instance_kind == "AUTO" and CUDA in available)
    asked = load.config.get("optimization", {}).get("execution_accelerators", {})
    given: dict[str, Mapping[str, str]] = {}
    for side, known in _ACCELERATORS.items():
        for index, entry in enumerate(asked.get(side, ())):
            if entry["name"] not in known:
                message = f"unknown Execution Accelerator '{entry['name']}' is requested"
                at = ("optimization", "execution_accelerators", side, index)
                raise config_error(message, *at, hint=f"a {side} is {' or '.join(known)}")
            given[entry["name"]] = entry["parameters"]
    providers: Providers = {}
    device = {"device_id": str(load.device)}
    if on_gpu and "tensorrt" in given:
        providers["TensorrtExecutionProvider"] = _tensorrt(given["tensorrt"]) | device
    if on_gpu:
        providers[CUDA] = _cuda(load.config) | dict(given.get("cuda", {})) | device
    if "openvino" in given:
        providers["OpenVINOExecutionProvider"] = {"device_type": "CPU"}
    return providers | {"CPUExecutionProvider": {}}


def check_gpu(load: link.Load, available: Collection[str], used: Collection[str]) -> None:
    """Refuse a KIND_GPU instance for which ONNX Runtime has silently fallen back to the CPU."""
    if load.instance_kind != "GPU" or CUDA in used:
        return
    if CUDA in available:
        problem = f"{CUDA} did not start on GPU {load.device}"
        remedy = "check the driver, the CUDA and cuDNN libraries and `gpus`"
    else:
        problem = f"this ONNX Runtime has no {CUDA}"
        remedy = "install onnxruntime-gpu in place of onnxruntime"
    raise config_error(
        f"the instance group specifies KIND_GPU but no GPUs are available: {problem}",
        "instance_group",
        hint=f"{remedy}, or use KIND_CPU with no `gpus`",
    )


def provider_notes(load: link.Load, wanted: Providers, used: Collection[str]) -> list[Problem]:
    notes = [
        Problem(
            f"ONNX Runtime has no working {name} here, so the model runs without it",
            field=("instance_group",) if name == CUDA else ("optimization",),
        )
        for name in wanted
        if name not in used
    ]
    asked = load.config.get("optimization", {}).get("execution_accelerators", {})
    if asked.get("gpu_execution_accelerator") and CUDA not in wanted:
        message = "'gpu_execution_accelerator' has no effect on the CPU"
        notes.append(Problem(message, field=("optimization", "execution_accelerators")))
    return notes


def _cuda(config: link.Config) -> dict[str, str]:
    return {
        name: words[_choice(config, name, len(words))] if words else parameter["string_value"]
        for name, words in _CUDA_PARAMETERS.items()
        if (parameter := config["parameters"].get(name))
    }


def _tensorrt(parameters: Mapping[str, str]) -> dict[str, str]:
    options = {}
    for key, value in parameters.items():
        if key != "precision_mode":
            if key.endswith(_TENSORRT_SWITCHES):  # Python's binding takes no digits for these.
                value = str(value.lower() in ("1", "true", "on"))
            options[_TENSORRT_NAMES.get(key, key)] = value
        elif value in ("FP16", "BF16", "INT8"):
            options[f"trt_{value.lower()}_enable"] = "True"
        elif value != "FP32":
            raise config_error(f"unsupported precision mode '{value}' is requested", "optimization")
    return options


def _choice(config: link.Config, name: str, choices: int) -> int:
    if (number := whole_parameter(config, name)) >= choices:
        message = f"parameter '{name}' must be from 0 to {choices - 1}; got {number}"
        raise config_error(message, "parameters", name)
    return number
