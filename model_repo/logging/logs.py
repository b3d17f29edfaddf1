"""One log for the server and its hosts, which write to the same stream or file.

A record may hold a caller's text. Only its first line starts at the margin, and no character in it
can drive a terminal.
"""

import json
import logging
import os
import re
import stat
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated, Literal, TextIO

import msgspec

# This finds control characters but tab and newline, Unicode's line breaks, and direction marks.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_MARGIN = "  | "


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


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _escape(super().format(record))


class _ModelLogger(logging.Logger):
    """This logger obeys the server's settings alone, whatever a model does to `logging`."""

    def isEnabledFor(self, level: int) -> bool:
        return level >= logging.INFO or current.log_verbose_level > 0

    def handle(self, record: logging.LogRecord) -> None:
        assert _handler is not None
        _handler.handle(record)


_FORMATTERS = {
    "default": _TextFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s"),
    "ISO8601": _TextFormatter(
        "%(asctime)sZ %(levelname).1s %(process)d %(name)s] %(message)s", "%Y-%m-%dT%H:%M:%S"
    ),
    "json": _JsonFormatter(),
}
_FORMATTERS["ISO8601"].converter = time.gmtime

_logger = logging.getLogger("tercet")
_model_logger = logging.getLogger("tercet.model")
_handler: "logging.StreamHandler[TextIO] | None" = None
_file: TextIO | None = None
current = LogSettings()
listeners: set[Callable[[LogSettings], None]] = set()  # Each is told of every change.


def configure_logging(settings: LogSettings) -> None:
    """Take over Tercet's log, once for each process. A bad file raises `OSError`."""
    global _handler, _file
    if settings.log_file:
        # Unlike a `FileHandler`'s, this file stays open when a model configures `logging`.
        descriptor = os.open(settings.log_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        _file = open(descriptor, "w", errors="backslashreplace", closefd=False)  # noqa: SIM115
    _handler = logging.StreamHandler(_file)
    _handler.addFilter(lambda record: current.shows(record))
    _logger.addHandler(_handler)
    _logger.removeFilter(_escape_record)
    _logger.propagate = False  # A model may set up the root logger as it likes.
    _model_logger.__class__ = _ModelLogger
    threading.excepthook = _log_thread_failure
    if logging.lastResort is not None:  # It prints libraries' records, such as asyncio's.
        logging.lastResort.setFormatter(_TextFormatter())
    change_logging(settings)


def change_logging(settings: LogSettings) -> None:
    """Apply new settings, apart from the file, and tell every listener."""
    global current
    current = settings
    _logger.setLevel(logging.DEBUG if settings.log_verbose_level else logging.INFO)
    if _handler is not None:
        _handler.setFormatter(_FORMATTERS[settings.log_format])
    for listener in listeners:
        listener(settings)


def for_hosts() -> LogSettings:
    """Return a new host's settings. If the file is a pipe, it writes to the server's relay."""
    if _file is None or stat.S_ISREG(os.fstat(_file.fileno()).st_mode):
        return current
    return msgspec.structs.replace(current, log_file=f"/proc/{os.getpid()}/fd/{_file.fileno()}")


def file_descriptors() -> list[int]:
    return [] if _file is None else [_file.fileno()]


def format_warning(message: str, log_format: str) -> str:
    record = logging.LogRecord("tercet", logging.WARNING, "", 0, message, None, None)
    return _FORMATTERS[log_format].format(record)


def _escape(text: str) -> str:
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text).replace("\n", f"\n{_MARGIN}")


def _escape_record(record: logging.LogRecord) -> bool:
    """Escape a record in place, for a program that embeds the server and formats it itself."""
    if (text := _escape(message := record.getMessage())) != message:
        record.msg, record.args = text, None
    if record.exc_info:
        record.exc_text = _MARGIN + _escape(logging.Formatter().formatException(record.exc_info))
    return True


def _log_thread_failure(failure: threading.ExceptHookArgs) -> None:
    if failure.exc_type is not SystemExit:
        name = failure.thread.name if failure.thread else "unknown"
        _model_logger.error("Exception in thread %s", name, exc_info=failure.exc_value)


_logger.addFilter(_escape_record)
