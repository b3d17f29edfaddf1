"""How long a closed HTTP connection takes to reach a running model.

python -m tests.benchmarks.cancel
"""

import tempfile
import time
from pathlib import Path
from statistics import median

from tests.support import repos
from tests.support.http import probe_body
from tests.support.server import serve

TRIALS = 100
CASES = {
    "Triton-style model, polling every 1 ms": ("probe", "probe"),
    "Native model": ("native", "native"),
    "Second step of an ensemble": ("chain", "probe"),
}


def delay(server, model, holder, name):
    pending = server.http.start(model, probe_body(name, **{holder: "hold"}))
    server.wait_event("start", name, holder)
    closed = time.monotonic()
    pending.hang_up()
    time.sleep(0.02)  # Leave the cores to the server meanwhile.
    return 1000 * (server.wait_event("cancelled", name)["time"] - closed)


def main():
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        repos.write_probe(root, "probe")
        repos.write_probe(root, "native", "native")
        repos.write_chain(root, "chain", "native", "probe")
        for path, flag in [("fast path", "true"), ("Hypercorn", "false")]:
            with serve(root, f"--http-fast-lane={flag}") as server:
                for title, (model, holder) in CASES.items():
                    times = [delay(server, model, holder, f"{model}{n}") for n in range(TRIALS)]
                    rows.append(f"{title:42}{path:12}{median(times):8.2f}{max(times):8.2f}")
    print(f"{f'Milliseconds, {TRIALS} trials':54}{'Median':>8}{'Worst':>8}", *rows, sep="\n")


if __name__ == "__main__":
    main()
