"""A model's own Python environment: unpack it, activate it, and add what a host needs."""

import json
import os
import subprocess
import sys
import sysconfig
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import trio

from tercet.model_repo.config.folder import ENVIRONMENT, ModelFolder
from tercet.model_repo.ipc.forks import TRIO_AND_ITS_NEEDS
from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.model_repo.ipc.scratch import Scratch, remove_leftovers

_OLDEST = [3, 11]
# Hosts import these. An environment that lacks one borrows the server's, if it can load it.
_PURE = TRIO_AND_ITS_NEEDS
_COMPILED = ("msgspec", "numpy", "ml_dtypes")
_OPTIONAL = {"ml_dtypes"}  # Only BF16 needs it.

_ACTIVATE = """
unset CONDA_PREFIX
if [ -f "$1/bin/activate" ]; then . "$1/bin/activate"; fi
exec "${@:2}"
"""
_PROBE = """
import json, os, sys, sysconfig
sys.path[:] = [entry for entry in sys.path if entry]
from importlib.util import find_spec
with open(sys.argv[1], "w") as file:
    missing = [name for name in sys.argv[2:] if find_spec(name) is None]
    abi = sysconfig.get_config_var("SOABI")
    json.dump([sys.version_info[:2], abi, missing, dict(os.environ)], file)
"""


@dataclass(frozen=True, slots=True)
class Interpreter:
    executable: str = sys.executable
    variables: Mapping[str, str] | None = None  # None means the server's own.


SERVERS_OWN = Interpreter()


@dataclass(slots=True)
class _Shared:
    scratch: Scratch
    users: int = 0
    lock: trio.Lock = field(default_factory=trio.Lock)
    interpreter: Interpreter | None = None


_open: trio.lowlevel.RunVar[dict[object, _Shared]] = trio.lowlevel.RunVar("environments")


@asynccontextmanager
async def open_environment(folder: ModelFolder) -> AsyncIterator[Interpreter]:
    """Prepare the model's Python, or raise `LoadError`. Models share an unpacked archive."""
    if (path := folder.environment) is None:
        yield SERVERS_OWN
        return
    _open.set(table := _open.get({}))
    try:
        found = path.stat()
        # A folder's packages may have changed, so each load looks at it afresh.
        key = object() if path.is_dir() else (found.st_dev, found.st_ino, found.st_ctime_ns)
        if key not in table:
            table[key] = _Shared(Scratch("environment"))
    except (OSError, ValueError) as error:
        raise _located(folder, Problem(f"cannot open its environment: {error}")) from None
    shared = table[key]
    shared.users += 1
    try:
        async with shared.lock:
            try:
                shared.interpreter = shared.interpreter or await _prepare(path, shared.scratch.path)
            except LoadError as error:
                raise _located(folder, error.problem) from None
            except OSError as error:
                raise _located(folder, Problem(f"cannot use {path}: {error}")) from None
        yield shared.interpreter
    finally:
        shared.users -= 1
        if not shared.users:
            del table[key]
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(shared.scratch.remove)


def _located(folder: ModelFolder, problem: Problem) -> LoadError:
    at = ("parameters", ENVIRONMENT)
    return LoadError(folder.source.locate(Problem(problem.message, problem.hint, field=at)))


async def _prepare(path: Path, scratch: Path) -> Interpreter:
    root, borrowed, report = path, scratch / "lent", scratch / "report.json"
    if not await trio.Path(path).is_dir():
        await trio.to_thread.run_sync(remove_leftovers)  # They may have taken the room for it.
        (root := scratch / "unpacked").mkdir(exist_ok=True)
        hint = "check that the archive is whole, and not a Git LFS pointer"
        await _run(
            f"cannot unpack {path}", hint, ["tar", "--no-same-owner", "-xf", path, "-C", root]
        )
        if len(inner := list(root.glob("*/bin/activate"))) == 1 and not (root / "bin").exists():
            root = inner[0].parents[1]  # Someone packed the folder, and not its contents.
    python = root / "bin/python"
    if not python.exists():
        hint = "name a virtualenv whose Python is on this machine, or what conda-pack has made"
        raise LoadError(Problem(f"{path} has no working bin/python", hint))

    variables = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"}
    variables["PYTHONNOUSERSITE"] = "1"
    _put_first(variables, "PATH", root / "bin")
    command: list[str | Path] = ["bash", "-c", _ACTIVATE, "bash", root]
    command += [python, "-c", _PROBE, report, *_PURE, *_COMPILED]
    await _run(f"cannot start the Python of {path}", "", command, variables)
    version, abi, missing, variables = json.loads(report.read_text())

    theirs, ours = (f"{major}.{minor}" for major, minor, *_ in (version, sys.version_info))
    if version < _OLDEST:
        raise LoadError(Problem(f"{path} has Python {theirs}", "make it with Python 3.11 or later"))
    if abi != sysconfig.get_config_var("SOABI"):
        if needed := [name for name in _COMPILED if name in missing and name not in _OPTIONAL]:
            message = (
                f"{path} lacks {' and '.join(needed)}, and its Python {theirs} cannot use "
                f"the server's, which is built for {ours}"
            )
            hint = f"pip install {' '.join(needed)} there, or run Tercet on Python {theirs}"
            raise LoadError(Problem(message, hint))
        missing = [name for name in missing if name in _PURE]
    borrowed.mkdir(exist_ok=True)
    for name in ("tercet", *missing):
        if (spec := find_spec(name)) and spec.origin:
            (borrowed / name).symlink_to(Path(spec.origin).parent)
    _put_first(variables, "PYTHONPATH", borrowed)
    if not (root / "pyvenv.cfg").exists():  # Conda's shared libraries need this, as in Triton.
        _put_first(variables, "LD_LIBRARY_PATH", root / "lib")
    return Interpreter(str(python), variables)


def _put_first(variables: dict[str, str], name: str, folder: Path) -> None:
    variables[name] = os.pathsep.join(filter(None, [str(folder), variables.get(name)]))


async def _run(
    failure: str, hint: str, command: list[str | Path], variables: Mapping[str, str] | None = None
) -> None:
    result = await trio.run_process(
        command, stdout=subprocess.DEVNULL, capture_stderr=True, check=False, env=variables
    )
    if result.returncode:
        said = result.stderr.decode(errors="replace").strip().splitlines()[-3:]
        raise LoadError(Problem(f"{failure}: {'; '.join(said) or result.returncode}", hint))
