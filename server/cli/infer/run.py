"""Send the request, and show what comes back."""

import argparse
import base64
import json
import shlex
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.schema import Field
from tercet.scheduler.spec import TensorSpec
from tercet.scheduler.tensors import datatype_of, format_shape
from tercet.server.cli.infer.inputs import read_inputs
from tercet.server.client.base import Arrays
from tercet.server.client.interface import Interface, read_interface
from tercet.server.client.remote import RemoteClient, connect
from tercet.server.http.plain_json import ARRAY
from tercet.server.system.terminal import printable

_Fields = Mapping[str, Field]

_SHOWN_ELEMENTS = 64
_SHOWN_BYTES = 200  # Of an element that is not text.


async def run(options: argparse.Namespace) -> int:
    """Return the exit status."""
    try:
        async with connect(options.url.geturl(), headers=dict(options.header)) as client:
            return await _call(client, options)
    except InferenceError as error:
        message = error.message
        if message.startswith("no answer from"):
            message += "\nhint: start `tercet serve`, or name its HTTP port with --url"
        return _fail(message, 1)
    except ValueError as error:
        return _fail(str(error), 2)


async def _call(client: RemoteClient, options: argparse.Namespace) -> int:
    model, version = options.model, options.model_version
    # A worker's handler may list no tensors at all.
    interface = read_interface(await client.metadata(model, version=version), may_be_empty=True)
    with suppress(InferenceError, ValueError):  # A server may keep its configs to itself.
        config = await client.config(model, version=version)
        interface = replace(interface, schema=read_interface(config).schema)
    schema = interface.schema
    taken, given = (schema.inputs, schema.outputs) if schema else ({}, {})
    if interface.inputs and not options.inputs:
        print(printable(_usage(model, interface, taken, given)))
        return 0
    arrays = read_inputs(options.inputs, interface.inputs, taken)
    keywords = {
        "outputs": options.output,
        "version": version,
        "parameters": dict(options.parameter),
    }
    show = partial(_as_json if options.json else _as_text, fields=given)
    try:
        print(show(await client.infer(model, arrays, **keywords)), flush=True)
    except InferenceError as error:  # Metadata does not say whether a model streams.
        if error.code is not Code.UNSUPPORTED or "decoupled" not in error.message:
            raise
        async with client.stream(model, arrays, **keywords) as responses:
            async for response in responses:
                print(show(response), flush=True)
    return 0


def _usage(model: str, interface: Interface, taken: _Fields, given: _Fields) -> str:
    lines = [f"input  {_described(spec, taken)}" for spec in interface.inputs]
    lines += [f"output {_described(spec, given)}" for spec in interface.outputs]
    needed = [spec for spec in interface.inputs if not taken.get(spec.name, ARRAY).optional]
    examples = [_example(s, taken.get(s.name, ARRAY)) for s in needed or interface.inputs[:1]]
    return "\n".join([*lines, "", f"example: {shlex.join(['tercet', 'infer', model, *examples])}"])


def _described(spec: TensorSpec, fields: _Fields) -> str:
    field = fields.get(spec.name, ARRAY)
    notes = {"JSON": field.form == "json", "file": field.binary, "optional": field.optional}
    title = _title(spec.name, spec.datatype, spec.published_shape)
    return ", ".join([title, *(note for note, holds in notes.items() if holds)])


def _example(spec: TensorSpec, field: Field) -> str:
    if field.binary:
        return f"{spec.name}@FILE"
    if field.form == "json" and "string" not in field.json_types:
        return f"{spec.name}@FILE.json"
    fixed = [size for size in spec.published_shape if size not in (-1, 1)]
    if len(fixed) > 1 or sum(fixed) > 8 or (fixed and spec.datatype == "BYTES"):
        return f"{spec.name}@FILE.npy"
    value = {"BYTES": "hello", "BOOL": "true"}.get(spec.datatype, "1")
    return f"{spec.name}={','.join([value] * (sum(fixed) or 1))}"


def _title(name: str, datatype: str, shape: tuple[int, ...]) -> str:
    return f"{name} {datatype} {format_shape(shape)}"


def _as_text(outputs: Arrays, fields: _Fields) -> str:
    width, lines = shutil.get_terminal_size((100, 0)).columns, []
    for name, array in outputs.items():
        title = printable(_title(name, datatype_of(array.dtype), array.shape), keep="")
        values = np.array2string(
            array.astype(np.float32) if array.dtype.name == "bfloat16" else array,
            max_line_width=width,
            threshold=_SHOWN_ELEMENTS,
            separator=", ",
            formatter={"object": _json_text if fields.get(name, ARRAY).form == "json" else _string},
        )
        fits = "\n" not in values and len(title) + len(values) + 2 <= width
        lines.append(f"{title}: {values}" if fits else f"{title}:\n{values}")
    return "\n".join(lines)


def _string(value: Any) -> str:
    try:
        return repr(value.decode())
    except UnicodeDecodeError:
        rest = f"... ({len(value)} bytes)" if len(value) > _SHOWN_BYTES else ""
        return f"{value[:_SHOWN_BYTES]!r}{rest}"


def _json_text(value: Any) -> str:
    return printable(value.decode(errors="replace"), keep="")


def _as_json(outputs: Arrays, fields: _Fields) -> str:
    return json.dumps({n: _listed(n, array, fields.get(n, ARRAY)) for n, array in outputs.items()})


def _listed(name: str, array: NDArray[Any], field: Field) -> object:
    """Return an output as nested lists, or a plain value as `/generate` writes it."""
    if field.form != "array" and array.shape[:-1] == (1,):  # This is a batch of one.
        array = array[0]
    if field.form in ("value", "json") and array.shape[-1:] == (1,):
        array = array[..., 0]
    if array.dtype != object:
        return array.tolist()

    def read(item: bytes) -> object:
        if field.form == "json":
            return json.loads(item)
        return (base64.b64encode(item) if field.binary else item).decode()

    values = np.empty(array.shape, object)
    try:
        for index, item in np.ndenumerate(array):
            values[index] = read(item)
        return values.tolist()
    except UnicodeDecodeError:
        message = f"output '{name}' is not UTF-8 text, so JSON cannot carry it: leave out --json"
        raise ValueError(message) from None


def _fail(message: str, status: int) -> int:
    print(f"error: {printable(message)}", file=sys.stderr)
    return status
