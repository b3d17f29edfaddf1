"""A GPU for machines that have none: real PyCUDA and real nvcc, on a stand-in for the driver."""

import os
import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from tercet.model_repo.backends.cuda.compiler import find_nvcc

HERE = Path(__file__).parent


def install(folder):
    """Build it in the folder. Return the environment of a process that is to use it."""
    nvcc = find_nvcc()
    # PyCUDA must find every function that it names, though the backend calls few of them.
    [extension] = Path(find_spec("pycuda").origin).parent.glob("_driver.*.so")
    needed = subprocess.check_output(["nm", "--dynamic", "--undefined-only", extension], text=True)
    (folder / "stubs.c").write_text(
        "".join(
            f"__attribute__((weak)) int {name}() {{ return 801; }}\n"  # CUDA_ERROR_NOT_SUPPORTED
            for name in re.findall(r" (cu[A-Z]\w+)", needed)
        )
    )
    # nvcc hands these to gcc and g++, and knows where cuda.h is.
    command = [nvcc, "-shared", "-cudart=none", "--no-device-link", "-w", "-Xcompiler=-fPIC"]
    subprocess.run(
        [*command, "-o=libcuda.so.1", HERE / "driver.cpp", "stubs.c"], cwd=folder, check=True
    )
    stand_in = shlex.join([sys.executable, "-IS", str(HERE / "nvcc.py"), nvcc, str(folder)])
    (folder / "nvcc").write_text(f'#!/bin/sh\nexec {stand_in} "$@"\n')
    (folder / "nvcc").chmod(0o755)
    return {
        "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{folder}{os.pathsep}{os.environ.get('LD_LIBRARY_PATH', folder)}",
        "XDG_CACHE_HOME": str(folder),
        "CUDA_VISIBLE_DEVICES": "0,1,2,3",
    }
