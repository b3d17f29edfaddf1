"""The gRPC client. It uses grpcio, as most users do, and waits for its calls in threads."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import SplitResult

import grpc
import trio
from google.protobuf.json_format import MessageToDict
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tercet.server.client.answers import MAX_RESPONSE, Answer, Malformed, Output, Refused
from tercet.server.lab.stress.client import Attempt, Target
from tercet.server.lab.stress.scenario import Behavior

# This gives HTTP's status for each code, as google.rpc.Code does. Any other code is 500.
_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "OUT_OF_RANGE": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "ALREADY_EXISTS": 409,
    "ABORTED": 409,
    "RESOURCE_EXHAUSTED": 429,
    "CANCELLED": 499,
    "UNIMPLEMENTED": 501,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}
_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),  # A retry would hide a fault.
    ("grpc.http2.bdp_probe", 0),  # Otherwise grpcio reads megabytes ahead of a slow reader.
    ("grpc.max_receive_message_length", MAX_RESPONSE),
    ("grpc.max_reconnect_backoff_ms", 500),
)


class GrpcClient:
    metrics_offset = 1

    def __init__(self, url: SplitResult) -> None:
        address = f"dns:///{url.netloc}"
        if url.scheme == "grpcs":
            self._channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(), _OPTIONS)
        else:
            self._channel = grpc.insecure_channel(address, _OPTIONS)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    async def server_metadata(self) -> dict[str, Any]:
        return await _describe(self._stub.ServerMetadata, service_pb2.ServerMetadataRequest())

    async def model_metadata(self, model: str) -> dict[str, Any]:
        request = service_pb2.ModelMetadataRequest(name=model)
        return await _describe(self._stub.ModelMetadata, request)

    async def model_config(self, model: str) -> dict[str, Any]:
        request = service_pb2.ModelConfigRequest(name=model)
        return dict((await _describe(self._stub.ModelConfig, request)).get("config", {}))

    async def is_ready(self, model: str) -> bool:
        request = service_pb2.ModelReadyRequest(name=model)
        return bool((await _describe(self._stub.ModelReady, request)).get("ready"))

    async def infer(self, target: Target, attempt: Attempt) -> None:
        caller, request = attempt.caller, _encode(target, attempt)
        timeout = caller.ms / 1000 if caller.behavior is Behavior.DEADLINE else None
        if target.decoupled:
            # Without this header, an error in a stream has no status.
            metadata = [("triton_grpc_error", "true")]
            call = self._stub.ModelStreamInfer(iter([request]), timeout, metadata)
        else:
            call = self._stub.ModelInfer.future(request, timeout)
        with _translate_errors(call):
            if caller.behavior is Behavior.CUT_OFF:
                return
            await attempt.before_read()
            if not target.decoupled:
                attempt.on_answer(_decode(await _wait(call.result)))
                return
            while (message := await _wait(lambda: next(call, None))) is not None:
                if message.error_message:
                    raise Refused(None, "an error in the stream", message.error_message)
                attempt.on_answer(_decode(message.infer_response))
                await attempt.before_read()

    def close(self) -> None:
        self._channel.close()


async def _describe(method: Any, request: Any) -> dict[str, Any]:
    with _translate_errors(call := method.future(request)):
        return MessageToDict(await _wait(call.result), preserving_proto_field_name=True)


async def _wait(function: Callable[[], Any]) -> Any:
    # The thread ends when `_translate_errors` cancels its call. --callers bounds the threads.
    limiter = trio.CapacityLimiter(math.inf)
    return await trio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=limiter)


@contextmanager
def _translate_errors(call: Any) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError:
        code = call.code().name
        raise Refused(_STATUSES.get(code, 500), f"gRPC {code}", call.details() or "") from None
    finally:
        call.cancel()


def _encode(target: Target, attempt: Attempt) -> Any:
    request = service_pb2.ModelInferRequest(model_name=target.model, id=attempt.id)
    for tensor in attempt.caller.inputs:
        request.inputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        request.raw_input_contents.append(tensor.data)
    for name in attempt.caller.outputs:
        request.outputs.add(name=name)
    for name, value in attempt.parameters.items():
        setattr(request.parameters[name], "bool_param" if value is True else "int64_param", value)
    return request


def _decode(response: Any) -> Answer:
    contents = list(response.raw_output_contents) or [
        [value for _, values in output.contents.ListFields() for value in values]
        for output in response.outputs
    ]
    if len(contents) != len(response.outputs):
        raise Malformed(f"{len(response.outputs)} outputs have {len(contents)} raw contents")
    outputs = [
        Output(output.name, output.datatype, tuple(output.shape), data)
        for output, data in zip(response.outputs, contents, strict=True)
    ]
    return Answer(response.id, response.model_name, outputs)
