"""What a Triton Python model imports under this name. The names and behaviour are Triton's."""

from __future__ import annotations

import json
import logging
import operator
from collections.abc import Awaitable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
from numpy.typing import NDArray

from tercet.model_repo.backends.triton import dlpack
from tercet.model_repo.backends.triton.auto_complete import ModelConfig as ModelConfig
from tercet.model_repo.backends.triton.binding import TritonModelException as TritonModelException
from tercet.model_repo.backends.triton.binding import as_text
from tercet.model_repo.backends.triton.custom_metrics import Metric as Metric
from tercet.model_repo.backends.triton.custom_metrics import MetricFamily as MetricFamily
from tercet.scheduler import tensors
from tercet.scheduler.errors import Code
from tercet.scheduler.messages import Parameters, Request, Response

if TYPE_CHECKING:
    from tercet.model_repo.backends.triton.bls import Outcome, ResponseIterator
    from tercet.model_repo.backends.triton.response_sender import InferenceResponseSender
    from tercet.model_repo.host.session import Work

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1
TRITONSERVER_REQUEST_RELEASE_ALL = 1
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 2
TRITONSERVER_MEMORY_GPU = 0
TRITONSERVER_MEMORY_CPU = 1

_NUMPY_TYPES = {name: tensors.dtype_of(name).type for name in tensors.DATATYPES if name != "BF16"}
TRITON_STRING_TO_NUMPY: dict[str, type] = {
    tensors.to_config_type(name): bool if name == "BOOL" else numpy_type
    for name, numpy_type in _NUMPY_TYPES.items()
}
_SCHEDULER_PARAMETERS = ("priority", "timeout", "sequence_id", "sequence_start", "sequence_end")
_SEQUENCE_FLAGS = {
    "sequence_start": TRITONSERVER_REQUEST_FLAG_SEQUENCE_START,
    "sequence_end": TRITONSERVER_REQUEST_FLAG_SEQUENCE_END,
}
_log = logging.getLogger("tercet.model")
_model_dir = ""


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
        self._message = as_text(message, "a TritonError's message")
        self._code = Code(code)

    def message(self) -> str:
        return self._message

    def code(self) -> Code:
        return self._code


class Tensor:
    """As in Triton, it shares a contiguous array of numbers, and copies any other at once."""

    __slots__ = ("_array", "_name", "_strings")

    def __init__(self, name: str, array: NDArray[Any]) -> None:
        if type(array) is not np.ndarray:
            if not isinstance(array, np.ndarray | np.generic):
                raise TypeError(f"tensor '{name}' needs a NumPy array, not {type(array).__name__}")
            array = np.asarray(array)
        self._name = name if type(name) is str else as_text(name, "a tensor's name")
        self._array = array if array.flags.c_contiguous else array.copy()
        is_text = array.dtype.kind in "OSUT"
        self._strings = tensors.Tensor.from_numpy(self._name, array) if is_text else None

    @classmethod
    def _received(cls, tensor: tensors.Tensor) -> Tensor:
        self = cls.__new__(cls)
        self._name, self._array = tensor.name, tensor.to_numpy()
        self._strings = tensor if tensor.datatype == "BYTES" else None
        return self

    def _to_send(self) -> tensors.Tensor:
        return self._strings or tensors.Tensor.from_numpy(self._name, self._array)

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> NDArray[Any]:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return numpy_to_triton_type(self._array.dtype)

    def is_cpu(self) -> bool:
        return True

    @staticmethod
    def from_dlpack(name: str, tensor: object) -> Tensor:
        """From a DLPack capsule, or anything with `__dlpack__`, in the CPU's memory."""
        return Tensor(name, dlpack.from_capsule(name, tensor))

    def to_dlpack(self) -> Any:
        return dlpack.to_capsule(self._array)

    def __dlpack__(self, stream: object = None, **options: object) -> Any:
        return dlpack.to_capsule(self._array.copy() if options.get("copy") else self._array)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU, 0


@dataclass(frozen=True, slots=True)
class PreferredMemory:
    """Accepted, with no effect: every tensor is in the CPU's memory."""

    preferred_memory_type: int
    preferred_device_id: int = 0


@dataclass(frozen=True, slots=True)
class InferenceTrace:
    _context: dict[str, str] | None = None

    def get_context(self) -> str | None:
        """The request's span as W3C headers, in JSON, if it is traced."""
        return json.dumps(self._context) if self._context else None


class InferenceRequest:
    """A request that the model is serving, or one that it makes of another model."""

    _work: Work | None = None
    _sender: InferenceResponseSender | None = None
    _model = ""
    _version: int | None = None

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] | None = None,
        requested_output_names: Iterable[str] | None = None,
        model_name: str | bytes | None = None,
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: Parameters | None = None,
    ) -> None:
        if inputs is None or requested_output_names is None or model_name is None:
            raise TypeError("InferenceRequest needs inputs, requested_output_names and model_name")
        self._inputs = _checked_tensors("inputs", inputs)
        self._model = as_text(model_name, "model_name")
        self._version = None if model_version == -1 else operator.index(model_version)
        parameters = {} if parameters is None else _checked_parameters(parameters)
        if isinstance(correlation_id, str):
            correlation_id = as_text(correlation_id, "correlation_id")
        else:
            correlation_id = operator.index(correlation_id)
        if correlation_id:
            parameters["sequence_id"] = correlation_id
        if timeout:
            parameters["timeout"] = operator.index(timeout)
        outputs = tuple(
            dict.fromkeys(as_text(n, "an output's name") for n in requested_output_names)
        )
        self._request = Request([], outputs, as_text(request_id, "request_id"), parameters)
        self.set_flags(flags)

    @classmethod
    def _serving(cls, work: Work, sender: InferenceResponseSender) -> InferenceRequest:
        self = cls.__new__(cls)
        self._work = work
        self._request = work.request
        self._inputs = [Tensor._received(tensor) for tensor in work.request.inputs]
        self._sender = sender
        return self

    def inputs(self) -> list[Tensor]:
        return list(self._inputs)

    def request_id(self) -> str:
        return self._request.id

    def requested_output_names(self) -> set[str]:
        return set(self._request.outputs)

    def parameters(self) -> str:
        parameters = self._request.parameters
        own = {key: value for key, value in parameters.items() if key not in _SCHEDULER_PARAMETERS}
        return json.dumps(own, ensure_ascii=False, separators=(",", ":"))

    def correlation_id(self) -> Any:
        return self._request.parameters.get("sequence_id", 0)

    def flags(self) -> int:
        parameters = self._request.parameters
        return bool(parameters.get("sequence_start")) + 2 * bool(parameters.get("sequence_end"))

    def set_flags(self, flags: int) -> None:
        for name, flag in _SEQUENCE_FLAGS.items():
            self._request.parameters.pop(name, None)
            if flags & flag:
                self._request.parameters[name] = True

    def timeout(self) -> int:
        return int(self._request.parameters.get("timeout", 0))

    def trace(self) -> InferenceTrace:
        return InferenceTrace(self._request.trace)

    def is_cancelled(self) -> bool:
        return self._sender is not None and self._sender.is_cancelled()

    def get_response_sender(self) -> InferenceResponseSender:
        if self._sender is None:
            raise TritonModelException("only a request that the model is serving has a sender")
        return self._sender

    def set_release_flags(self, flags: int) -> None:
        if self._work is None or not self._work.in_batch:
            raise TritonModelException("a request can be rescheduled only during its execute")
        self._work.rescheduled = flags == TRITONSERVER_REQUEST_RELEASE_RESCHEDULE

    @overload
    def exec(self, decoupled: Literal[False] = False) -> InferenceResponse: ...
    @overload
    def exec(self, decoupled: Literal[True]) -> ResponseIterator: ...
    def exec(self, decoupled: bool = False) -> Outcome:
        from tercet.model_repo.backends.triton import bls

        return bls.call(self._model, self._version, self._outgoing(), decoupled=decoupled)

    @overload
    def async_exec(self, decoupled: Literal[False] = False) -> Awaitable[InferenceResponse]: ...
    @overload
    def async_exec(self, decoupled: Literal[True]) -> Awaitable[ResponseIterator]: ...
    def async_exec(self, decoupled: bool = False) -> Awaitable[Outcome]:
        from tercet.model_repo.backends.triton import bls

        request = self._outgoing()
        return bls.call_soon(self._model, self._version, request, decoupled=decoupled)

    def _outgoing(self) -> Request:
        if self._work is not None:
            raise TritonModelException("to call a model, make an InferenceRequest that names it")
        inputs = [tensor._to_send() for tensor in self._inputs]
        return Request(inputs, self._request.outputs, self._request.id, self._request.parameters)


class InferenceResponse:
    __slots__ = ("_error", "_outputs", "_parameters")

    def __init__(
        self,
        output_tensors: Iterable[Tensor] = (),
        error: TritonError | None = None,
        parameters: Parameters | None = None,
    ) -> None:
        self._outputs = _checked_tensors("output_tensors", output_tensors)
        if error is not None and not isinstance(error, TritonError):
            raise TypeError(f"error must be a TritonError, not {type(error).__name__}")
        self._error = error
        self._parameters = {} if parameters is None else _checked_parameters(parameters)

    def output_tensors(self) -> list[Tensor]:
        return list(self._outputs)

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | Any:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters)

    def _answering(self, request: Request, *, final: bool) -> Response:
        if self._error is not None:
            return Response.failure(self._error.message(), self._error.code(), final=final)
        given = {tensor._name: tensor for tensor in self._outputs}
        outputs = [given[name]._to_send() for name in request.outputs if name in given]
        return Response(outputs, final, self._parameters)


class Logger:
    INFO = logging.INFO
    WARNING = logging.WARNING
    ERROR = logging.ERROR
    VERBOSE = logging.DEBUG

    @staticmethod
    def log(message: str, level: int = logging.INFO) -> None:
        _log.log(level, "%s", as_text(message, "") if isinstance(message, bytes) else message)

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


def load_model(model_name: str, config: str = "", files: Mapping[str, bytes] | None = None) -> None:
    from tercet.model_repo.backends.triton import bls

    bls.load_model(as_text(model_name, "model_name"), as_text(config, "config"), files or {})


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    from tercet.model_repo.backends.triton import bls

    bls.unload_model(as_text(model_name, "model_name"), dependents=unload_dependents)


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    from tercet.model_repo.backends.triton import bls

    version = int(model_version) if model_version else None
    return bls.is_model_ready(as_text(model_name, "model_name"), version)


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
    return bytes(tensors.Tensor.from_numpy("", input_tensor).data)


def deserialize_bytes_tensor(encoded_tensor: bytes) -> NDArray[Any]:
    return np.array(list(tensors.unpack_strings(bytes(encoded_tensor))), object)


def _tensor_named(candidates: list[Tensor], name: str) -> Tensor | None:
    for tensor in candidates:
        if tensor._name == name:
            return tensor
    return None


def _checked_tensors(argument: str, given: Iterable[Tensor]) -> list[Tensor]:
    checked = list(given)
    for tensor in checked:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{argument} must hold Tensors, not {type(tensor).__name__}")
    return checked


def _checked_parameters(parameters: Parameters) -> Parameters:
    if not isinstance(parameters, Mapping):  # Triton names a dict as its C++ compiler does.
        raise TritonModelException(f"Expect N8pybind114dictE, got {type(parameters)}")
    checked: Parameters = {}
    for key, value in parameters.items():
        kind = next((kind for kind in (bool, int, float, str) if isinstance(value, kind)), None)
        if not isinstance(key, str):
            raise TritonModelException(
                f"Expect parameters keys to have type str, found type {type(key)}"
            )
        if kind is None:
            raise TritonModelException(
                f"Expect parameters values to have type bool/int/str, found type {type(value)}"
                f" for {key!r}"
            )
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise TritonModelException(f"parameter {key!r} does not fit in 64 bits")
        f"{key}{value}".encode()  # Refuse a lone surrogate here, where the model can be blamed.
        # The link takes no subclass, such as NumPy's strings and floats.
        checked[as_text(key, "a key")] = as_text(value, key) if kind is str else kind(value)
    return checked
