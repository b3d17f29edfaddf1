"""JSON Schemas for the bodies, and the parts of bodies, that no msgspec struct describes."""

from typing import Any

from tercet.scheduler.tensors import DATATYPES
from tercet.scheduler.validation import MAX_RANK

Schema = dict[str, Any]

REFERENCE = "#/components/schemas/{name}"
BINARY, EVENT_STREAM = ["application/octet-stream"], ["text/event-stream"]


def ref(name: str) -> Schema:
    return {"$ref": REFERENCE.format(name=name)}


def array(items: Schema, **more: object) -> Schema:
    return {"type": "array", "items": items, **more}


def _object(optional: str = "", /, **properties: Schema) -> Schema:
    """Describe an object. Its properties are required, but for those named in `optional`."""
    required = [name for name in properties if name not in optional.split()]
    return {"type": "object", "properties": properties, "required": required}


def _partial(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties}


def _described(schema: Schema, description: str) -> Schema:
    return schema | {"description": description}


def or_null(schema: Schema) -> Schema:
    return schema | {"type": [schema["type"], "null"]}


OBJECT: Schema = {"type": "object"}
_TEXT: Schema = {"type": "string"}
_BOOL: Schema = {"type": "boolean"}
_NUMBER: Schema = {"type": "number"}
_COUNT: Schema = {"type": "integer", "minimum": 0}
_VALUES: Schema = {"additionalProperties": {"type": ["boolean", "number", "string"]}}
DATATYPE = _TEXT | {"enum": list(DATATYPES)}
_SHAPE = array(_COUNT, maxItems=MAX_RANK)
DATA = _described(
    array({}), "Row-major, flat or nested. NaN and Infinity are written so, unquoted."
)
_TENSOR = {"name": _TEXT, "datatype": DATATYPE, "shape": _SHAPE, "data": DATA}
_ENVELOPE = {"id": _TEXT, "model_name": _TEXT, "model_version": _TEXT}
_DURATIONS = OBJECT | {"additionalProperties": _object(count=_COUNT, ns=_COUNT)}
_TRACES = {
    "trace_level": array(_TEXT | {"enum": ["OFF", "TIMESTAMPS"]}),
    "trace_rate": _TEXT,
    "trace_count": _TEXT,
    "log_frequency": _TEXT,
}
HEADER_LENGTH = {
    "name": "Inference-Header-Content-Length",
    "in": "header",
    "description": "For a binary body: the length of its JSON, which the tensors' bytes follow. "
    "With 0 the whole body is the model's only input. A binary response has it too.",
    "schema": _COUNT,
}
REQUEST_PARAMETERS = _VALUES | _partial(
    deadline_ms=_described(_NUMBER | {"minimum": 0}, "Answer 504 and cancel the work after this"),
    priority=_described(_COUNT, "The level in the model's queue, where 1 is first"),
    timeout=_described(_COUNT, "Microseconds in the queue, where its policy allows this"),
    sequence_id={"type": ["integer", "string"]},
    sequence_start=_BOOL,
    sequence_end=_BOOL,
    binary_data_output=_described(_BOOL, "With no `outputs`: send every output in binary"),
)
LOAD_PARAMETERS = _partial(
    config=_described(_TEXT, "A config in JSON, to use in place of the file"), force=_BOOL
) | {"patternProperties": {"^file:": _TEXT | {"contentEncoding": "base64"}}}
UNLOAD_PARAMETERS = _partial(unload_dependents=_BOOL)

SCHEMAS: dict[str, Schema] = {
    "Error": _object(error=_TEXT),
    "ServerMetadata": _object(name=_TEXT, version=_TEXT, extensions=array(_TEXT)),
    "TensorMetadata": _object(
        name=_TEXT,
        datatype=DATATYPE,
        shape=_described(array({"type": "integer", "minimum": -1}), "-1 is any size"),
    ),
    "ModelMetadata": _object(
        name=_TEXT,
        versions=array(_TEXT),
        platform=_TEXT,
        inputs=array(ref("TensorMetadata")),
        outputs=array(ref("TensorMetadata")),
    ),
    "Output": _object("data parameters", **_TENSOR, parameters=_partial(binary_data_size=_COUNT)),
    "InferenceResponse": _object(
        "id parameters", **_ENVELOPE, parameters=OBJECT | _VALUES, outputs=array(ref("Output"))
    ),
    "Generate": _described(
        _partial(id=_TEXT, parameters=OBJECT) | {"additionalProperties": True},
        "A key that names an input is that tensor. Any other is a request parameter.",
    ),
    "Generated": _described(
        _object("id", **_ENVELOPE) | {"additionalProperties": True},
        "Each output is a key. Its value is a flat list or, for one element, just that element.",
    ),
    "Statistics": _object(model_stats=array(ref("ModelStatistics"))),
    "ModelStatistics": _object(
        name=_TEXT,
        version=_TEXT,
        last_inference=_described(_COUNT, "Milliseconds since 1970"),
        inference_count=_COUNT,
        execution_count=_COUNT,
        inference_stats=_DURATIONS,
        response_stats=OBJECT,
        batch_stats=array(_DURATIONS | _object(batch_size=_COUNT)),
        memory_usage=array(OBJECT),
    ),
    "ModelState": _object(
        "version state reason",
        name=_TEXT,
        version=_TEXT,
        state=_TEXT | {"enum": ["READY", "LOADING", "UNLOADING", "UNAVAILABLE"]},
        reason=_TEXT,
    ),
    "TraceSettings": _partial(**_TRACES, trace_mode=_TEXT, trace_file=_TEXT),
    "TraceChanges": _described(
        _partial(**{name: or_null(schema) for name, schema in _TRACES.items()}),
        "Numbers are given as text. Null clears a setting.",
    ),
    "Region": _object(name=_TEXT, key=_TEXT, offset=_COUNT, byte_size=_COUNT),
    "OpenAiError": _object(
        error={
            "oneOf": [
                _object(message=_TEXT, type=_TEXT, param=or_null(_TEXT), code=or_null(_TEXT)),
                _described(_TEXT, "If the port has refused it, before it reached the route"),
            ]
        }
    ),
    "Embeddings": _object(
        "usage",
        object={"const": "list"},
        model=_TEXT,
        data=array(
            _object(
                object={"const": "embedding"},
                index=_COUNT,
                embedding={
                    "oneOf": [array(_NUMBER), _described(_TEXT, "Little-endian FP32, in base64")]
                },
            )
        ),
        usage=_object(prompt_tokens=_COUNT, total_tokens=_COUNT),
    ),
    "Choices": _described(
        _object("usage", id=_TEXT, model=_TEXT, choices=array(OBJECT), usage=OBJECT),
        "As OpenAI's API has it",
    ),
}
