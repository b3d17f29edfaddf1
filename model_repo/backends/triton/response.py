"""Triton's `InferenceResponse`, and the `TritonError` that one may hold."""

import json
from collections.abc import Iterable
from typing import Any

from tercet.model_repo.backends.triton.binding import as_text, checked_parameters
from tercet.model_repo.backends.triton.tensor import Tensor, checked_tensors
from tercet.scheduler.errors import Code
from tercet.scheduler.messages import Parameters, Request, Response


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


class InferenceResponse:
    __slots__ = ("_error", "_outputs", "_parameters")

    def __init__(
        self,
        output_tensors: Iterable[Tensor] = (),
        error: TritonError | None = None,
        parameters: Parameters | None = None,
    ) -> None:
        self._outputs = checked_tensors("output_tensors", output_tensors)
        if error is not None and not isinstance(error, TritonError):
            raise TypeError(f"error must be a TritonError, not {type(error).__name__}")
        self._error = error
        self._parameters = {} if parameters is None else checked_parameters(parameters)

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
