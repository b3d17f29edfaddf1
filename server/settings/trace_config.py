"""Parses `--trace-config`, and the values that Triton's trace extension takes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

_ENTRY = re.compile(r"(?:(triton|opentelemetry),)?([\w-]+)=(.*)", re.DOTALL)
_QUEUE, _BATCH = "bsp_max_queue_size", "bsp_max_export_batch_size"
_BATCHING = (_QUEUE, _BATCH, "bsp_schedule_delay")
_DEFAULT_QUEUE, _DEFAULT_BATCH = 2048, 512  # These are OpenTelemetry's, in spans.


@dataclass(slots=True)
class TraceConfig:
    opentelemetry: bool = False
    values: dict[str, int] = field(default_factory=dict)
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
                case None, "level" | "rate" | "count" as name, value:
                    key = f"trace_{name}"
                    config.values[key] = trace_value(key, [value] if name == "level" else value)
                case "opentelemetry", "url", str(url):
                    config.url = url if "://" in url else f"http://{url}"
                case "opentelemetry", "resource", str(pair) if "=" in pair:
                    key, _, value = pair.partition("=")
                    config.resource[key] = value
                case "opentelemetry", str(name), str(value) if name in _BATCHING:
                    config.batching[name] = _number(name, value, least=1)
                case "triton", "file" | "log-frequency", _:
                    pass
                case _:
                    raise ValueError(f"unknown setting {entry!r}")
        queue = config.batching.get(_QUEUE, _DEFAULT_QUEUE)
        if config.batching.get(_BATCH, _DEFAULT_BATCH) > queue:  # OpenTelemetry would refuse it.
            config.batching[_BATCH] = queue
        return config


def trace_value(name: str, given: object) -> int:
    """Parse one setting as a client spells it. Raises `ValueError`."""
    if name == "trace_level":
        if given in (["OFF"], ["TIMESTAMPS"]):
            return int(given != ["OFF"])
        raise ValueError(
            'the trace level must be ["OFF"] or ["TIMESTAMPS"]: tensors are not traced'
        )
    return _number(name, given, least=-1 if name == "trace_count" else 0)


def _number(name: str, given: object, *, least: int) -> int:
    if isinstance(given, str) and re.fullmatch(r"-?[0-9]{1,10}", given) and int(given) >= least:
        return int(given)
    raise ValueError(f"Unable to parse '{name}'. Expecting a string with a value >= {least}")
