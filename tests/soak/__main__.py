"""Keep a server under mixed traffic and faults. Check every answer, and that nothing grows."""

import argparse
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.soak import gauges
from tests.soak.run import Soak


def positive(text):
    if not 0 < (number := float(text)) < 1e6:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and a million")
    return number


def report(soak):
    """Print the run's account, and return whether it passed."""
    ledger = soak.ledger
    print(f"\nfaults: {dict(Counter(fault.kind for fault in ledger.faults))}")
    for (kind, outcome), count in sorted(ledger.outcomes.items()):
        print(f"{kind:16}{outcome:16}{count:9,}")
    print(f"{'cache hits since an unload':32}{soak.cache_hits:9,.0f}\n\n{soak.trace}")
    problems = list(ledger.wrong)
    if len(soak.samples) < gauges.FEWEST_SAMPLES:
        print(f"growth is not judged on fewer than {gauges.FEWEST_SAMPLES} rounds")
    else:
        print(f"{'':16}{'second fifth':>14}{'last fifth':>14}")
        for name, early, late, is_flat in gauges.trends(soak.samples):
            print(f"{name:16}{early:14,.1f}{late:14,.1f}")
            problems += [] if is_flat else [f"{name} grew"]
    print(f"CPU time, of the clients and of what has exited: {sum(os.times()[:4]):.0f} s")
    print("\n".join(f"FAILED: {problem}" for problem in problems) or "ok")
    if soak.history:
        print(f"\nThe first of those, in the event log:\n{soak.history}")
    return not problems


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.soak",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--minutes", type=positive, default=60, help="how long to run")
    parser.add_argument("--seed", type=int, default=0, help="of the actions and the faults")
    parser.add_argument("--rate", type=positive, default=12, help="actions a second")
    parser.add_argument("--fault-secs", type=positive, default=20, help="mean time between faults")
    parser.add_argument("--round-secs", type=positive, default=60, help="time between samples")
    parser.add_argument("--keep", type=Path, help="a new folder for the models and the logs")
    options = vars(parser.parse_args())
    if (keep := options.pop("keep")) and keep.exists():
        parser.error(f"--keep needs a new folder, and {keep} exists")
    soak = Soak(seconds=60 * options.pop("minutes"), **options)
    with tempfile.TemporaryDirectory() as name:
        soak.run((keep or Path(name)).absolute())
    return int(not report(soak))


if __name__ == "__main__":
    sys.exit(main())
