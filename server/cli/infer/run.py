"""Send the request, and show what comes back."""

import argparse
import json
import shlex
import shutil
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.spec import TensorSpec
from tercet.scheduler.tensors import datatype_of, format_shape
from tercet.server.cli.infer.inputs import read_inputs
from tercet.server.client.base import Arrays, Client
from tercet.server.client.interface import Interface, read_interface
from tercet.server.client.remote import connect
from tercet.server.system.terminal import printable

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


async def _call(client: Client, options: argparse.Namespace) -> int:
    model, version = options.model, options.model_version
    # A worker's handler may list no tensors at all.
    interface = read_interface(await client.metadata(model, version=version), may_be_empty=True)
    if interface.inputs and not options.inputs:
        print(printable(_usage(model, interface)))
        return 0
    arrays = read_inputs(options.inputs, interface.inputs)
    keywords = {
        "outputs": options.output,
        "version": version,
        "parameters": dict(options.parameter),
    }
    show = _as_json if options.json else _as_text
    try:
        print(show(await client.infer(model, arrays, **keywords)), flush=True)
    except InferenceError as error:  # Metadata does not say whether a model streams.
        if error.code is not Code.UNSUPPORTED or "decoupled" not in error.message:
            raise
        async with client.stream(model, arrays, **keywords) as responses:
            async for response in responses:
                print(show(response), flush=True)
    return 0


def _usage(model: str, interface: Interface) -> str:
    lines = [
        f"{kind:7}{_title(spec.name, spec.datatype, spec.published_shape)}"
        for kind, specs in (("input", interface.inputs), ("output", interface.outputs))
        for spec in specs
    ]
    words = ["tercet", "infer", model, *map(_example, interface.inputs)]
    return "\n".join([*lines, "", f"example: {shlex.join(words)}"])


def _example(spec: TensorSpec) -> str:
    fixed = [size for size in spec.published_shape if size not in (-1, 1)]
    if len(fixed) > 1 or sum(fixed) > 8 or (fixed and spec.datatype == "BYTES"):
        return f"{spec.name}@FILE.npy"
    value = {"BYTES": "hello", "BOOL": "true"}.get(spec.datatype, "1")
    return f"{spec.name}={','.join([value] * (sum(fixed) or 1))}"


def _title(name: str, datatype: str, shape: tuple[int, ...]) -> str:
    return f"{name} {datatype} {format_shape(shape)}"


def _as_text(outputs: Arrays) -> str:
    width, lines = shutil.get_terminal_size((100, 0)).columns, []
    for name, array in outputs.items():
        title = printable(_title(name, datatype_of(array.dtype), array.shape), keep="")
        values = np.array2string(
            array.astype(np.float32) if array.dtype.name == "bfloat16" else array,
            max_line_width=width,
            threshold=_SHOWN_ELEMENTS,
            separator=", ",
            formatter={"object": _string},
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


def _as_json(outputs: Arrays) -> str:
    return json.dumps({name: _listed(name, array) for name, array in outputs.items()})


def _listed(name: str, array: NDArray[Any]) -> object:
    if array.dtype != object:
        return array.tolist()
    try:
        return (
            np.array([item.decode() for item in array.flat], object).reshape(array.shape).tolist()
        )
    except UnicodeDecodeError:
        message = f"output '{name}' is not UTF-8 text, so JSON cannot carry it: leave out --json"
        raise ValueError(message) from None


def _fail(message: str, status: int) -> int:
    print(f"error: {printable(message)}", file=sys.stderr)
    return status
