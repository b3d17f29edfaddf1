"""One log for the server and its hosts, which write to the same stream or file."""

import json
import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated, Literal

import msgspec


class LogSettings(msgspec.Struct, frozen=True):
    """The names are those of Triton's logging extension."""

    log_file: str = ""
    log_info: bool = True
    log_warning: bool = True
    log_error: bool = True
    log_verbose_level: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] = 0
    log_format: Literal["default", "ISO8601", "json"] = "default"

    def shows(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return self.log_info or record.levelno < logging.INFO
        return self.log_warning if record.levelno < logging.ERROR else self.log_error


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


_FORMATTERS = {
    "default": logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"),
    "ISO8601": logging.Formatter(
        "%(asctime)sZ %(levelname).1s %(process)d %(name)s] %(message)s", "%Y-%m-%dT%H:%M:%S"
    ),
    "json": _JsonFormatter(),
}
_FORMATTERS["ISO8601"].converter = time.gmtime

_logger = logging.getLogger("tercet")
_handler: logging.Handler | None = None
current = LogSettings()
followers: set[Callable[[LogSettings], None]] = set()  # Each is told of every change.


def configure_logging(settings: LogSettings) -> None:
    """Take over Tercet's log, once for each process. Raises `OSError` for the file."""
    global _handler
    if settings.log_file:
        _handler = logging.FileHandler(settings.log_file, errors="backslashreplace")
    else:
        _handler = logging.StreamHandler()
    _handler.addFilter(lambda record: current.shows(record))
    _logger.addHandler(_handler)
    _logger.propagate = False  # A model may set up the root logger as it likes.
    change_logging(settings)


def change_logging(settings: LogSettings) -> None:
    """The file stays as it is."""
    global current
    current = settings
    _logger.setLevel(logging.DEBUG if settings.log_verbose_level else logging.INFO)
    if _handler is not None:
        _handler.setFormatter(_FORMATTERS[settings.log_format])
    for follower in followers:
        follower(settings)
