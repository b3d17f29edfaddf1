"""The signature of an `infer` that takes or gives plain Python values.

Each parameter is an input and each field of the result is an output. As in FastAPI, if the only
parameter is a record, such as a dataclass, then its fields are the inputs.
"""

import dataclasses
import inspect
import re
import types
import typing
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any, get_args, get_origin

import msgspec
import numpy as np

from tercet.model_repo.backends import supplied
from tercet.model_repo.backends.arrays import Arrays, BadInputs, batch_size, decoded, response_for
from tercet.model_repo.backends.native import converters, fields
from tercet.model_repo.backends.native.batching import batch_limits
from tercet.model_repo.backends.native.hints import (
    EMPTY,
    arrays_among,
    field_hints,
    hint_of,
    is_error,
    is_plain,
    is_record,
    item_of,
    parameters_record,
    parts_of,
    result_record,
    unannotated,
)
from tercet.model_repo.backends.native.signature import (
    ONLY_OUTPUT,
    Declared,
    Signature,
)
from tercet.model_repo.host.backend import model_dims
from tercet.model_repo.host.session import Work
from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.problems import config_error
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Response
from tercet.scheduler.schema import MEDIA_TYPE, PARAMETER, Field, JsonSchema, ModelSchema, resolved

_TYPES = (
    "use str, int, float, bool, lists, dicts, dataclasses, Pydantic, NDArray, or bytes for a file"
)


def signature_of(function: Callable[..., Any], file: str, config: link.Config) -> Signature:
    """Read `infer`. A tensor that the config lists for an async `infer` is an array by default."""
    arrays = Signature(function, file, may_block=True)
    listed = {tensor["name"] for tensor in config["input"]} | supplied.supplied_inputs(config)
    was_plain = config["parameters"].pop(PARAMETER, None) is not None  # It may be sent back to us.
    results = field_hints(arrays.returned) if is_record(arrays.returned) else {}
    outputs = {tensor["name"] for tensor in config["output"]}
    outputs |= {state["name"] for state in supplied.state_outputs(config)}
    hints = [hint for name, hint in results.items() if was_plain or name not in outputs]
    hints += [] if results or (config["output"] and not was_plain) else [arrays.returned]
    for name, parameter in arrays.parameters.items():
        if name not in listed or was_plain or arrays.blocks:
            hints.append(parameter.annotation if name in listed else hint_of(parameter))
    takes_rows = config["max_batch_size"] or arrays.takes_any
    gives_json = arrays.blocks and arrays.returned is None and not (outputs or takes_rows)
    if batch_limits(function) or gives_json or any(map(is_plain, hints)):
        return PlainSignature(function, file, may_block=True)
    return arrays


class _Side:
    """A model's inputs, or its outputs: the fields of one record, some of which may be arrays."""

    def __init__(
        self, record: Any, arrays: dict[str, Declared], prefix: str, *, is_result: bool
    ) -> None:
        self.converter = converters.converter_for(record)
        root, self.definitions = self.converter.describe(prefix, is_result=is_result)
        described = resolved(root, self.definitions)
        if "$ref" in root and f'"{root["$ref"]}"' not in _json(self.definitions):
            del self.definitions[root["$ref"].rpartition("/")[2]]
        if "properties" not in described:
            raise TypeError(f"`{record.__name__}` is not a JSON object with named fields")
        self.required: list[str] = described.get("required", [])
        self.fields: dict[str, Field] = {}
        self.declared: dict[str, Declared] = {}
        for name, schema in (dict.fromkeys(arrays, JsonSchema()) | described["properties"]).items():
            if name in arrays:
                field, declared = fields.array_field(arrays[name]), arrays[name]
            else:
                field, datatype = fields.plain_field(schema, self.definitions, is_result=is_result)
                declared = Declared(datatype, (-1,) if field.form == "list" else (1,))
            optional = field.nullable or name not in self.required
            self.fields[name] = msgspec.structs.replace(field, optional=optional)
            self.declared[name] = dataclasses.replace(declared, optional=optional and not is_result)
        self.binary = {name for name, field in self.fields.items() if field.binary}


class PlainSignature(Signature):
    def complete(self, config: link.Config) -> list[tuple[str, str]]:
        self._limits = batch_limits(self._function)
        self._model = config["name"]
        parameters, returned = dict(self.parameters), self.returned
        if self.takes_any:
            raise self._error("`**inputs` cannot stand beside plain types", "name each input")
        if self._limits is not None:
            parameters, returned = self._one_of_batch(config)
        elif config["max_batch_size"]:
            hint = "to batch plain values, decorate `infer` with `@tercet.batch()`"
            raise config_error("`infer` takes one request at a time", "max_batch_size", hint=hint)
        try:
            self._read_inputs(parameters, _prefix(config["name"], "request"))
            self._read_outputs(returned, config, _prefix(config["name"], "response"))
        except (NameError, RuntimeError, TypeError) as error:  # Pydantic's errors are among these.
            problem = str(error).partition("\n")[0]
            raise self._error(f"cannot use the annotations of `infer`: {problem}", _TYPES) from None
        self._inputs = self._as_tensors(self._request, config["input"])
        self._results = self._as_tensors(self._response, config["output"])
        any_shape = super().complete(config)
        for tensor in config["input"] if self._limits else ():
            # Each request is converted by itself, so their shapes need not agree.
            tensor["allow_ragged_batch"] = True
        if self._limits is not None:
            self._shapes = {name: shape[1:] for name, shape in self._shapes.items()}
        self._dims = {tensor["name"]: model_dims(tensor) for tensor in config["output"]}
        self._store_schema(config)
        return any_shape

    def inputs(self, works: list[Work], config: link.Config) -> dict[str, Any]:
        requests, refusals = [], {}
        for work in works:
            arrays = {tensor.name: tensor.to_numpy() for tensor in work.request.inputs}
            try:
                requests += [self._load(row) for row in self._rows(work, arrays)]
            except InferenceError as error:
                refusals[work] = InferenceError(error.message, error.code)
        if refusals:
            raise BadInputs(refusals)
        if self._limits is None:
            return requests[0]
        [name] = self.parameters
        return {name: [request[name] for request in requests]}

    def responses(
        self, works: list[Work], returned: Any, config: link.Config
    ) -> Sequence[Response | Exception]:
        if self._limits is None:
            return [response_for(works[0], self.outputs(returned))]
        sizes = [batch_size(work) for work in works]
        is_list = isinstance(returned, Iterable) and not isinstance(returned, str | bytes | Mapping)
        results = list(returned) if is_list else []
        if len(results) != sum(sizes):
            raise TypeError(
                f"`infer` must give a list of {sum(sizes)} results, one for each request"
            )
        responses: list[Response | Exception] = []
        for work, size in zip(works, sizes, strict=True):
            own, results = results[:size], results[size:]
            failure = next((result for result in own if isinstance(result, Exception)), None)
            try:
                responses.append(failure or response_for(work, self._stacked(own)))
            except (TypeError, ValueError) as error:
                responses.append(error)
        return responses

    def outputs(self, returned: Any) -> Arrays:
        side, values = self._response, returned
        if self._is_bare:
            values = {next(iter(side.fields)): returned}
        elif self._is_split and not isinstance(returned, Mapping):
            values = {
                name: getattr(returned, name) for name in side.fields if hasattr(returned, name)
            }
        arrays = {}
        if self._is_split:
            values = dict(values)
            arrays = {n: values.pop(n, None) for n, f in side.fields.items() if f.form == "array"}
        try:
            dumped = side.converter.dump(values, side.binary)
        except (TypeError, ValueError) as error:
            fault = "cannot be sent" if self.returned is None else "does not match its annotation"
            raise TypeError(f"the result of `infer` {fault}: {error}") from None
        outputs = self._checked({n: array for n, array in arrays.items() if array is not None})
        for name, field in side.fields.items():
            if name in dumped and not (field.nullable and dumped[name] is None):
                array = fields.array_of(name, field, dumped[name], self._types[name])
                outputs[name] = fields.in_shape(name, array, self._dims.get(name, [-1]))
            elif name not in outputs and name in self._needed:
                raise TypeError(f"`infer` left out the output {name!r}")
        return outputs

    def _one_of_batch(self, config: link.Config) -> tuple[dict[str, inspect.Parameter], Any]:
        """Turn batching on, and return the parameter and the result as they are for one request."""
        assert self._limits is not None
        hint = "write `def infer(requests: list[Request]) -> list[Result]`"
        if self.streams or "sequence_batching" in config:
            message = "a model with `@tercet.batch` cannot stream or serve sequences"
            raise self._error(message, "remove the decorator, and take one request")
        items = [item_of(parameter.annotation) for parameter in self.parameters.values()]
        result = Any if self.returned is None else item_of(self.returned)
        if len(items) != 1 or items[0] is None or result is None:
            raise self._error("with `@tercet.batch`, `infer` takes one list and gives one", hint)
        if get_origin(result) in (typing.Union, types.UnionType):
            kept = [part for part in get_args(result) if not is_error(part)]
            result = reduce(or_, kept) if kept else Any
        config["max_batch_size"] = config["max_batch_size"] or self._limits.max_size
        delay = round(self._limits.delay_ms * 1000)
        config.setdefault("dynamic_batching", {"max_queue_delay_microseconds": delay})
        [(name, parameter)] = self.parameters.items()
        return {name: parameter.replace(annotation=items[0], default=EMPTY)}, result

    def _read_inputs(self, parameters: dict[str, inspect.Parameter], prefix: str) -> None:
        hints = {name: hint_of(parameter) for name, parameter in parameters.items()}
        first = unannotated(next(iter(hints.values()), None))
        is_whole = len(hints) == 1 and is_record(first) and not hasattr(first, "_fields")
        self._whole = next(iter(hints)) if is_whole else None  # This parameter takes all inputs.
        if is_whole:
            record, arrays = first, arrays_among(field_hints(first))
        else:
            arrays = arrays_among(hints)
            defaults = {name: parameter.default for name, parameter in parameters.items()}
            record = parameters_record(hints | dict.fromkeys(arrays, Any), defaults)
        self._request = _Side(record, arrays, prefix, is_result=False)

    def _read_outputs(self, returned: Any, config: link.Config, prefix: str) -> None:
        listed = [tensor["name"] for tensor in config["output"]]
        record = unannotated(returned)
        optional = getattr(record, "__optional_keys__", ())
        self._is_bare = not is_record(record) and len(listed) < 2
        if is_record(record):
            hints = field_hints(record)
        elif self._is_bare:
            hints = {listed[0] if listed else ONLY_OUTPUT: Any if returned is None else returned}
        else:
            hints = dict.fromkeys(listed, EMPTY)
        arrays = arrays_among(hints)
        self._needed = {
            name
            for name in arrays
            if name not in optional and types.NoneType not in get_args(hints[name])
        }
        # Arrays skip the converter, so the other fields then need a record of their own.
        self._is_split = bool(arrays) or not is_record(record) or hasattr(record, "_fields")
        if self._is_split:
            others = {name: hint for name, hint in hints.items() if name not in arrays}
            record = result_record(others, optional)
        self._response = _Side(record, arrays, prefix, is_result=True)

    def _as_tensors(self, side: _Side, listed: list[link.Config]) -> dict[str, Declared]:
        """Add a batch's dimension. The config may list a number in another width, such as FP32."""
        datatypes = {tensor["name"]: tensor["data_type"] for tensor in listed}
        tensors = {}
        for name, declared in side.declared.items():
            if name in datatypes and side.fields[name].form != "array":
                fits = _kind(datatypes[name]) == _kind(declared.datatype or "")
                declared = Declared(None if fits else declared.datatype, optional=declared.optional)
            elif self._limits is not None and declared.shape is not None:
                declared = dataclasses.replace(declared, shape=(-1, *declared.shape))
            tensors[name] = declared
        return tensors

    def _outputs(self, listed: list[str]) -> dict[str, Declared]:
        return self._results

    def _store_schema(self, config: link.Config) -> None:
        outputs = dict(self._response.fields)
        if self._is_bare and (only := next(iter(outputs.values()))).binary:
            texts = (part for part in parts_of(self.returned) if isinstance(part, str))
            media_type = next(filter(MEDIA_TYPE.fullmatch, texts), "")
            outputs = dict.fromkeys(outputs, msgspec.structs.replace(only, media_type=media_type))
        schema = ModelSchema(
            self._request.fields,
            outputs,
            self._is_bare,
            inspect.getdoc(self._function) or "",
            self._request.definitions | self._response.definitions,
        )
        config["parameters"][PARAMETER] = {"string_value": _json(schema)}

    def _rows(self, work: Work, arrays: Arrays) -> list[Arrays]:
        if self._limits is None:
            return [arrays]
        return [{n: a[row, ...] for n, a in arrays.items()} for row in range(batch_size(work))]

    def _load(self, arrays: Arrays) -> dict[str, Any]:
        """Return one request's arguments, or raise `InferenceError`."""
        side = self._request
        values: dict[str, Any] = {}
        for name, field in side.fields.items():
            if name not in arrays:
                values |= {name: None} if name in side.required else {}
            elif field.form == "array":
                is_text = side.declared[name].is_text
                values[name] = decoded(arrays[name], name, self._model) if is_text else arrays[name]
            else:
                try:
                    values[name] = fields.value_of(field, arrays[name])
                except (RecursionError, ValueError) as error:
                    message = f"invalid input '{name}' for model '{self._model}': {error}"
                    raise InferenceError(message) from None
        try:
            loaded = side.converter.load(values)
        except (RecursionError, ValueError) as error:
            raise InferenceError(f"invalid input for model '{self._model}': {error}") from None
        return {self._whole: loaded} if self._whole else dict(vars(loaded))

    def _stacked(self, results: list[Any]) -> Arrays:
        """Join the results for the rows of one request. It has several only on KServe's routes."""
        rows = [self.outputs(result) for result in results]
        for name in {name for row in rows for name in row}:
            if len({row[name].shape if name in row else None for row in rows}) > 1:
                raise ValueError(f"output '{name}' differs in shape between a request's rows")
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def _kind(datatype: str) -> str:
    """Return what the datatypes that can hold the same plain type have in common."""
    letters = re.sub(r"TYPE_|\d", "", datatype)
    return {"UINT": "INT", "BF": "FP", "STRING": "BYTES"}.get(letters, letters)


def _prefix(model: str, side: str) -> str:
    """Begin the names of a model's definitions, in the characters that OpenAPI allows."""
    safe = re.sub(r"[^\w-]", "_", model, flags=re.ASCII)
    return f"{safe}{'' if safe == model else zlib.crc32(model.encode())}.{side}."


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
