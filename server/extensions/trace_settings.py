"""Triton's trace extension: which requests are traced, for all models or for one."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from tercet.scheduler.errors import Code, InferenceError
from tercet.server.settings.trace_config import TraceConfig, trace_value

_DEFAULTS = {"trace_level": 0, "trace_rate": 1000, "trace_count": -1, "log_frequency": 0}
_LEVELS = ("OFF", "TIMESTAMPS")


class TraceSettings:
    def __init__(self, config: TraceConfig | None = None) -> None:
        config = config or TraceConfig()
        self.enabled = config.opentelemetry
        self._initial = _DEFAULTS | (config.values if self.enabled else {})
        self._changes: dict[str, dict[str, int]] = {"": {}}  # The key is a model, or "" for all.
        self._requests: Counter[str] = Counter()

    def update(self, model: str, changes: Mapping[str, object]) -> dict[str, Any]:
        """Apply changes (None clears one), and return the settings. Raises `InferenceError`."""
        if "trace_file" in changes:
            message = "trace file location can not be updated through network protocol"
            raise InferenceError(message, Code.UNSUPPORTED)
        values = dict(self._changes.get(model, {}))
        for name in _DEFAULTS.keys() & changes.keys():
            values.pop(name, None)
            try:
                values |= {} if changes[name] is None else {name: trace_value(name, changes[name])}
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
        """Decide whether to trace a client's request. One that brings a trace is not counted."""
        if not self._get(model, "trace_level"):
            return False
        if propagated:
            return True
        rate, count = self._get(model, "trace_rate"), self._get(model, "trace_count")
        if not (rate and count):
            return False
        counted = self._scope(model, "trace_rate")
        self._requests[counted] += 1
        if self._requests[counted] % rate:
            return False
        if count > 0:
            self._changes[self._scope(model, "trace_count")]["trace_count"] = count - 1
        return True

    def _scope(self, model: str, name: str) -> str:
        """Return the key in `_changes` whose setting applies to the model."""
        return model if name in self._changes.get(model, ()) else ""

    def _get(self, model: str, name: str) -> int:
        return self._changes[self._scope(model, name)].get(name, self._initial[name])
