"""Parses `--trace-config`, and the values that Triton's trace extension takes."""

import os
import re
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

DEFAULTS = {"trace_level": 0, "trace_rate": 1000, "trace_count": -1, "log_frequency": 0}
RATE_IS_ZERO = "sample rate must be non-zero"

# Triton's command line takes these spellings of a level too, in any case.
_LEVELS = {"FALSE": "OFF"} | dict.fromkeys(("TRUE", "ON", "MIN", "MAX"), "TIMESTAMPS")
_ENTRY = re.compile(r"(?:(triton|opentelemetry),)?([\w-]+)=(.*)", re.DOTALL)
_QUEUE, _BATCH = "bsp_max_queue_size", "bsp_max_export_batch_size"
_BATCHING = (_QUEUE, _BATCH, "bsp_schedule_delay")
_DEFAULT_QUEUE, _DEFAULT_BATCH = 2048, 512  # These are OpenTelemetry's, in spans.


@dataclass(slots=True)
class TraceConfig:
    opentelemetry: bool = False
    values: dict[str, int] = field(default_factory=dict)
    file: Path | None = None
    url: str | None = None
    resource: dict[str, str] = field(default_factory=dict)
    batching: dict[str, int] = field(default_factory=dict)

    @classmethod
    def parse(cls, entries: Iterable[str]) -> Self:
        """Parse the values of every `--trace-config`. Raises `ValueError`."""
        config = cls()
        for entry in entries:
            found = _ENTRY.fullmatch(entry)
            match found and found.groups():
                case None, "mode", "triton" | "opentelemetry" as mode:
                    config.opentelemetry = mode == "opentelemetry"
                case None, "level", str(level):
                    level = _LEVELS.get(level.upper(), level.upper())
                    config.values["trace_level"] = trace_value("trace_level", [level])
                case None, "rate" | "count" as name, value:
                    config.values[f"trace_{name}"] = trace_value(f"trace_{name}", value)
                case "opentelemetry", "url", str(url):
                    config.url = url if "://" in url else f"http://{url}"
                case "opentelemetry", "resource", str(pair) if "=" in pair:
                    key, _, value = pair.partition("=")
                    config.resource[key] = value
                case "opentelemetry", str(name), str(value) if name in _BATCHING:
                    config.batching[name] = _number(name, value, least=1)
                case "triton", "file", str(path):
                    config.file = Path(path).absolute() if path else None
                case "triton", "log-frequency", value:
                    config.values["log_frequency"] = trace_value("log_frequency", value)
                case _:
                    raise ValueError(f"unknown setting {entry!r}")
        queue = config.batching.get(_QUEUE, _DEFAULT_QUEUE)
        if config.batching.get(_BATCH, _DEFAULT_BATCH) > queue:  # OpenTelemetry would refuse it.
            config.batching[_BATCH] = queue
        if not config.opentelemetry:
            config._check_file_mode()
        return config

    def _check_file_mode(self) -> None:
        if self.values.get("trace_level") and self.values.get("trace_rate") == 0:
            raise ValueError(RATE_IS_ZERO)
        if (file := self.file) is None:
            return
        # Unlike the methods of `Path`, these functions never raise.
        if os.path.exists(file) and not os.path.isfile(file):  # noqa: PTH110, PTH113
            raise ValueError(f"cannot write traces to {file}: it is not a regular file")
        if not os.access(f"{file.parent}/", os.W_OK | os.X_OK):
            raise ValueError(f"cannot write traces to {file}: its folder is missing or read-only")


def trace_value(name: str, given: object) -> int:
    """Parse one setting as a client spells it. Raises `ValueError`."""
    if name == "trace_level":
        if given in (["OFF"], ["TIMESTAMPS"]):
            return int(given != ["OFF"])
        wants_tensors = isinstance(given, list) and "TENSORS" in given
        why = ": tensors are not traced" if wants_tensors else f"; got {_shown(given)}"
        raise ValueError(f'the trace level must be ["OFF"] or ["TIMESTAMPS"]{why}')
    return _number(name, given, least=-1 if name == "trace_count" else 0)


def _number(name: str, given: object, *, least: int) -> int:
    if isinstance(given, str) and re.fullmatch(r"-?[0-9]{1,10}", given) and int(given) >= least:
        return int(given)
    if not isinstance(given, str):
        expected = 'Expecting a number in a string, such as "100"'
        raise ValueError(f"Unable to parse '{name}', got: {_shown(given)}. {expected}")
    raise ValueError(f"Unable to parse '{name}', got: {given[:40]}. Expecting value >= {least}")


def _shown(given: object) -> str:
    """`reprlib` bounds the work for a client's value, however long or deep it is."""
    return reprlib.repr(given)[:60]
