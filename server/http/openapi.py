"""`GET /openapi.json`: the routes that a port really has, each with its entry in `operations`."""

import re
from typing import Any

from werkzeug.routing import Map

import tercet
from tercet.server.http.operations import OPERATIONS, Operation
from tercet.server.http.schemas import SCHEMAS, Schema, ref

_VARIABLE = re.compile(r"<(?:\w+:)?(\w+)>")
_VERSION = "/versions/{version}"
_ABOUT = (
    "KServe v2, with Triton's extensions. To close the connection cancels a request. A route that "
    "`--http-restricted-api` covers answers 403 without the header that the flag names."
)


def document(routes: Map) -> dict[str, Any]:
    paths: dict[str, dict[str, Any]] = {}
    for rule in routes.iter_rules():
        path = _VARIABLE.sub(r"{\1}", rule.rule)
        for method in sorted(rule.methods or ()):
            if operation := OPERATIONS.get(f"{method} {path.replace(_VERSION, '')}"):
                paths.setdefault(path, {})[method.lower()] = _described(path, operation)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tercet", "version": tercet.__version__, "description": _ABOUT},
        "paths": dict(sorted(paths.items())),
        "components": {"schemas": SCHEMAS},
    }


def _described(path: str, operation: Operation) -> dict[str, Any]:
    error = _content(ref("OpenAiError" if operation.tag == "OpenAI" else "Error"))
    responses = {
        "200": {"description": "Success"} | _content(operation.reply, *operation.reply_types),
        "default": {"description": "An error"} | error,
    }
    if operation.refused:
        del responses["200"]
    described = {
        "operationId": operation.name + "_of_version" * (_VERSION in path),
        "tags": [operation.tag],
        "summary": operation.summary,
        "parameters": [*map(_parameter, re.findall(r"{(\w+)}", path)), *operation.headers],
        "responses": responses,
    }
    if operation.body is not None:
        content = _content(operation.body, *operation.body_types)
        described["requestBody"] = {"required": not operation.body_is_optional} | content
    return described


def _content(json: Schema | None, *others: str) -> dict[str, Any]:
    content: dict[str, Any] = {} if json is None else {"application/json": {"schema": json}}
    content |= {kind: {} for kind in others}
    return {"content": content} if content else {}


def _parameter(name: str) -> dict[str, Any]:
    schema = {"type": "integer", "minimum": 0} if name == "version" else {"type": "string"}
    return {"name": name, "in": "path", "required": True, "schema": schema}
