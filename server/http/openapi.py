"""Builds `/openapi.json` from the entries that a port's routes were declared with."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

import tercet
from tercet.server.http.schemas import REFERENCE, SCHEMAS, Schema

_ABOUT = (
    "KServe v2, with Triton's extensions. Closing the connection cancels a request. A route that "
    "`--http-restricted-api` covers answers 403 without the header that the flag names."
)


@dataclass(frozen=True, slots=True)
class Operation:
    """A route's entry. A body is a type that msgspec can describe, or else a JSON Schema."""

    name: str
    tag: str
    summary: str
    error: Schema
    reply: object = None
    body: object = None
    body_is_optional: bool = False
    reply_types: Sequence[str] = ()  # These are the media types other than JSON.
    body_types: Sequence[str] = ()
    headers: Sequence[dict[str, Any]] = ()
    always_fails: bool = False


def document(operations: Mapping[tuple[str, str], Operation]) -> dict[str, Any]:
    """Describe the operations, whose keys are a method and a path in Quart's syntax."""
    schemas = dict(SCHEMAS)

    def content(body: object, others: Sequence[str] = ()) -> dict[str, Any]:
        if body is not None and not isinstance(body, dict):
            (body,), components = msgspec.json.schema_components([body], ref_template=REFERENCE)
            schemas.update(components)
        kinds: dict[str, Any] = {} if body is None else {"application/json": {"schema": body}}
        kinds |= {kind: {} for kind in others}
        return {"content": kinds} if kinds else {}

    paths: dict[str, dict[str, Any]] = {}
    for (method, rule), entry in operations.items():
        path = re.sub(r"<(?:\w+:)?(\w+)>", r"{\1}", rule)
        success = {"200": {"description": "Success"} | content(entry.reply, entry.reply_types)}
        failure = {"default": {"description": "An error"} | content(entry.error)}
        paths.setdefault(path, {})[method.lower()] = described = {
            "operationId": entry.name,
            "tags": [entry.tag],
            "summary": entry.summary,
            "parameters": [*map(_parameter, re.findall(r"{(\w+)}", path)), *entry.headers],
            "responses": failure if entry.always_fails else success | failure,
        }
        if body := content(entry.body, entry.body_types):
            described["requestBody"] = {"required": not entry.body_is_optional} | body
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tercet", "version": tercet.__version__, "description": _ABOUT},
        "paths": dict(sorted(paths.items())),
        "components": {"schemas": schemas},
    }


def _parameter(name: str) -> dict[str, Any]:
    schema = {"type": "integer", "minimum": 0} if name == "version" else {"type": "string"}
    return {"name": name, "in": "path", "required": True, "schema": schema}
