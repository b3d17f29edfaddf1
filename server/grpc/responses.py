"""Encodes the engine's responses as Triton's messages.

Encoded protobuf messages merge when they are joined. So the part that a model repeats in every
response is encoded once, and tensors are left as parts, where protobuf would copy them thrice.
"""

from functools import lru_cache

from tritonclient.grpc.service_pb2 import ModelInferResponse, ModelStreamInferResponse

from tercet.scheduler.messages import Parameters, Response
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.tensors import Data, Shape, description_of
from tercet.server.grpc.wire import opening

_INT64_MAX = 2**63 - 1
_ID: int = ModelInferResponse.ID_FIELD_NUMBER
_RAW_OUTPUT: int = ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
_ERROR: int = ModelStreamInferResponse.ERROR_MESSAGE_FIELD_NUMBER
_INNER: int = ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER


def encode_for_stream(spec: ModelSpec | None, request_id: str, response: Response) -> list[Data]:
    """Encode a `ModelStreamInferResponse`. `spec` is None for a request that was not admitted."""
    parts = [*encode(spec, request_id, response), _FINAL[response.final]]
    parts.insert(0, opening(_INNER, sum(map(len, parts))))
    if response.error is not None:
        # To a client, an empty error_message means success.
        parts.extend(_text(_ERROR, response.error or "the model failed, and gave no message"))
    return parts


def encode(spec: ModelSpec | None, request_id: str, response: Response) -> list[Data]:
    """Encode a `ModelInferResponse`, in parts."""
    parts = _text(_ID, request_id) if request_id else []
    if spec is not None:
        outputs = (response.outputs or ()) if response.error is None else ()
        parts.append(_description(spec.name, spec.version, *map(description_of, outputs)))
        for tensor in outputs:
            parts += opening(_RAW_OUTPUT, len(tensor.data)), tensor.data
    if response.parameters:
        parts.append(_parameters(response.parameters))
    return parts


@lru_cache(1024)
def _description(model: str, version: int, *layout: tuple[str, str, Shape]) -> bytes:
    message = ModelInferResponse(model_name=model, model_version=str(version))
    for name, datatype, shape in layout:
        message.outputs.add(name=name, datatype=datatype, shape=shape)
    payload: bytes = message.SerializeToString()
    return payload


def _parameters(parameters: Parameters) -> bytes:
    message = ModelInferResponse()
    for name, value in parameters.items():
        parameter = message.parameters[name]
        if isinstance(value, bool):
            parameter.bool_param = value
        elif isinstance(value, str):
            parameter.string_param = value
        elif isinstance(value, float):
            parameter.double_param = value
        elif value > _INT64_MAX:
            parameter.uint64_param = value
        else:
            parameter.int64_param = value
    payload: bytes = message.SerializeToString()
    return payload


_FINAL = {final: _parameters({"triton_final_response": final}) for final in (False, True)}


def _text(field: int, text: str) -> list[Data]:
    data = text.encode()
    return [opening(field, len(data)), data]
