"""Saves and loads the scenario files of `--replay`. Their tensors are in KServe's JSON."""

import json
import math
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from tercet.scheduler.tensors import DATATYPES, Tensor
from tercet.server.client.http_bodies import tensor_json
from tercet.server.http import json_values
from tercet.server.lab.stress.client import StressError
from tercet.server.lab.stress.options import MAX_CALLERS
from tercet.server.lab.stress.scenario import MAX_MS, Behavior, Caller, Scenario

FORMAT = 2  # Format 1 has only the callers, which are played once.
ROUNDS = 20
_MAX_FILE = 256 << 20


class _Input(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    datatype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)], ...]
    data: list[Any]


class _Caller(msgspec.Struct, forbid_unknown_fields=True):
    inputs: list[_Input]
    outputs: tuple[str, ...] = ()
    manner: Behavior = Behavior.WAIT
    ms: Annotated[int, msgspec.Meta(ge=0, le=MAX_MS)] = 0
    binary: bool = False


class _Head(msgspec.Struct):
    format: int


_Scenario = Annotated[list[_Caller], msgspec.Meta(min_length=1, max_length=MAX_CALLERS)]


class _File(msgspec.Struct):
    callers: _Scenario
    history: list[_Scenario] = []
    probes: Annotated[list[_Caller], msgspec.Meta(max_length=MAX_CALLERS)] = []
    rounds: Annotated[int, msgspec.Meta(ge=1, le=1_000_000)] = 1


class Saved(NamedTuple):
    scenario: Scenario
    history: Sequence[Scenario]  # These were played before it.
    probes: Sequence[Caller]  # These lone requests showed what it had broken.
    rounds: int = ROUNDS  # Timing differs from run to run, so it may take several to fail.


def request_json(caller: Caller) -> str:
    """Write a caller's request as a body that `/infer` takes."""
    body: dict[str, Any] = {"inputs": list(map(tensor_json, caller.inputs))}
    if caller.outputs:
        body["outputs"] = [{"name": name} for name in caller.outputs]
    return msgspec.json.encode(body).decode()


def save(folder: Path, saved: Saved, model: str, seed: int, fault: str) -> Path:
    """Write a new file, never over an old one, and return its path. Raises `OSError`."""
    content = {
        "format": FORMAT,
        "model": model,
        "seed": seed,
        "fault": fault,
        "rounds": saved.rounds,
        "callers": _written(saved.scenario),
        "probes": _written(saved.probes),
        "history": list(map(_written, saved.history)),
    }
    folder.mkdir(parents=True, exist_ok=True)
    paths = (folder / f"stress-{seed}{f'-{n}' if n > 1 else ''}.json" for n in count(1))
    path = next(path for path in paths if not path.exists())
    with path.open("xb") as file:
        file.write(msgspec.json.encode(content) + b"\n")
    return path


def load(path: Path) -> Saved:
    """Read a saved scenario. Raises `StressError`."""
    try:
        with path.open("rb") as file:
            if len(text := file.read(_MAX_FILE + 1)) > _MAX_FILE:
                raise ValueError(f"larger than {_MAX_FILE >> 20} MiB")
        content = json.loads(text)
        if (version := msgspec.convert(content, _Head).format) not in (1, FORMAT):
            raise ValueError(f"its format is {version!r}, and this release reads format 1 and 2")
        given = msgspec.convert(content, _File)
        scenario, probes, *history = (
            tuple(map(_caller, each)) for each in (given.callers, given.probes, *given.history)
        )
        return Saved(scenario, history, probes, given.rounds)
    except OSError as error:
        raise StressError(f"{path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise StressError(f"{path}: not valid JSON: {error}") from None
    except (ValueError, RecursionError) as error:
        raise StressError(f"{path}: {error}") from None


def _written(callers: Sequence[Caller]) -> list[dict[str, Any]]:
    return [
        {
            "manner": caller.behavior,
            "ms": caller.ms,
            "binary": caller.binary,
            "outputs": caller.outputs,
            "inputs": list(map(tensor_json, caller.inputs)),
        }
        for caller in callers
    ]


def _caller(given: _Caller) -> Caller:
    for name in (*given.outputs, *(tensor.name for tensor in given.inputs)):
        json_values.text(name, "a tensor's name")
    inputs = tuple(map(_tensor, given.inputs))
    return Caller(inputs, given.outputs, given.manner, given.ms, given.binary)


def _tensor(given: _Input) -> Tensor:
    values = json_values.flatten(given.data)
    if given.datatype not in DATATYPES:
        raise ValueError(f"input {given.name!r} has the unknown data type {given.datatype!r}")
    if len(values) != math.prod(given.shape):
        raise ValueError(f"input {given.name!r}: {len(values)} elements do not fill its shape")
    return Tensor(given.name, given.datatype, given.shape, json_values.pack(values, given.datatype))
