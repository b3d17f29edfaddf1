"""The `triton_python_backend_utils` that models import, with Triton's names and behaviour."""

import logging
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercet.model_repo.backends.triton import request as _request
from tercet.model_repo.backends.triton import response_sender as _sender
from tercet.model_repo.backends.triton.auto_complete import ModelConfig as ModelConfig
from tercet.model_repo.backends.triton.binding import TritonModelException as TritonModelException
from tercet.model_repo.backends.triton.binding import as_text
from tercet.model_repo.backends.triton.bls import is_model_ready as is_model_ready
from tercet.model_repo.backends.triton.bls import load_model as load_model
from tercet.model_repo.backends.triton.bls import unload_model as unload_model
from tercet.model_repo.backends.triton.custom_metrics import Metric as Metric
from tercet.model_repo.backends.triton.custom_metrics import MetricFamily as MetricFamily
from tercet.model_repo.backends.triton.request import InferenceRequest as InferenceRequest
from tercet.model_repo.backends.triton.request import InferenceTrace as InferenceTrace
from tercet.model_repo.backends.triton.request import PreferredMemory as PreferredMemory
from tercet.model_repo.backends.triton.response import InferenceResponse as InferenceResponse
from tercet.model_repo.backends.triton.response import TritonError as TritonError
from tercet.model_repo.backends.triton.tensor import Tensor as Tensor
from tercet.model_repo.backends.triton.tensor import numpy_to_triton_type as numpy_to_triton_type
from tercet.scheduler import tensors

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = _request.SEQUENCE_START
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = _request.SEQUENCE_END
TRITONSERVER_RESPONSE_COMPLETE_FINAL = _sender.COMPLETE_FINAL
TRITONSERVER_REQUEST_RELEASE_ALL = _request.RELEASE_ALL
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = _request.RELEASE_RESCHEDULE
TRITONSERVER_MEMORY_GPU = 0
TRITONSERVER_MEMORY_CPU = 1

_NUMPY_TYPES = {name: tensors.dtype_of(name).type for name in tensors.DATATYPES if name != "BF16"}
TRITON_STRING_TO_NUMPY: dict[str, type] = {
    tensors.to_config_type(name): bool if name == "BOOL" else numpy_type
    for name, numpy_type in _NUMPY_TYPES.items()
}
_log = logging.getLogger("tercet.model")
_model_dir = ""


class Logger:
    INFO = logging.INFO
    WARNING = logging.WARNING
    ERROR = logging.ERROR
    VERBOSE = logging.DEBUG

    @staticmethod
    def log(message: str, level: int = logging.INFO) -> None:
        _log.log(level, "%s", as_text(message, "") if isinstance(message, bytes) else message)

    log_info = staticmethod(partial(log, level=INFO))
    log_warn = staticmethod(partial(log, level=WARNING))
    log_error = staticmethod(partial(log, level=ERROR))
    log_verbose = staticmethod(partial(log, level=VERBOSE))


# As in typeshed, `| Any` stands for a None that a caller seldom needs to test for.
def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | Any:
    return _tensor_named(inference_request._inputs, name)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | Any:
    return _tensor_named(inference_response.output_tensors(), name)


def get_input_config_by_name(model_config: dict[str, Any], name: str) -> dict[str, Any] | Any:
    return next((entry for entry in model_config.get("input", ()) if entry["name"] == name), None)


def get_output_config_by_name(model_config: dict[str, Any], name: str) -> dict[str, Any] | Any:
    return next((entry for entry in model_config.get("output", ()) if entry["name"] == name), None)


def using_decoupled_model_transaction_policy(model_config: dict[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def get_model_dir() -> str:
    return _model_dir


def triton_string_to_numpy(triton_type_string: str) -> type:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> type | None:
    return dict(enumerate(_NUMPY_TYPES.values(), 1)).get(data_type)


def serialize_byte_tensor(input_tensor: NDArray[Any]) -> bytes:
    if tensors.datatype_of(input_tensor.dtype) != "BYTES":
        raise TritonModelException("cannot serialize bytes tensor: invalid datatype")
    return bytes(tensors.Tensor.from_numpy("", input_tensor).data)


def deserialize_bytes_tensor(encoded_tensor: bytes) -> NDArray[Any]:
    return np.array(list(tensors.unpack_strings(bytes(encoded_tensor))), object)


def _tensor_named(candidates: list[Tensor], name: str) -> Tensor | None:
    for tensor in candidates:
        if tensor._name == name:
            return tensor
    return None
