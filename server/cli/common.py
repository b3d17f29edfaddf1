"""What the commands share: the shape of their parsers, their logging and their error reports.

This module imports little, so that `--help` and a mistyped flag are answered at once.
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any

from tercet.scheduler.exception_groups import unwrap_group
from tercet.server.settings.fields import Settings


def new_parser(
    command: str, description: str, example: str, **more: Any
) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=f"tercet {command}",
        description=description,
        epilog=f"example: tercet {command} {example}",
        allow_abbrev=False,
        **more,
    )


def run_server(settings: Settings, function: Callable[[], int]) -> int:
    """Start logging, and return the function's exit status.

    An error that the user can mend is printed without a traceback.
    """
    if sys.platform != "linux":
        sys.exit("error: Tercet runs on Linux only; elsewhere use WSL or a container")
    from tercet.model_repo.ipc.problems import LoadError
    from tercet.server.net.port import PortError
    from tercet.server.telemetry.event_log import EventLogError

    status = 1
    try:
        _start_logging(settings)
        status = function()
    except* (EventLogError, LoadError, PortError) as group:
        print(f"error: {unwrap_group(group, first=True)}", file=sys.stderr)
    except* KeyboardInterrupt:
        status = 130
    return status


def _start_logging(settings: Settings) -> None:
    from tercet.model_repo.logging.logs import LogSettings, configure_logging
    from tercet.model_repo.logging.output import relay_own_output

    wanted = LogSettings(
        log_file=str(settings.log_file.absolute()) if settings.log_file else "",
        log_info=settings.log_info,
        log_warning=settings.log_warning,
        log_error=settings.log_error,
        log_verbose_level=min(settings.log_verbose, 2**32 - 1),
        log_format=settings.log_format,
    )
    try:
        configure_logging(wanted)
    except OSError as error:
        sys.exit(f"error: cannot open the --log-file: {error}")
    relay_own_output()
