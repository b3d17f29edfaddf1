"""Compile a `.cu` file with nvcc, and keep the result for the next load."""

import codecs
import fcntl
import hashlib
import io
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

from tercet.model_repo.backends.cuda.cubin import read_offsets
from tercet.model_repo.backends.cuda.missing import Missing, Unusable
from tercet.model_repo.host.backend import log
from tercet.model_repo.ipc.problems import LoadError, Problem

INCLUDE = Path(__file__).resolve().with_name("include")
# `file(3): error: ...` is from nvcc's front end, and `file:3:9: error: ...` from the preprocessor.
_ERROR = re.compile(r"^(.+?)(?:\((\d+)\)|:(\d+):\d+): (?=(?:\w+ )?error)", re.MULTILINE)
_UNSUPPORTED = re.compile(r"nvcc fatal +: (?:Unsupported gpu architecture|Value) '\w+_(\d+a?)'")


class Compiled(msgspec.Struct):
    cubin: bytes
    ptx: str  # This gives each kernel's parameters, which PyCUDA cannot ask of a cubin.
    offsets: dict[str, list[int]]
    prototypes: list[str]  # These are like `scale(float const*, int)`. PTX has only the sizes.


def find_nvcc() -> str:
    folders = [*os.get_exec_path(), sysconfig.get_path("scripts"), "/usr/local/cuda/bin"]
    if nvcc := shutil.which("nvcc", path=os.pathsep.join(folders)):
        return str(Path(nvcc).absolute())
    raise Missing("nvcc is not on the PATH", "install the CUDA toolkit")


def compile_source(source: Path, architecture: str, flags: Sequence[str]) -> Compiled:
    """Compile a file or read it from the cache. Raises `LoadError` or `Missing`."""
    # With `-arch=sm_90a`, `-E` would leave out the text that is only for sm_90a.
    target = f"-gencode=arch={architecture.replace('sm', 'compute')},code={architecture}"
    command = [find_nvcc(), target, f"-I{INCLUDE}"]
    if source.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise LoadError(Problem("nvcc cannot read UTF-16", "save it as UTF-8", str(source)))
    try:
        return _compile_once(source, architecture, [*command, "-I..", *flags])
    except LoadError:
        _check_toolchain(command)
        raise


def _check_toolchain(command: Sequence[str]) -> None:
    """Raise `Unusable` if a faultless kernel fails too, as it does with no g++ or one too new."""
    with tempfile.TemporaryDirectory(prefix="tercet-") as folder:
        source = Path(folder, "empty.cu")
        source.write_text("__global__ void empty() {}\n")
        result = _execute(source, [*command, "-cubin", source.name])
    if result.returncode:
        stderr = " ".join(result.stderr.decode(errors="replace").split())
        hint = "install the whole CUDA toolkit, and a g++ that it supports"
        raise Unusable(f"nvcc cannot compile even an empty kernel ({stderr})", hint) from None


def _compile_once(source: Path, architecture: str, command: Sequence[str]) -> Compiled:
    # Preprocessed text covers every header. It names the model's files by their relative paths,
    # so a model that has only moved is not compiled again.
    text, version = _run(source, *command, "-E", source.name), _run(source, command[0], "--version")
    key = hashlib.sha256(msgspec.msgpack.encode([command, version, text])).hexdigest()
    with _entry(key) as file:
        with suppress(msgspec.DecodeError):  # It is new, or its writer was killed.
            return msgspec.msgpack.decode(file.read(), type=Compiled)
        log.info("compiling %s for %s", source, architecture)
        compiled = _compile(source, command)
        with suppress(OSError):  # A full disk costs only the next load's time.
            file.truncate(0)
            file.write(msgspec.msgpack.encode(compiled))
        return compiled


def _entry(key: str) -> BinaryIO:
    """Open and lock a cache entry, so that only one of several instances compiles it."""
    try:
        path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tercet/cuda", key)
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b", buffering=0)
        fcntl.flock(file, fcntl.LOCK_EX)
    except (OSError, RuntimeError) as error:  # The second is for a user with no home.
        log.warning("cannot keep the compiled kernels for the next load: %s", error)
        return io.BytesIO()
    file.seek(0)
    return file


def _compile(source: Path, command: Sequence[str]) -> Compiled:
    with tempfile.TemporaryDirectory(prefix="tercet-") as name:
        folder = Path(name)
        cubin, ptx = folder / "kernels.cubin", folder / f"{source.stem}.ptx"
        _run(source, *command, "-cubin", "--keep", f"--keep-dir={name}", f"-o={cubin}", source.name)
        image, prototypes = cubin.read_bytes(), _prototypes(source, folder)
        return Compiled(image, ptx.read_text(errors="replace"), read_offsets(image), prototypes)


def _prototypes(source: Path, folder: Path) -> list[str]:
    """Read the kernels' C++ types from their stubs' names, which have them even if `extern "C"`."""
    stubs = "".join(file.read_text(errors="replace") for file in folder.glob("*.stub.c"))
    names = set(re.findall(r"__device_stub_(_Z\w+)", stubs))
    return _run(source, "c++filt", *names).decode().splitlines() if names else []


def _execute(source: Path, command: Sequence[str]) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(command, cwd=source.parent, capture_output=True, check=False)
    except OSError as error:
        what = f"{Path(command[0]).name} cannot be run ({error.strerror})"
        raise Unusable(what, "install the CUDA toolkit, g++ and binutils") from None


def _run(source: Path, *command: str) -> bytes:
    result = _execute(source, command)
    stderr = result.stderr.decode(errors="replace").strip()
    if result.returncode == 0:
        if stderr:
            log.warning("nvcc: %s", stderr)
        return result.stdout
    if found := _UNSUPPORTED.search(stderr):
        raise Unusable(f"nvcc cannot compile for sm_{found[1]}", "install a CUDA toolkit that can")
    if found := _ERROR.search(stderr):
        file, line = os.path.normpath(source.parent / found[1]), int(found[2] or found[3])
        hint = "#include <tercet.cuh>" if 'identifier "tercet" is undefined' in stderr else ""
        raise LoadError(Problem(f"nvcc: {stderr[found.end() :]}", hint, file, line))
    raise LoadError(Problem(f"nvcc exited with {result.returncode}: {stderr}", file=str(source)))
