"""On a machine with a GPU, run these tests on it and then the benchmark: python -m tests.cuda"""

import os
import subprocess
import sys

status = subprocess.call(
    [sys.executable, "-m", "pytest", "tests/cuda"], env=os.environ | {"TERCET_TEST_GPU": "1"}
)
sys.exit(status or subprocess.call([sys.executable, "-m", "tests.benchmarks.cuda"]))
