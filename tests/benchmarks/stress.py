"""How often a fault that `tercet stress` saved fails again on a fresh server.

python -m tests.benchmarks.stress

Each fault is found once and saved with its whole history, and once more with a history that is
shrunk across restarts. Each file is then replayed, every time on a new server.
"""

import argparse
import io
import json
import shlex
import socket
import tempfile
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from pathlib import Path

from tercet.server.cli.stress import main as stress
from tests.server.lab.test_stress_values import LOSES_CONNECTIONS, STALE, write
from tests.support.repos import X_TO_Y
from tests.support.server import TERCET

MODELS = {"loses_connections": LOSES_CONNECTIONS, "stale_answers": STALE}
SHRINK_TIMES = {"whole": 0, "shrunk": 120}


def server_flags(root):
    with ExitStack() as sockets:
        bound = [sockets.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        http, metrics = (each.getsockname()[1] for each in bound)
    command = [*TERCET, "serve", f"--model-repository={root}", "--grpc-port=0"]
    command += [f"--http-port={http}", f"--metrics-port={metrics}"]
    urls = [f"--url=127.0.0.1:{http}", f"--metrics-url=127.0.0.1:{metrics}"]
    return [*urls, f"--server-command={shlex.join(command)}"]


def finds_a_fault(root, model, *flags):
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        return stress([*server_flags(root), f"--model={model}", *flags]) == 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replays", type=int, default=10)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    print("| Model | History | Scenarios | Replays that failed |")
    for model, code in MODELS.items():
        for history, seconds in SHRINK_TIMES.items():
            with tempfile.TemporaryDirectory() as name:
                root = write(Path(name) / "models", {model: (X_TO_Y, code)})
                flags = f"--seed={options.seed}", f"--shrink-time={seconds}", f"--save-dir={name}"
                if not finds_a_fault(root, model, *flags):
                    raise SystemExit(f"no fault was found in {model}")
                [saved] = Path(name).glob("*.json")
                size = 1 + len(json.loads(saved.read_text())["history"])
                replays = range(options.replays)
                failed = sum(finds_a_fault(root, model, f"--replay={saved}") for _ in replays)
            print(f"| {model} | {history} | {size} | {failed} of {options.replays} |", flush=True)


if __name__ == "__main__":
    main()
