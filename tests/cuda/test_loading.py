"""Compiling, placing instances, and what an author is told when a model cannot load."""

import inspect
import logging
import os
import re
from pathlib import Path

import pytest

from tercet.model_repo.backends.cuda import compiler
from tercet.model_repo.backends.cuda.compiler import compile_source
from tercet.model_repo.backends.cuda.declared import Declaration
from tercet.model_repo.backends.cuda.kernels import read_kernels
from tercet.model_repo.backends.cuda.missing import Missing
from tercet.model_repo.backends.cuda.settings import Settings
from tercet.model_repo.ipc.problems import LoadError
from tests.cuda.conftest import ON_GPU
from tests.cuda.support import PROBE, copy_bundled, write_kernel, write_probe
from tests.support import repos
from tests.support.http import given
from tests.support.server import check, serve

SCALE = read_kernels(
    ".entry scale(.param .u64 x, .param .u64 y, .param .u64 n, .param .f32 by)"
    ".entry wide(.param .u64 .ptr .align 1 x, .param .u64 y)"  # As PTX is for sm_100.
    ".entry _Z5plainPf(.param .u64 y)",
    {"scale": [0, 8, 16, 24], "wide": [0, 8], "_Z5plainPf": [0]},
    ["scale(float const*, float*, unsigned long, float)", "wide(double const*, float*)"],
)
GOOD = {"kernel": "scale(x[n], y[n], n, 0.5)", "grid": "ceil(n / 256)", "block": "256"}


def declared(changes):
    tensors = {name: {"name": name, "data_type": "TYPE_FP32", "dims": [-1]} for name in "xy"}
    config = {"name": "m", "max_batch_size": 0, "input": [tensors["x"]], "output": [tensors["y"]]}
    config |= {"batch_input": [], "batch_output": []}
    config["parameters"] = {key: {"string_value": text} for key, text in (GOOD | changes).items()}
    return Declaration(config)


def status_of(output, model):
    """A model's cell in the table, with its lines joined."""
    [cell] = re.findall(rf"│ {model} +│.*?│ (.*?)(?=\n│ \w|\n└)", output, re.DOTALL)
    return " ".join(cell.replace("│", "").split())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grid": ""}, "has no parameter 'grid'"),
        ({"kernel": "scale"}, "it must be a call"),
        ({"kernel": "scale(x[n], y[n]"}, "cannot read 'scale(x[n], y[n]'"),
        ({"kernel": "scale(x[n], z[n], n, 1)"}, "unknown tensor 'z'"),
        ({"kernel": "scale(x[n], y[m], n, 1)"}, "unknown name 'm'"),
        ({"kernel": "scale(x[n, m], y[n], n, 1)"}, "input 'x' has 1 dimensions"),
        ({"kernel": "scale(x[n], y, n, 1)"}, "output 'y' has 1 dimensions"),
        ({"kernel": "scale(x[n], n, 1)"}, "output 'y' must be in the call"),
        ({"kernel": "scael(x[n], y[n], n, 1)"}, "no kernel 'scael'; the file has scale, wide"),
        ({"kernel": "plain(y[1])", "grid": "1"}, "kernel 'plain' must be declared `extern"),
        ({"kernel": "wide(x[n], y[n])"}, "double*, which cannot hold an array of float32"),
        ({"kernel": "scale(n, x[n], y[n], 1)"}, "of type float*, which cannot hold 1"),
        ({"kernel": "scale(x[n], y[n], x, 1)"}, "unsigned long, which cannot hold an array"),
        ({"kernel": "scale(x[n], y[n], -1, 1)"}, "unsigned long, which cannot hold -1"),
        ({"kernel": "scale(x[n], y[n], n, 1e99)"}, "float, which cannot hold 1e+99"),
        ({"kernel": "scale(x[n], y[n], n, 0.5f)"}, "cannot read"),
        ({"block": "64, 32"}, "a block has 1024 threads at most"),
        ({"grid": "1" + " + 1" * 2000}, "the limit is 4096"),
        ({"kernel": "scale(x[n], y[n], n)"}, "takes 4 arguments; got 3"),
        ({"kernel": "scale(x[n], y[n], 0.5, n)"}, "unsigned long, which cannot hold 0.5"),
        ({"kernel": "scale(x[n], y[n], n, cancel)"}, "cannot hold the cancel flags"),
        ({"kernel": "scale(x[n], y[n], n, (1, 2) < 3)"}, "cannot use (1, 2)"),
        ({"grid": "n / 256"}, "n / 256 must be one to three whole numbers"),
        ({"block": "1, 2, 3, 4"}, "must be one to three whole numbers"),
        ({"grid": "ceil(n, 256)"}, "takes exactly one argument"),
        ({"grid": "open('file')"}, "cannot use open('file')"),
        ({"grid": "n.real"}, "cannot use n.real"),
        ({"grid": "9 ** n"}, "cannot use"),
        ({"requires": "n > 0, n < 9"}, "must be one condition"),
        ({"requires": "max(n) < 9"}, "'requires': max(n) < 9: "),
    ],
)
def test_a_mistake_in_a_declaration_is_found_at_load(changes, message):
    with pytest.raises(LoadError, match=re.escape(message)):
        declared(changes).launching(SCALE)


@pytest.mark.parametrize(
    "changes", [{"kernel": "scale(x[n], y[n - 2], n - 2, 0.5)"}, {"block": "2048 // n"}]
)
def test_a_value_that_depends_on_the_request_is_not_judged_at_load(changes):
    assert inspect.iscoroutinefunction(declared(changes).launching(SCALE))


@pytest.mark.parametrize("flag", ["-arch=sm_80", "-ccbin=other", "-DA=$HOME", "-DA=1;B", "-Xptxas"])
def test_a_config_cannot_have_nvcc_run_a_program_or_change_its_output(flag):
    def flags(text):
        parameters = {"nvcc_flags": {"string_value": text}}
        return Settings.read({"max_batch_size": 0, "parameters": parameters}).flags

    assert flags(" -DA=1.5f\n--use_fast_math ") == ("-DA=1.5f", "--use_fast_math")
    with pytest.raises(LoadError, match=re.escape(f"cannot have {flag!r}")):
        flags(f"-O3 {flag}")


def test_the_cache_knows_source_headers_flags_and_architecture(nvcc, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    caplog.set_level(logging.INFO)
    source = tmp_path / "it's a $model" / "1" / "model.cu"
    source.parent.mkdir(parents=True)
    header = source.parents[1] / "value.cuh"
    header.write_text("#define VALUE 1\n")
    text = '#include "value.cuh"\r\nextern "C" __global__ void k(int* y) { *y = VALUE; }\r\n'
    source.write_text(text, "utf-8-sig")

    def compiles(architecture="sm_90", *flags):
        caplog.clear()
        compiled = compile_source(source, architecture, flags)
        [kernel] = read_kernels(compiled.ptx, compiled.offsets, compiled.prototypes).values()
        assert (kernel.name, [each.type for each in kernel.parameters]) == ("k", ["int*"])
        return "compiling" in caplog.text

    first = compile_source(source, "sm_90", ())
    # From here on only the cache's key matters, and each real compile takes a second or more.
    monkeypatch.setattr(compiler, "_compile", lambda source, command: first)
    assert not compiles()
    assert compiles("sm_80")
    assert compiles("sm_90", "--use_fast_math")
    header.write_text("#define VALUE 2\n")
    assert compiles()
    for entry in (tmp_path / "tercet/cuda").iterdir():
        entry.write_bytes(entry.read_bytes()[:100])
    assert compiles()

    monkeypatch.setenv("XDG_CACHE_HOME", str(header))  # Not a folder.
    assert compiles()
    assert "cannot keep the compiled kernels" in caplog.text

    header.write_text("\n#include <absent.h>\n")
    with pytest.raises(LoadError, match=r"\$model/value\.cuh:2: nvcc: fatal error: absent\.h"):
        compiles()
    source.write_text(text, "utf-16")
    with pytest.raises(LoadError, match="cannot read UTF-16"):
        compiles()


def test_a_gpu_that_nvcc_does_not_know_is_no_fault_of_the_model(nvcc):
    with pytest.raises(Missing, match="nvcc cannot compile for sm_20"):
        compile_source(PROBE / "model.cu", "sm_20", ())


ALIGNED = """
struct alignas(32) Small { float values[8]; };
struct alignas(64) Large { float values[16]; };
struct Huge { float values[5000]; };
extern "C" __global__ void aligned(float* y, Small small, char c, Large large, int n) {
  y[0] = small.values[1], y[1] = c, y[2] = large.values[15], y[3] = n;
}
extern "C" __global__ void huge(float* y, Huge huge, int n) { *y = huge.values[n]; }
extern "C" __global__ void bare() {}
"""
LAUNCH_ALIGNED = """
import numpy as np
from tercet import cuda

def record(values):
    return np.array((values,), [("values", np.float32, len(values))])[()]

async def infer(x):
    y = await cuda.zeros(4, np.float32)
    await cuda.launch("aligned", y, record(x[:8]), 7, record(x), 9, grid=1, block=1)
    return (await cuda.download(y))[0]
"""


@pytest.mark.parametrize(
    ("architecture", "offsets"),
    [("sm_80", [0, 32, 64, 96, 160]), ("sm_90a", [0, 16, 48, 112, 176])],
)
def test_offsets_depend_on_the_gpu(nvcc, tmp_path, monkeypatch, architecture, offsets):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (source := tmp_path / "model.cu").write_text(ALIGNED)
    found = compile_source(source, architecture, ()).offsets
    assert found == {"aligned": offsets, "huge": [0, 8, 20008], "bare": []}


def test_structs_of_any_alignment_reach_the_kernel(gpu, tmp_path):
    folder = write_kernel(tmp_path, "aligned", repos.X_TO_Y, ALIGNED, device_memory_mb=1)
    (folder / "launch.py").write_text(LAUNCH_ALIGNED)
    with serve(tmp_path, env=gpu) as server:
        answer = server.http.infer("aligned", {"inputs": [given("x", list(range(100, 116)))]})
    assert answer.data() == [101, 7, 115, 9]


@pytest.mark.parametrize(
    ("absent", "reason"),
    [
        (r".*(gcc|[gc]\+\+)(-\d+)?", "nvcc cannot compile even an empty kernel"),
        (r"c\+\+filt", "c++filt cannot be run"),
    ],
    ids=["compiler", "c++filt"],
)
def test_the_reference_is_served_with_half_a_toolchain(gpu, tmp_path, absent, reason):
    (programs := tmp_path / "bin").mkdir()
    for folder in filter(Path.is_dir, map(Path, os.get_exec_path(os.environ | gpu))):
        for program in folder.iterdir():
            if not re.fullmatch(absent, program.name) and not os.path.lexists(
                programs / program.name
            ):
                (programs / program.name).symlink_to(program)
    copy_bundled(tmp_path / "models", "cuda_add_sub")
    env = gpu | {"PATH": str(programs), "XDG_CACHE_HOME": str(tmp_path)}
    with serve(tmp_path / "models", env=env) as server:
        assert f"on its NumPy reference, since {reason}" in status_of(server.output, "cuda_add_sub")
        inputs = [given(name, [3, 1], shape=[1, 2]) for name in ("INPUT0", "INPUT1")]
        assert server.http.infer("cuda_add_sub", {"inputs": inputs}).data("OUTPUT0") == [6, 2]


def test_with_a_gpu(gpu, tmp_path):
    write_kernel(tmp_path, "typo", repos.X_TO_Y, "\n__global__ void k() { oops = 1; }", **GOOD)
    write_kernel(tmp_path, "misnamed", repos.X_TO_Y, **GOOD)
    write_probe(tmp_path, "greedy", device_memory_mb=999_999_999)
    write_probe(tmp_path, "elsewhere", "instance_group { kind: KIND_GPU gpus: [99] }\n")
    last = 0 if ON_GPU else 1
    write_probe(tmp_path, "placed", f"instance_group {{ kind: KIND_GPU gpus: [{last}] }}\n")
    status, output = check(tmp_path, gpu)
    assert status == 1
    assert 'typo/1/model.cu:2: nvcc: error: identifier "oops" is undefined' in output
    assert "misnamed/config.pbtxt:4: parameter 'kernel': there is no kernel 'scale'" in output
    assert "cannot give 3 streams 999999999 MiB of device memory" in status_of(output, "greedy")
    assert "needs a GPU, but there is no GPU 99" in status_of(output, "elsewhere")
    assert re.match(f"READY.*on GPU {last}", status_of(output, "placed"))
    assert "PyCUDA" not in output  # It complains at exit of a context that is left pushed.


@pytest.mark.skipif(ON_GPU, reason="only the emulator has broken GPUs")
def test_a_gpu_that_is_there_but_unusable(gpu, tmp_path):
    write_probe(tmp_path, "full")
    (tmp_path / "full/1/reference.py").write_text("async def infer(x):\n    return 2 * x\n")
    write_probe(tmp_path, "old", "instance_group { kind: KIND_GPU gpus: [1] }\n")
    _, output = check(tmp_path, gpu | {"CUDA_VISIBLE_DEVICES": "2,3"})
    assert re.match("READY.*reference, since GPU 0 takes no new process", status_of(output, "full"))
    assert "out of memory): check its free memory and compute mode" in output
    assert re.search("cannot load the kernels.*as new as nvcc", status_of(output, "old"))
    assert "PyCUDA" not in output


def test_a_driver_that_finds_no_gpu(gpu, tmp_path):
    copy_bundled(tmp_path, "cuda_add_sub")
    status, output = check(tmp_path, gpu | {"CUDA_VISIBLE_DEVICES": ""})
    assert status == 0
    assert "on its NumPy reference, since the driver finds no GPU (cuInit failed: no CUDA" in output


def test_with_no_gpu(tmp_path):
    """Whichever part is missing here: PyCUDA, the driver or the device."""
    copy_bundled(tmp_path, "cuda_add_sub", extra=repos.parameter("gird", 1))
    copy_bundled(tmp_path, "search")
    copy_bundled(tmp_path, "search", "demanding", "instance_group { kind: KIND_GPU }\n")
    write_probe(tmp_path, "bare")
    write_probe(tmp_path, "both", kernel="obey()")
    with serve(tmp_path, "--exit-on-error=false", env={"CUDA_VISIBLE_DEVICES": ""}) as server:
        output = server.output
        missing = "(PyCUDA is not installed|PyCUDA cannot load NVIDIA's driver|the driver finds no)"
        assert re.match(f"READY.*NumPy reference, since {missing}", status_of(output, "search"))
        assert re.search(f"needs a GPU, but {missing}.*KIND_AUTO", status_of(output, "demanding"))
        assert re.search(f"needs a GPU, but {missing}.*reference.py", status_of(output, "bare"))
        assert "both a launch.py and the parameter 'kernel'" in status_of(output, "both")
        assert "parameter 'gird' has no effect" in output
        inputs = [given(name, [3, 1], shape=[1, 2]) for name in ("INPUT0", "INPUT1")]
        assert server.http.infer("cuda_add_sub", {"inputs": inputs}).data("OUTPUT0") == [6, 2]
        found = server.http.infer("search", {"query": [1] * 384, "k": 3}, route="generate").json
        assert len(found["indices"]) == 3
        assert found["scores"] == sorted(found["scores"], reverse=True)
