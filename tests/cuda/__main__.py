"""Run these tests on the machine's GPU, and then the benchmark. Other options go to pytest.

It runs the checkout as it stands, so only Tercet's dependencies need to be installed. A bundle from
`.ci/cuda-bundle` brings them too.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.cuda", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--emulate", action="store_true", help="rehearse on the emulated driver")
    options, for_pytest = parser.parse_known_args()
    paths = [str(path) for path in (ROOT / "src", ROOT / "site-packages") if path.exists()]
    sys.path[:0] = paths
    env = os.environ | {
        "TERCET_TEST_GPU": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")])),
        # The machine may have other plugins, and a warning from one would fail the tests.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "pytest_timeout,pytest_trio.plugin",
    }
    usual = "--override-ini=addopts=-ra --import-mode=importlib"  # Less those of pytest-xdist.
    commands = [["pytest", usual, "tests/cuda", *for_pytest], ["tests.benchmarks.cuda"]]
    with tempfile.TemporaryDirectory() as folder:
        if options.emulate:
            from tests.cuda import emulator

            env |= emulator.install(Path(folder))
            commands[1] += ["--tiny", "--torch-device=cpu"]
        statuses = [
            subprocess.call([sys.executable, "-m", *c], cwd=ROOT, env=env) for c in commands
        ]
    return any(statuses)


if __name__ == "__main__":
    sys.exit(main())
