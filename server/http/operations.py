"""What each route is for. One with `/versions/{version}` shares the entry of the one without."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tercet.server.http.schemas import OBJECT, Schema, array, ref


@dataclass(frozen=True, slots=True)
class Operation:
    name: str
    summary: str
    reply: Schema | None = None
    body: Schema | None = None
    body_is_optional: bool = False
    reply_types: Sequence[str] = ()  # Besides JSON.
    body_types: Sequence[str] = ()
    headers: Sequence[dict[str, Any]] = ()
    refused: bool = False
    tag: str = ""


_MODEL = "/v2/models/{name}"
_REPOSITORY = "/v2/repository/models/{name}"
_SYSTEM, _CUDA, _REGION = "/v2/systemsharedmemory", "/v2/cudasharedmemory", "/region/{region}"
_BINARY, _EVENTS = ["application/octet-stream"], ["text/event-stream"]
_HEADER_LENGTH = {
    "name": "Inference-Header-Content-Length",
    "in": "header",
    "description": "For a binary body: the length of its JSON, which the tensors' bytes follow. "
    "With 0 the whole body is the model's only input. A binary response has it too.",
    "schema": {"type": "integer", "minimum": 0},
}
_INFER: dict[str, Any] = {
    "body": ref("InferenceRequest"),
    "body_types": _BINARY,
    "headers": [_HEADER_LENGTH],
}
_STATISTICS, _REGIONS = ref("Statistics"), array(ref("Region"))
_LOGS, _TRACES, _TRACE_CHANGES = ref("LogSettings"), ref("TraceSettings"), ref("TraceChanges")
_NO_CUDA = "Answers 501: CUDA shared memory is not supported"
_Op = Operation

_BY_TAG = {
    "Health": {
        "GET /v2/health/live": _Op("server_live", "Whether the server answers", OBJECT),
        "GET /v2/health/ready": _Op(
            "server_ready", "Whether every model is ready; if not, 400", OBJECT
        ),
        f"GET {_MODEL}/ready": _Op("model_ready", "Whether the model is ready; if not, 400"),
    },
    "Metadata": {
        "GET /openapi.json": _Op("openapi", "This document", OBJECT),
        "GET /v2": _Op("server_metadata", "Name, version and extensions", ref("ServerMetadata")),
        f"GET {_MODEL}": _Op("model_metadata", "Inputs and outputs", ref("ModelMetadata")),
        f"GET {_MODEL}/config": _Op("model_config", "Triton's ModelConfig, with defaults", OBJECT),
        f"GET {_MODEL}/stats": _Op("model_statistics", "Counts and durations", _STATISTICS),
        "GET /v2/models/stats": _Op("statistics", "The same, for every model", _STATISTICS),
    },
    "Inference": {
        f"POST {_MODEL}/infer": _Op(
            "infer", "One response", ref("InferenceResponse"), reply_types=_BINARY, **_INFER
        ),
        f"POST {_MODEL}/infer_stream": _Op(
            "infer_stream",
            "An event for each response: an InferenceResponse, or an Error",
            reply_types=_EVENTS,
            **_INFER,
        ),
        f"POST {_MODEL}/generate": _Op(
            "generate", "One response, in flat JSON", ref("Generated"), ref("Generate")
        ),
        f"POST {_MODEL}/generate_stream": _Op(
            "generate_stream",
            "An event for each response: a Generated, or an Error",
            body=ref("Generate"),
            reply_types=_EVENTS,
        ),
    },
    "Repository": {
        "POST /v2/repository/index": _Op(
            "index", "Models and their states", array(ref("ModelState")), ref("Index"), True
        ),
        f"POST {_REPOSITORY}/load": _Op(
            "load", "Load or reload, in explicit mode", None, ref("Load"), True
        ),
        f"POST {_REPOSITORY}/unload": _Op(
            "unload", "Unload, in explicit mode", None, ref("Unload"), True
        ),
    },
    "Settings": {
        "GET /v2/logging": _Op("log_settings", "What is logged", _LOGS),
        "POST /v2/logging": _Op("set_logging", "Change it, but for log_file", _LOGS, _LOGS, True),
        "GET /v2/trace/setting": _Op("trace_settings", "Which requests are traced", _TRACES),
        "POST /v2/trace/setting": _Op("set_tracing", "Change it", _TRACES, _TRACE_CHANGES, True),
        f"GET {_MODEL}/trace/setting": _Op("model_trace_settings", "For one model", _TRACES),
        f"POST {_MODEL}/trace/setting": _Op(
            "set_model_tracing", "Change it for one model", _TRACES, _TRACE_CHANGES, True
        ),
    },
    "Shared memory": {
        f"GET {_SYSTEM}/status": _Op("regions", "The registered regions", _REGIONS),
        f"GET {_SYSTEM}{_REGION}/status": _Op("region", "One of them", _REGIONS),
        f"POST {_SYSTEM}{_REGION}/register": _Op(
            "register_region", "Needs --allow-client-shm", body=ref("Register")
        ),
        f"POST {_SYSTEM}{_REGION}/unregister": _Op("unregister_region", "Forget one region"),
        f"POST {_SYSTEM}/unregister": _Op("unregister_regions", "Forget every region"),
        f"GET {_CUDA}/status": _Op("cuda_regions", "Always empty", _REGIONS),
        f"GET {_CUDA}{_REGION}/status": _Op("cuda_region", _NO_CUDA, refused=True),
        f"POST {_CUDA}{_REGION}/register": _Op("register_cuda_region", _NO_CUDA, refused=True),
        f"POST {_CUDA}{_REGION}/unregister": _Op("unregister_cuda_region", "Does nothing"),
        f"POST {_CUDA}/unregister": _Op("unregister_cuda_regions", "Does nothing"),
    },
    "OpenAI": {
        "POST /v1/embeddings": _Op(
            "embeddings", "A vector for each text", ref("Embeddings"), ref("EmbeddingRequest")
        ),
        "POST /v1/completions": _Op(
            "complete", "Continue a prompt", ref("Choices"), ref("Prompt"), reply_types=_EVENTS
        ),
        "POST /v1/chat/completions": _Op(
            "chat", "Answer a conversation", ref("Choices"), ref("Chat"), reply_types=_EVENTS
        ),
        "GET /v1/models": _Op("language_models", "The language models", OBJECT),
        "GET /v1/models/{name}": _Op("language_model", "One of them", OBJECT),
        "GET /health": _Op("language_model_ready", "Whether it can serve; if not, 503"),
    },
    "Monitoring": {
        "GET /metrics": _Op("metrics", "Prometheus' text format", reply_types=["text/plain"]),
        "GET /debug/tree": _Op("live_tree", "Live requests, queues and recent cancels", OBJECT),
        "GET /debug": _Op("live_page", "A page that draws those", reply_types=["text/html"]),
        "GET /": _Op("front_page", "The same page", reply_types=["text/html"]),
    },
}
OPERATIONS = {
    route: replace(operation, tag=tag)
    for tag, operations in _BY_TAG.items()
    for route, operation in operations.items()
}
