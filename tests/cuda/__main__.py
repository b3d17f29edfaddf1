"""On a machine with a GPU, run these tests on it and then the benchmark: python -m tests.cuda

It runs the checkout as it stands, so only Tercet's dependencies need to be installed.
"""

import os
import subprocess
import sys
from pathlib import Path

root = Path(__file__).resolve().parents[2]
path = os.pathsep.join(filter(None, [str(root / "src"), os.environ.get("PYTHONPATH")]))
env = os.environ | {"TERCET_TEST_GPU": "1", "PYTHONPATH": path}
options = "--override-ini=addopts=-ra --import-mode=importlib"  # The usual ones need pytest-xdist.
commands = [["pytest", options, "tests/cuda", *sys.argv[1:]], ["tests.benchmarks.cuda"]]
statuses = [subprocess.call([sys.executable, "-m", *each], cwd=root, env=env) for each in commands]
sys.exit(any(statuses))
