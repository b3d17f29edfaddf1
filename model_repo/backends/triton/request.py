"""Triton's `InferenceRequest`, and the small objects that its constructor takes."""

from __future__ import annotations

import json
import operator
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, overload

from tercet.model_repo.backends.triton import bls
from tercet.model_repo.backends.triton.binding import (
    TritonModelException,
    as_text,
    checked_parameters,
)
from tercet.model_repo.backends.triton.response import InferenceResponse
from tercet.model_repo.backends.triton.response_sender import InferenceResponseSender
from tercet.model_repo.backends.triton.tensor import Tensor, checked_tensors
from tercet.model_repo.host.inspection import WorkHolder
from tercet.model_repo.host.session import Work
from tercet.scheduler.messages import Parameters, Request

SEQUENCE_START, SEQUENCE_END = 1, 2
RELEASE_ALL, RELEASE_RESCHEDULE = 1, 2

_SCHEDULER_PARAMETERS = ("priority", "timeout", "sequence_id", "sequence_start", "sequence_end")
_SEQUENCE_FLAGS = {"sequence_start": SEQUENCE_START, "sequence_end": SEQUENCE_END}


@dataclass(frozen=True, slots=True)
class PreferredMemory:
    """A preference has no effect, since every tensor is in the CPU's memory."""

    preferred_memory_type: int
    preferred_device_id: int = 0


@dataclass(frozen=True, slots=True)
class InferenceTrace:
    _context: dict[str, str] | None = None

    def get_context(self) -> str | None:
        """Return the request's span as W3C headers, in JSON, if it is traced."""
        return json.dumps(self._context) if self._context else None


class InferenceRequest(WorkHolder):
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
        self._inputs = checked_tensors("inputs", inputs)
        self._model = as_text(model_name, "model_name")
        self._version = None if model_version == -1 else operator.index(model_version)
        parameters = {} if parameters is None else checked_parameters(parameters)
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
        self._work.rescheduled = flags == RELEASE_RESCHEDULE

    @overload
    def exec(self, decoupled: Literal[False] = False) -> InferenceResponse: ...
    @overload
    def exec(self, decoupled: Literal[True]) -> bls.ResponseIterator: ...
    def exec(self, decoupled: bool = False) -> bls.Outcome:
        return bls.call(self._model, self._version, self._outgoing(), decoupled=decoupled)

    @overload
    def async_exec(self, decoupled: Literal[False] = False) -> Awaitable[InferenceResponse]: ...
    @overload
    def async_exec(self, decoupled: Literal[True]) -> Awaitable[bls.ResponseIterator]: ...
    def async_exec(self, decoupled: bool = False) -> Awaitable[bls.Outcome]:
        request = self._outgoing()
        return bls.call_soon(self._model, self._version, request, decoupled=decoupled)

    def _outgoing(self) -> Request:
        if self._work is not None:
            raise TritonModelException("to call a model, make an InferenceRequest that names it")
        inputs = [tensor._to_send() for tensor in self._inputs]
        return Request(inputs, self._request.outputs, self._request.id, self._request.parameters)
