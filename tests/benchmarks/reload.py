"""Load and unload a Python model many times: does the server stay as it was?

python -m tests.benchmarks.reload [--cycles 200]
"""

import argparse

import psutil

from tercet.model_repo.repository.manager import EXAMPLES
from tests.support.http import given
from tests.support.server import serve, wait_for

BODY = {"inputs": [given(name, [1, 2, 3, 4]) for name in ("INPUT0", "INPUT1")]}


def cycle(server):
    def post(path):
        return server.http.send("POST", f"/v2/repository/{path}").answer()

    assert post("models/add_sub/load").status == 200
    assert server.http.infer("add_sub", BODY).data("OUTPUT0") == [2, 4, 6, 8]
    assert post("models/add_sub/unload").status == 200
    wait_for(lambda: b"unloaded" in post("index").body)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cycles", type=int, default=200)
    cycles = parser.parse_args().cycles
    lines = ["| Cycles | Processes | Descriptors | Lines of metrics | Resident MiB |"]
    with serve(EXAMPLES, "--model-control-mode=explicit", quiet=True) as server:
        process = psutil.Process(server.process.pid)
        for done in range(1, cycles + 1):
            cycle(server)
            if done in (10, cycles // 2, cycles):
                figures = [done, len(process.children(recursive=True)), process.num_fds()]
                figures += [server.metrics_text().count("\n"), process.memory_info().rss / 2**20]
                lines.append("| {} | {} | {} | {} | {:.1f} |".format(*figures))
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
