"""Plant each fault in turn, and show the smallest example in which the machine catches it."""

import argparse
import sys
import time
from textwrap import indent

from tests.faults.hunt import hunt
from tests.faults.planted import FAULTS


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="FAULT", help=", ".join(FAULTS))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in FAULTS]:
        parser.error(f"there is no fault {unknown[0]!r}; there are {', '.join(FAULTS)}")
    names, caught = options.names or list(FAULTS), 0
    for name in names:
        print(f"{name}: {FAULTS[name].replacement.__doc__}", flush=True)
        began = time.monotonic()
        if (catch := hunt(FAULTS[name], options.seed)) is None:
            print("  MISSED\n")
            continue
        caught += 1
        print(
            f"  caught after {catch.plays} plays, and shrunk from {catch.first_steps} steps to "
            f"{len(catch.script)}, in {time.monotonic() - began:.0f} s"
        )
        print(indent(catch.describe(), "    "), end="\n\n")
    print(f"{caught} of {len(names)} faults caught")
    return int(caught < len(names))


if __name__ == "__main__":
    sys.exit(main())
