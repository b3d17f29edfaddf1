"""Plant each fault in turn, and show the smallest example in which the machine catches it."""

import argparse
import sys
from functools import partial
from multiprocessing import Pool

from tests.faults import exhaustive, hunt
from tests.faults.planted import FAULTS


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="FAULT", help=", ".join(FAULTS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--explore", action="store_true", help="use the explorer instead")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in FAULTS]:
        parser.error(f"there is no fault {unknown[0]!r}; there are {', '.join(FAULTS)}")
    names, caught = options.names or list(FAULTS), 0
    report = exhaustive.report if options.explore else hunt.report
    with Pool() as pool:
        for found, text in pool.imap(partial(report, number=options.seed), names):
            caught += found
            print(text, end="\n\n", flush=True)
    print(f"{caught} of {len(names)} faults caught")
    return int(caught < len(names))


if __name__ == "__main__":
    sys.exit(main())
