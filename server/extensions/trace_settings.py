"""Triton's trace extension: which requests are traced, for all models or for one."""

import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tercet.scheduler.errors import Code, InferenceError
from tercet.server.settings.trace_config import DEFAULTS, RATE_IS_ZERO, TraceConfig, trace_value

log = logging.getLogger("tercet")

_LEVELS = ("OFF", "TIMESTAMPS")


class TraceSettings:
    def __init__(self, config: TraceConfig | None = None) -> None:
        config = config or TraceConfig()
        self.opentelemetry = self.enabled = config.opentelemetry
        self.file = config.file
        self.has_own_folder = config.file is None  # It is made when tracing is first turned on.
        self.on_change: Callable[[str], None] | None = None  # It gets the model, or "" for all.
        self._initial = DEFAULTS | config.values
        self._changes: dict[str, dict[str, int]] = {"": {}}  # The key is a model, or "" for all.
        self._requests: Counter[str] = Counter()
        if self._initial["trace_level"] and not self.opentelemetry:
            self._choose_file()

    @property
    def is_on(self) -> bool:
        """Whether the rate and the count may yet choose a request of some model."""
        needed = ("trace_level", "trace_rate", "trace_count")
        return any(all(self.get(model, name) for name in needed) for model in self._changes)

    def update(self, model: str, changes: Mapping[str, object]) -> dict[str, Any]:
        """Apply changes (None clears one), and return the settings. Raises `InferenceError`."""
        if "trace_file" in changes:
            message = "trace file location can not be updated through network protocol"
            raise InferenceError(message, Code.UNSUPPORTED)
        if known := {name: changes[name] for name in DEFAULTS if name in changes}:
            self._apply(model, known)
        shown: dict[str, Any] = {name: str(self.get(model, name)) for name in DEFAULTS}
        shown["trace_level"] = [_LEVELS[self.get(model, "trace_level")]]
        if self.opentelemetry:
            return shown | {"trace_mode": "opentelemetry"}
        return shown | {"trace_file": str(self.file or ""), "trace_mode": "triton"}

    def _apply(self, model: str, changes: Mapping[str, object]) -> None:
        own = {n: value for n, value in self._changes.get(model, {}).items() if n not in changes}
        try:
            own |= {n: trace_value(n, value) for n, value in changes.items() if value is not None}
        except ValueError as error:
            raise InferenceError(str(error)) from None
        values = self._initial | (self._changes[""] if model else {}) | own
        if values["trace_level"] and not self.opentelemetry:
            if not values["trace_rate"]:
                raise InferenceError(f"Attempting to set invalid trace setting :{RATE_IS_ZERO}")
            self._choose_file()
        self._changes[model] = own
        del self._requests[model]
        if self.on_change is not None:
            self.on_change(model)

    def _choose_file(self) -> None:
        if self.file is None:
            try:
                self.file = Path(tempfile.mkdtemp(prefix="tercet-traces-")) / "trace.json"
            except OSError as error:
                raise InferenceError(
                    f"cannot make a folder for traces: {error}; start the server with "
                    "--trace-config triton,file=PATH",
                    Code.INTERNAL,
                ) from None
        if not self.is_on or self.on_change is None:
            log.info("tracing to %s", self.file)

    def samples(self, model: str, *, propagated: bool) -> bool:
        """Decide whether to trace a client's request. One that brings a trace is not counted."""
        if not self.get(model, "trace_level"):
            return False
        if propagated:
            return True
        rate, count = self.get(model, "trace_rate"), self.get(model, "trace_count")
        if not (rate and count):
            return False
        counted = self._scope(model, "trace_rate")
        self._requests[counted] += 1
        if self._requests[counted] % rate:
            return False
        if count > 0:
            self._changes[self._scope(model, "trace_count")]["trace_count"] = count - 1
        return True

    def owner(self, model: str) -> str:
        """Return the model if it has any setting of its own, and otherwise "", for all."""
        return model if self._changes.get(model) else ""

    def _scope(self, model: str, name: str) -> str:
        """Return the key in `_changes` whose setting applies to the model."""
        return model if name in self._changes.get(model, ()) else ""

    def get(self, model: str, name: str) -> int:
        return self._changes[self._scope(model, name)].get(name, self._initial[name])
