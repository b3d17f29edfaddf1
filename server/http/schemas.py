"""The JSON bodies of the routes, as JSON Schema."""

from typing import Any

from tercet.scheduler.tensors import DATATYPES
from tercet.scheduler.validation import MAX_RANK

Schema = dict[str, Any]


def ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def array(items: Schema, **more: object) -> Schema:
    return {"type": "array", "items": items, **more}


def _object(required: str = "", /, **properties: Schema) -> Schema:
    needs = {"required": required.split()} if required else {}
    return {"type": "object", "properties": properties} | needs


def _said(schema: Schema, description: str) -> Schema:
    return schema | {"description": description}


def _or_null(schema: Schema) -> Schema:
    return schema | {"type": [schema["type"], "null"]}


OBJECT: Schema = {"type": "object"}
_TEXT: Schema = {"type": "string"}
_BOOL: Schema = {"type": "boolean"}
_NUMBER: Schema = {"type": "number"}
_COUNT: Schema = {"type": "integer", "minimum": 0}
_VALUES: Schema = {"additionalProperties": {"type": ["boolean", "number", "string"]}}
_DATATYPE = _TEXT | {"enum": list(DATATYPES)}
_SHAPE = array(_COUNT, maxItems=MAX_RANK)
_DATA = _said(array({}), "Row-major, flat or nested. NaN and Infinity are written so, unquoted.")
_IN_REGION = {
    "shared_memory_region": _TEXT,
    "shared_memory_offset": _COUNT,
    "shared_memory_byte_size": _COUNT,
}
_TENSOR = {"name": _TEXT, "datatype": _DATATYPE, "shape": _SHAPE, "data": _DATA}
_ENVELOPE = {"id": _TEXT, "model_name": _TEXT, "model_version": _TEXT}
_DURATIONS = OBJECT | {"additionalProperties": _object("count ns", count=_COUNT, ns=_COUNT)}
_TRACES = {
    "trace_level": array(_TEXT | {"enum": ["OFF", "TIMESTAMPS"]}),
    "trace_rate": _TEXT,
    "trace_count": _TEXT,
    "log_frequency": _TEXT,
}
_SAMPLING = {
    "model": _TEXT,
    "max_tokens": _COUNT,
    "temperature": _NUMBER,
    "top_p": _NUMBER,
    "top_k": {"type": "integer"},
    "seed": {"type": "integer"},
    "stop": {"oneOf": [_TEXT, array(_TEXT)]},
    "stream": _BOOL,
    "stream_options": _object(include_usage=_BOOL),
}

SCHEMAS: dict[str, Schema] = {
    "Error": _object("error", error=_TEXT),
    "ServerMetadata": _object(
        "name version extensions", name=_TEXT, version=_TEXT, extensions=array(_TEXT)
    ),
    "TensorMetadata": _object(
        "name datatype shape",
        name=_TEXT,
        datatype=_DATATYPE,
        shape=_said(array({"type": "integer", "minimum": -1}), "-1 is any size"),
    ),
    "ModelMetadata": _object(
        "name versions platform inputs outputs",
        name=_TEXT,
        versions=array(_TEXT),
        platform=_TEXT,
        inputs=array(ref("TensorMetadata")),
        outputs=array(ref("TensorMetadata")),
    ),
    "RequestParameters": _object(
        deadline_ms=_said(_NUMBER | {"minimum": 0}, "Answer 504 and cancel the work after this"),
        priority=_said(_COUNT, "The level in the model's queue, where 1 is first"),
        timeout=_said(_COUNT, "Microseconds in the queue, where its policy allows this"),
        sequence_id={"type": ["integer", "string"]},
        sequence_start=_BOOL,
        sequence_end=_BOOL,
        binary_data_output=_said(_BOOL, "With no `outputs`: send every output in binary"),
    )
    | _VALUES,
    "Input": _said(
        _object(
            "name datatype shape",
            **_TENSOR,
            parameters=_object(binary_data_size=_COUNT, **_IN_REGION),
        ),
        "It has one of `data`, `binary_data_size` and `shared_memory_region`",
    ),
    "RequestedOutput": _object(
        "name",
        name=_TEXT,
        parameters=_object(
            binary_data=_BOOL,
            classification=_said(_COUNT, "Give this many best classes, as `value:index:label`"),
            **_IN_REGION,
        ),
    ),
    "InferenceRequest": _object(
        "inputs",
        id=_TEXT,
        parameters=ref("RequestParameters"),
        inputs=array(ref("Input")),
        outputs=_said(array(ref("RequestedOutput")), "By default, all"),
    ),
    "Output": _object(
        "name datatype shape", **_TENSOR, parameters=_object(binary_data_size=_COUNT)
    ),
    "InferenceResponse": _object(
        "model_name model_version outputs",
        **_ENVELOPE,
        parameters=OBJECT | _VALUES,
        outputs=array(ref("Output")),
    ),
    "Generate": _said(
        _object(id=_TEXT, parameters=OBJECT) | {"additionalProperties": True},
        "A key that names an input is that tensor. Any other is a request parameter.",
    ),
    "Generated": _said(
        _object("model_name model_version", **_ENVELOPE) | {"additionalProperties": True},
        "Each output is a key. Its value is a flat list or, for one element, just that element.",
    ),
    "Statistics": _object("model_stats", model_stats=array(ref("ModelStatistics"))),
    "ModelStatistics": _object(
        "name version inference_count execution_count inference_stats",
        name=_TEXT,
        version=_TEXT,
        last_inference=_said(_COUNT, "Milliseconds since 1970"),
        inference_count=_COUNT,
        execution_count=_COUNT,
        inference_stats=_DURATIONS,
        response_stats=OBJECT,
        batch_stats=array(_DURATIONS | _object("batch_size", batch_size=_COUNT)),
        memory_usage=array(OBJECT),
    ),
    "Index": _object(ready=_said(_BOOL, "List only those that are ready")),
    "ModelState": _object(
        "name",
        name=_TEXT,
        version=_TEXT,
        state=_TEXT | {"enum": ["READY", "LOADING", "UNLOADING", "UNAVAILABLE"]},
        reason=_TEXT,
    ),
    "Load": _object(
        parameters=_object(
            config=_said(_TEXT, "A config in JSON, to use in place of the file"), force=_BOOL
        )
        | {"patternProperties": {"^file:": _TEXT | {"contentEncoding": "base64"}}}
    ),
    "Unload": _object(parameters=_object(unload_dependents=_BOOL)),
    "LogSettings": _object(
        log_file=_TEXT | {"readOnly": True},
        log_info=_BOOL,
        log_warning=_BOOL,
        log_error=_BOOL,
        log_verbose_level=_COUNT,
        log_format=_TEXT | {"enum": ["default", "ISO8601", "json"]},
    ),
    "TraceSettings": _object(**_TRACES, trace_mode=_TEXT, trace_file=_TEXT),
    "TraceChanges": _said(
        _object(**{name: _or_null(schema) for name, schema in _TRACES.items()}),
        "Numbers are given as text. Null clears a setting.",
    ),
    "Register": _object(
        "key byte_size", key=_said(_TEXT, "A name in /dev/shm"), offset=_COUNT, byte_size=_COUNT
    ),
    "Region": _object(
        "name key offset byte_size", name=_TEXT, key=_TEXT, offset=_COUNT, byte_size=_COUNT
    ),
    "OpenAiError": _object(
        "error",
        error={
            "oneOf": [
                _object(
                    "message type",
                    message=_TEXT,
                    type=_TEXT,
                    param=_or_null(_TEXT),
                    code=_or_null(_TEXT),
                ),
                _said(_TEXT, "If the port has refused it, before it reached the route"),
            ]
        },
    ),
    "EmbeddingRequest": _object(
        "model input",
        model=_TEXT,
        input={"oneOf": [_TEXT, array(_TEXT, minItems=1, maxItems=2048)]},
        encoding_format=_TEXT | {"enum": ["float", "base64"]},
        dimensions=_said(_COUNT, "Only the model's own"),
        truncate=_BOOL,
        user=_TEXT,
    ),
    "Embeddings": _object(
        "object model data",
        object={"const": "list"},
        model=_TEXT,
        data=array(
            _object(
                "object index embedding",
                object={"const": "embedding"},
                index=_COUNT,
                embedding={
                    "oneOf": [array(_NUMBER), _said(_TEXT, "Little-endian FP32, in base64")]
                },
            )
        ),
        usage=_object("prompt_tokens total_tokens", prompt_tokens=_COUNT, total_tokens=_COUNT),
    ),
    "Prompt": _object("prompt", prompt={"oneOf": [_TEXT, array({})]}, **_SAMPLING),
    "Chat": _object(
        "messages",
        messages=array(_object("role content", role=_TEXT, content={"type": ["string", "array"]})),
        max_completion_tokens=_COUNT,
        **_SAMPLING,
    ),
    "Choices": _said(
        _object("id model choices", id=_TEXT, model=_TEXT, choices=array(OBJECT), usage=OBJECT),
        "As OpenAI's API has it",
    ),
}
