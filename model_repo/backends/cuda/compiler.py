"""Compile a `.cu` file with nvcc, and keep the result for the next load."""

import hashlib
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec

from tercet.model_repo.backends.base import log
from tercet.model_repo.backends.cuda.settings import Missing
from tercet.model_repo.problems import LoadError, Problem

INCLUDE = Path(__file__).resolve().with_name("include")
# `file(3): error: ...` is from nvcc's front end, and `file:3:9: error: ...` from the preprocessor.
_ERROR = re.compile(r"^(.+?)(?:\((\d+)\)|:(\d+):\d+): (?=(?:\w+ )?error)", re.MULTILINE)


class Compiled(msgspec.Struct):
    cubin: bytes
    ptx: str  # It says what parameters each kernel takes, which PyCUDA cannot ask of a cubin.
    prototypes: list[str]  # Such as `scale(float const*, float*, int)`. PTX has only the sizes.


def find_nvcc() -> str:
    folders = [*os.get_exec_path(), sysconfig.get_path("scripts"), "/usr/local/cuda/bin"]
    if nvcc := shutil.which("nvcc", path=os.pathsep.join(folders)):
        return str(Path(nvcc).absolute())
    raise Missing("nvcc is not on the PATH", "install the CUDA toolkit")


def compile_source(source: Path, architecture: str, flags: Sequence[str]) -> Compiled:
    """Raises `LoadError`, with nvcc's own words."""
    command = [find_nvcc(), f"-arch={architecture}", f"-I{INCLUDE}", "-I..", *flags]
    # Preprocessed text covers every header. It names the model's files by their relative paths,
    # so a model that has only moved is not compiled again.
    key = [
        command,
        _run(source, command[0], "--version"),
        _run(source, *command, "-E", source.name),
    ]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tercet", "cuda")
    entry = cache / hashlib.sha256(msgspec.msgpack.encode(key)).hexdigest()
    try:
        return msgspec.msgpack.decode(entry.read_bytes(), type=Compiled)
    except (OSError, msgspec.DecodeError):
        log.info("compiling %s for %s", source, architecture)

    with tempfile.TemporaryDirectory(prefix="tercet-") as folder:
        cubin = Path(folder, "kernels.cubin")
        _run(
            source, *command, "-cubin", "--keep", f"--keep-dir={folder}", f"-o={cubin}", source.name
        )
        ptx = Path(folder, f"{source.stem}.ptx").read_text(errors="replace")
        compiled = Compiled(cubin.read_bytes(), ptx, _prototypes(source, Path(folder)))
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=cache, delete=False) as draft:
            draft.write(msgspec.msgpack.encode(compiled))
        Path(draft.name).replace(entry)  # Other instances may be doing the same.
    except OSError as error:
        log.warning("cannot keep the compiled kernels for the next load: %s", error)
    return compiled


def _prototypes(source: Path, folder: Path) -> list[str]:
    """nvcc names each kernel's host stub for its C++ type, even if the kernel is `extern "C"`."""
    stubs = "".join(file.read_text(errors="replace") for file in folder.glob("*.stub.c"))
    names = set(re.findall(r"__device_stub_(_Z\w+)", stubs))
    return _run(source, "c++filt", *names).decode().splitlines() if names else []


def _run(source: Path, *command: str) -> bytes:
    result = subprocess.run(command, cwd=source.parent, capture_output=True, check=False)
    said = result.stderr.decode(errors="replace").strip()
    if result.returncode == 0:
        if said:
            log.warning("nvcc: %s", said)
        return result.stdout
    if found := _ERROR.search(said):
        file, line = os.path.normpath(source.parent / found[1]), int(found[2] or found[3])
        raise LoadError(Problem(f"nvcc: {said[found.end() :]}", file=file, line=line))
    raise LoadError(Problem(f"nvcc exited with {result.returncode}: {said}", file=str(source)))
