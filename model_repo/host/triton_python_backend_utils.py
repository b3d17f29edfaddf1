"""What a Triton Python model imports under this name. The names and behaviour are Triton's."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tercet.model_repo.host.auto_complete import ModelConfig as ModelConfig
from tercet.scheduler import tensors
from tercet.scheduler.errors import Code
from tercet.scheduler.messages import Parameters, Request, Response

if TYPE_CHECKING:
    from tercet.model_repo.host.sender import InferenceResponseSender
    from tercet.model_repo.host.session import Work

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1

_NUMPY_TYPES = {name: tensors.dtype_of(name).type for name in tensors.DATATYPES if name != "BF16"}
TRITON_STRING_TO_NUMPY: dict[str, type] = {
    tensors.to_config_type(name): bool if name == "BOOL" else numpy_type
    for name, numpy_type in _NUMPY_TYPES.items()
}
_SCHEDULER_PARAMETERS = ("priority", "timeout", "sequence_id", "sequence_start", "sequence_end")
_NOT_SUPPORTED = ("Metric", "MetricFamily", "load_model", "unload_model", "is_model_ready")
_log = logging.getLogger("tercet.model")
_model_dir = ""


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class TritonError:
    UNKNOWN = Code.UNKNOWN
    INTERNAL = Code.INTERNAL
    NOT_FOUND = Code.NOT_FOUND
    INVALID_ARG = Code.INVALID_ARG
    UNAVAILABLE = Code.UNAVAILABLE
    UNSUPPORTED = Code.UNSUPPORTED
    ALREADY_EXISTS = Code.ALREADY_EXISTS
    CANCELLED = Code.CANCELLED

    def __init__(self, message: str, code: Code = Code.INTERNAL) -> None:
        if not isinstance(message, str):
            raise TypeError(f"a TritonError's message must be a str, not {type(message).__name__}")
        self._message = message
        self._code = Code(code)

    def message(self) -> str:
        return self._message

    def code(self) -> Code:
        return self._code


class Tensor:
    __slots__ = ("_array", "_name")

    def __init__(self, name: str, array: NDArray[Any]) -> None:
        if type(array) is not np.ndarray:
            if not isinstance(array, np.ndarray | np.generic):
                raise TypeError(f"tensor '{name}' needs a NumPy array, not {type(array).__name__}")
            array = np.asarray(array)
        self._name = name
        self._array = array

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> NDArray[Any]:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return tensors.DATATYPES.index(tensors.datatype_of(self._array.dtype)) + 1

    def is_cpu(self) -> bool:
        return True


class InferenceRequest:
    """A request that the model is serving."""

    _work: Work
    _inputs: list[Tensor]
    _sender: InferenceResponseSender

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TritonModelException(
            "Tercet does not support business logic scripting (models that call models)"
        )

    @classmethod
    def _serving(cls, work: Work, sender: InferenceResponseSender) -> InferenceRequest:
        self = cls.__new__(cls)
        self._work = work
        self._inputs = [Tensor(tensor.name, tensor.to_numpy()) for tensor in work.request.inputs]
        self._sender = sender
        return self

    def inputs(self) -> list[Tensor]:
        return list(self._inputs)

    def request_id(self) -> str:
        return self._work.request.id

    def requested_output_names(self) -> set[str]:
        return set(self._work.request.outputs)

    def parameters(self) -> str:
        parameters = self._work.request.parameters
        own = {key: value for key, value in parameters.items() if key not in _SCHEDULER_PARAMETERS}
        return json.dumps(own, ensure_ascii=False, separators=(",", ":"))

    def correlation_id(self) -> object:
        return self._work.request.parameters.get("sequence_id", 0)

    def flags(self) -> int:
        parameters = self._work.request.parameters
        return bool(parameters.get("sequence_start")) + 2 * bool(parameters.get("sequence_end"))

    def timeout(self) -> int:
        return int(self._work.request.parameters.get("timeout", 0))

    def is_cancelled(self) -> bool:
        return self._work.cancelled

    def get_response_sender(self) -> InferenceResponseSender:
        return self._sender


class InferenceResponse:
    __slots__ = ("_error", "_outputs", "_parameters")

    def __init__(
        self,
        output_tensors: Iterable[Tensor] = (),
        error: TritonError | None = None,
        parameters: Parameters | None = None,
    ) -> None:
        self._outputs = list(output_tensors)
        for tensor in self._outputs:
            if not isinstance(tensor, Tensor):
                raise TypeError(f"output_tensors must hold Tensors, not {type(tensor).__name__}")
        if error is not None and not isinstance(error, TritonError):
            raise TypeError(f"error must be a TritonError, not {type(error).__name__}")
        self._error = error
        self._parameters = _checked_parameters(parameters) if parameters else {}

    def output_tensors(self) -> list[Tensor]:
        return list(self._outputs)

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters)

    def _answering(self, request: Request, *, final: bool) -> Response:
        if self._error is not None:
            return Response.failure(self._error.message(), self._error.code(), final=final)
        arrays = {tensor._name: tensor._array for tensor in self._outputs}
        outputs = [tensors.Tensor.from_numpy(n, arrays[n]) for n in request.outputs if n in arrays]
        return Response(outputs, final, self._parameters)


class Logger:
    INFO = logging.INFO
    WARNING = logging.WARNING
    ERROR = logging.ERROR
    VERBOSE = logging.DEBUG

    @staticmethod
    def log(message: str, level: int = logging.INFO) -> None:
        _log.log(level, "%s", message)

    @staticmethod
    def log_info(message: str) -> None:
        Logger.log(message, Logger.INFO)

    @staticmethod
    def log_warn(message: str) -> None:
        Logger.log(message, Logger.WARNING)

    @staticmethod
    def log_error(message: str) -> None:
        Logger.log(message, Logger.ERROR)

    @staticmethod
    def log_verbose(message: str) -> None:
        Logger.log(message, Logger.VERBOSE)


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return _tensor_named(inference_request._inputs, name)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return _tensor_named(inference_response.output_tensors(), name)


def get_input_config_by_name(model_config: dict[str, Any], name: str) -> dict[str, Any] | None:
    return next((entry for entry in model_config.get("input", ()) if entry["name"] == name), None)


def get_output_config_by_name(model_config: dict[str, Any], name: str) -> dict[str, Any] | None:
    return next((entry for entry in model_config.get("output", ()) if entry["name"] == name), None)


def using_decoupled_model_transaction_policy(model_config: dict[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def get_model_dir() -> str:
    return _model_dir


def triton_string_to_numpy(triton_type_string: str) -> type:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> type | None:
    return dict(enumerate(_NUMPY_TYPES.values(), 1)).get(data_type)


def numpy_to_triton_type(data_type: Any) -> int:
    return tensors.DATATYPES.index(tensors.datatype_of(np.dtype(data_type))) + 1


def serialize_byte_tensor(input_tensor: NDArray[Any]) -> bytes:
    if tensors.datatype_of(input_tensor.dtype) != "BYTES":
        raise TritonModelException("cannot serialize bytes tensor: invalid datatype")
    return tensors.Tensor.from_numpy("", input_tensor).data


def deserialize_bytes_tensor(encoded_tensor: bytes) -> NDArray[Any]:
    return np.array(list(tensors.unpack_strings(bytes(encoded_tensor))), object)


def __getattr__(name: str) -> object:
    if name in _NOT_SUPPORTED:
        raise AttributeError(f"Tercet does not support triton_python_backend_utils.{name}")
    raise AttributeError(f"module 'triton_python_backend_utils' has no attribute {name!r}")


def _tensor_named(candidates: list[Tensor], name: str) -> Tensor | None:
    for tensor in candidates:
        if tensor._name == name:
            return tensor
    return None


def _checked_parameters(parameters: Parameters) -> Parameters:
    for key, value in parameters.items():
        if type(key) is not str or type(value) not in (bool, int, float, str):
            raise TritonModelException(
                f"parameter {key!r} must have a str key, and a str, bool, int or float value"
            )
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise TritonModelException(f"parameter {key!r} does not fit in 64 bits")
        f"{key}{value}".encode()  # Refuse a lone surrogate here, where the model can be blamed.
    return dict(parameters)
