"""Fuzz Tercet's own parsers with atheris, one at a time, under caps on time and memory."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from tests.fuzz.support import short_is_large
from tests.fuzz.targets import TARGETS

_CAPS = ("-max_len=8192", "-timeout=20", "-rss_limit_mb=1024")
_CHATTER = ("#", "INFO", "WARNING: Failed to find", "0x", "Base64", "MS:")


def fuzz(name, options):
    """Print a line for the target, and return whether it survived."""
    prefix = options.findings / f"{name}-"
    flags = (f"-max_total_time={options.seconds}", f"-seed={options.seed}", *_CAPS)
    before = sum(os.times()[2:4])
    with tempfile.TemporaryDirectory() as corpus:
        command = [sys.executable, "-m", "tests.fuzz.engine", name, corpus, *flags]
        run = subprocess.run(
            [*command, f"-artifact_prefix={prefix}"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    done = re.search(r"#(\d+)\s+DONE\s+cov: (\d+).* rss: (\d+)", run.stdout)
    if run.returncode or not done:
        lines = (line for line in run.stdout.splitlines() if not line.startswith(_CHATTER))
        print(f"{name}: FAILED", *lines, sep="\n", flush=True)
        return False
    inputs, edges, memory = map(int, done.groups())
    cpu = sum(os.times()[2:4]) - before
    line = f"{name:16}{inputs:12,} inputs{edges:7,} edges{memory:6} MiB{cpu:6.0f} s of CPU"
    print(line, flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="TARGET", help=f"{', '.join(TARGETS)} (default: all)")
    add("--seconds", type=int, default=60, help="for each target (default: 60)")
    add("--seed", type=int, default=1, help="0 takes a new one (default: 1)")
    add("--findings", type=Path, default=Path(), help="the folder for failing inputs (default: .)")
    add("--replay", type=Path, metavar="FILE", help="only give this input to the targets")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in TARGETS]:
        parser.error(f"there is no target {unknown[0]!r}; there are {', '.join(TARGETS)}")
    if options.seconds < 1:
        parser.error("--seconds must be 1 or more")
    names = options.names or list(TARGETS)
    if options.replay:
        with short_is_large():
            for name in names:
                is_accepted = TARGETS[name].check(options.replay.read_bytes())
                print(f"{name}: {'accepted' if is_accepted else 'refused'}")
        return 0
    if find_spec("atheris") is None:
        parser.error("this needs atheris: pip install atheris")
    options.findings.mkdir(parents=True, exist_ok=True)
    survived = [fuzz(name, options) for name in names]
    return int(not all(survived))


if __name__ == "__main__":
    sys.exit(main())
