"""The OpenAPI entries for each loaded model's own request and response."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from tercet.scheduler.engine import Engine
from tercet.scheduler.schema import Field, ModelSchema
from tercet.scheduler.spec import ModelSpec, TensorSpec
from tercet.scheduler.tensors import format_shape
from tercet.server.http import generate, uploads
from tercet.server.http.plain_json import ARRAY
from tercet.server.http.schemas import REQUEST_PARAMETERS, Schema, array, ref

_JSON = "application/json"
_FILE: Schema = {"type": "string", "format": "binary"}
_BASE64: Schema = {"type": "string", "contentEncoding": "base64"}
_NO_SCHEMA = ModelSchema({}, {})


def add_models(document: dict[str, Any], engine: Engine) -> dict[str, Any]:
    paths = {}
    for path, spec in _served(engine):
        document["components"]["schemas"] |= (spec.schema or _NO_SCHEMA).definitions
        route = "generate_stream" if spec.decoupled else "generate"
        paths[f"{path}/{route}"] = {"post": _operation(spec, f"{route}:{path.split('/', 3)[3]}")}
    return document | {"paths": paths | document["paths"]}


def _served(engine: Engine) -> Iterator[tuple[str, ModelSpec]]:
    """Yield each model under its name, and any older version under its number."""
    for name in sorted(engine.names):
        path = f"/v2/models/{quote(name, safe='')}"
        for index, version in enumerate(sorted(engine.versions(name), reverse=True)):
            yield f"{path}/versions/{version}" if index else path, engine.model(name, version).spec


def _operation(spec: ModelSpec, operation_id: str) -> dict[str, Any]:
    schema = spec.schema or _NO_SCHEMA
    fields = {name: schema.inputs.get(name, ARRAY) for name in spec.inputs}
    inputs = {name: _value(spec, spec.inputs[name], field) for name, field in fields.items()}
    required = [name for name, tensor in spec.inputs.items() if not tensor.optional]
    body = {"type": "object", "properties": inputs, "required": required}
    content = {_JSON: {"schema": body | _extras(spec, inputs)}}
    if files := {name: _files(field) for name, field in fields.items() if _is_file(spec, name)}:
        content["multipart/form-data"] = {"schema": body | {"properties": inputs | files}}
        if spec.schema is not None and len(uploads.file_inputs(spec)) == 1 and len(required) < 2:
            content["application/octet-stream"] = {"schema": _FILE}
    return {
        "operationId": operation_id,
        "tags": ["Models"],
        "summary": spec.name,
        "description": schema.description,
        "requestBody": {"required": True, "content": content},
        "responses": {
            "200": _success(spec),
            "default": {"description": "An error", "content": {_JSON: {"schema": ref("Error")}}},
        },
    }


def _extras(spec: ModelSpec, inputs: Schema) -> Schema:
    if spec.schema is None:
        return {"additionalProperties": {"description": "Any other key is a request parameter."}}
    return {"properties": inputs | {"parameters": inputs.get("parameters", REQUEST_PARAMETERS)}}


def _is_file(spec: ModelSpec, name: str) -> bool:
    if spec.schema is None:
        return spec.inputs[name].datatype == "BYTES"
    return spec.schema.inputs.get(name, ARRAY).binary


def _files(field: Field) -> Schema:
    return _FILE if field.form == "value" else array(_FILE)


def _success(spec: ModelSpec) -> dict[str, Any]:
    content: dict[str, Any] = {}
    if spec.schema is None:
        outputs = {name: _flat(tensor) for name, tensor in spec.outputs.items()}
        result = {"allOf": [ref("Generated")], "properties": outputs}
    else:
        fields = {name: spec.schema.outputs.get(name, ARRAY) for name in spec.outputs}
        outputs = {name: _value(spec, spec.outputs[name], field) for name, field in fields.items()}
        required = [name for name, field in fields.items() if field.nullable or not field.optional]
        result = {"type": "object", "properties": outputs, "required": required}
        if spec.schema.bare:
            result = next(iter(outputs.values()))
        if media_type := generate.file_type(spec):
            content[media_type] = {"schema": _FILE}
    if spec.decoupled:
        description = "Server-sent events. The data of each is this JSON, or an Error."
        return {"description": description, "content": {"text/event-stream": {"schema": result}}}
    return {"description": "The result", "content": content | {_JSON: {"schema": result}}}


def _value(spec: ModelSpec, tensor: TensorSpec, field: Field) -> Schema:
    """Describe a plain value, or an array as the nested lists of one request."""
    if field.form != "array":
        return field.schema
    schema = _BASE64 if field.binary else _element(tensor)
    if tensor.shape is None:
        schema = array({"anyOf": [schema, array({})]})
    for dim in reversed((tensor.shape or ())[bool(spec.max_batch_size) :]):
        schema = array(schema) if dim == -1 else array(schema, minItems=dim, maxItems=dim)
    return schema | {"description": _title(tensor)}


def _flat(tensor: TensorSpec) -> Schema:
    return {"anyOf": [array(_element(tensor)), _element(tensor)], "description": _title(tensor)}


def _element(tensor: TensorSpec) -> Schema:
    kind = {"BOOL": "boolean", "BYTES": "string"}.get(tensor.datatype)
    return {"type": kind or ("integer" if "INT" in tensor.datatype else "number")}


def _title(tensor: TensorSpec) -> str:
    return f"{tensor.datatype} {format_shape(tensor.published_shape)}"
