"""Triton's trace extension: which requests are traced, for all models or for one."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from tercet.scheduler.errors import Code, InferenceError

_DEFAULTS = {"trace_level": 0, "trace_rate": 1000, "trace_count": -1, "log_frequency": 0}
_LEVELS = ("OFF", "TIMESTAMPS")
_ENTRY = re.compile(r"(?:(triton|opentelemetry),)?([\w-]+)=(.*)", re.DOTALL)
_QUEUE, _BATCH = "bsp_max_queue_size", "bsp_max_export_batch_size"
_BATCHING = (_QUEUE, _BATCH, "bsp_schedule_delay")
_DEFAULT_QUEUE, _DEFAULT_BATCH = 2048, 512  # OpenTelemetry's, in spans.


@dataclass(slots=True)
class TraceConfig:
    """What `--trace-config` says."""

    opentelemetry: bool = False
    values: dict[str, int] = field(default_factory=dict)
    url: str | None = None
    resource: dict[str, str] = field(default_factory=dict)
    batching: dict[str, int] = field(default_factory=dict)

    @classmethod
    def parse(cls, entries: Iterable[str]) -> Self:
        """Raises `ValueError`."""
        config = cls()
        for entry in entries:
            found = _ENTRY.fullmatch(entry)
            match found and found.groups():
                case None, "mode", "triton" | "opentelemetry" as mode:
                    config.opentelemetry = mode == "opentelemetry"
                case None, "level" | "rate" | "count" as name, value:
                    key = f"trace_{name}"
                    config.values[key] = _value(key, [value] if name == "level" else value)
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


class TraceSettings:
    def __init__(self, config: TraceConfig | None = None) -> None:
        config = config or TraceConfig()
        self.enabled = config.opentelemetry
        self._first = _DEFAULTS | (config.values if self.enabled else {})
        self._changes: dict[str, dict[str, int]] = {"": {}}  # By model. "" is for all.
        self._requests: Counter[str] = Counter()

    def update(self, model: str, changes: Mapping[str, object]) -> dict[str, Any]:
        """None clears a setting. Return what holds now. Raises `InferenceError`."""
        if "trace_file" in changes:
            message = "trace file location can not be updated through network protocol"
            raise InferenceError(message, Code.UNSUPPORTED)
        values = dict(self._changes.get(model, {}))
        for name in _DEFAULTS.keys() & changes.keys():
            values.pop(name, None)
            try:
                values |= {} if changes[name] is None else {name: _value(name, changes[name])}
            except ValueError as error:
                raise InferenceError(str(error)) from None
        if values.get("trace_level") and not self.enabled:
            raise InferenceError(
                "Attempting to set invalid trace setting: traces go only to OpenTelemetry, so "
                "start the server with --trace-config mode=opentelemetry"
            )
        self._changes[model] = values
        shown: dict[str, Any] = {name: str(self._get(model, name)) for name in _DEFAULTS}
        shown["trace_level"] = [_LEVELS[self._get(model, "trace_level")]]
        if self.enabled:
            return shown | {"trace_mode": "opentelemetry"}
        return shown | {"trace_file": "", "trace_mode": "triton"}

    def samples(self, model: str, *, propagated: bool) -> bool:
        """Whether to trace a client's request. One that brings a trace is not counted."""
        if not self._get(model, "trace_level"):
            return False
        if propagated:
            return True
        rate, count = self._get(model, "trace_rate"), self._get(model, "trace_count")
        if not (rate and count):
            return False
        counted = self._owner(model, "trace_rate")
        self._requests[counted] += 1
        if self._requests[counted] % rate:
            return False
        if count > 0:
            self._changes[self._owner(model, "trace_count")]["trace_count"] = count - 1
        return True

    def _owner(self, model: str, name: str) -> str:
        return model if name in self._changes.get(model, ()) else ""

    def _get(self, model: str, name: str) -> int:
        return self._changes[self._owner(model, name)].get(name, self._first[name])


def _value(name: str, given: object) -> int:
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
