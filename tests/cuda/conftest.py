import os
import shutil
from importlib.util import find_spec

import pytest

from tercet.model_repo.backends.cuda.compiler import find_nvcc
from tercet.model_repo.backends.cuda.missing import Missing
from tests.cuda import emulator

ON_GPU = bool(os.environ.get("TERCET_TEST_GPU"))


def skip(reason):
    if ON_GPU or os.environ.get("TERCET_TEST_NO_SKIPS"):
        pytest.fail(reason)
    pytest.skip(f"{reason}; `.ci/cuda VIRTUALENV` installs it")


@pytest.fixture(scope="session")
def nvcc():
    if shutil.which("g++") is None:
        skip("g++ is not on the PATH")
    try:
        return find_nvcc()
    except Missing as missing:
        skip(missing.what)


@pytest.fixture(scope="session")
def gpu(nvcc, tmp_path_factory):
    """The environment for a server: a real GPU's with TERCET_TEST_GPU=1, else the emulator's."""
    if find_spec("pycuda") is None:
        skip("PyCUDA is not installed")
    folder = tmp_path_factory.mktemp("gpu")
    return {"XDG_CACHE_HOME": str(folder)} if ON_GPU else emulator.install(folder)
