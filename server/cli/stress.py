"""`tercet stress` sends generated requests and hang-ups to a running server."""

import os
import sys
from collections.abc import Sequence

from tercet.server.lab.stress.options import Options, parse
from tercet.server.system.exit_status import run_quietly


def main(arguments: Sequence[str]) -> int:
    options = parse(arguments)
    return run_quietly(lambda: _run(options))


def _run(options: Options) -> int:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC's errors are reported anyway.
    from tercet.server.lab.stress.client import StressError
    from tercet.server.lab.stress.report import Screen, one_line
    from tercet.server.lab.stress.run import NO_VERDICT, stress

    screen = Screen()
    try:
        return stress(options, screen)
    except StressError as error:
        screen.clear()
        print(f"error: {one_line(str(error))}", file=sys.stderr)
        return NO_VERDICT
