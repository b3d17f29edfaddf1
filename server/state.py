"""What the server says about itself and its models, in the shapes that both protocols use."""

import time
from collections.abc import Mapping
from typing import Any

import trio

import tercet
from tercet.model_repo.repository.control import Control
from tercet.scheduler.engine import Engine
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.spec import TensorSpec
from tercet.scheduler.statistics import Cause, ModelStatistics
from tercet.server.extensions.shared_memory import Regions
from tercet.server.extensions.trace_settings import TraceSettings
from tercet.server.net.memory import Memory

_EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "logging",
    "model_configuration",
    "model_repository",
    "model_repository(unload_dependents)",
    "parameters",
    "schedule_policy",
    "sequence",
    "statistics",
    "trace",
)


class ServerState:
    control: Control  # It is set before any port listens.

    def __init__(
        self,
        engine: Engine,
        *,
        strict_readiness: bool,
        name: str = "tercet",
        regions: Regions | None = None,
        tracing: TraceSettings | None = None,
        memory: Memory | None = None,
    ) -> None:
        self.memory = memory or Memory()
        self.regions = regions or Regions()
        self.tracing = tracing or TraceSettings()
        self._name = name
        self._engine = engine
        self._strict_readiness = strict_readiness
        self.draining = False

    def is_ready(self) -> bool:
        return not self.draining and (self._engine.all_ready or not self._strict_readiness)

    def is_model_ready(self, name: str, version: int | None) -> bool:
        try:
            return self._engine.model(name, version).ready
        except InferenceError:
            return False

    def server(self) -> dict[str, Any]:
        extensions = [*_EXTENSIONS, *(["system_shared_memory"] if self.regions.allowed else [])]
        return {"name": self._name, "version": tercet.__version__, "extensions": extensions}

    def update_tracing(self, name: str, changes: Mapping[str, object]) -> dict[str, Any]:
        """Change and return the trace settings of one model, or with no name of all."""
        if name and not self._engine.versions(name):
            raise InferenceError(f"Request for unknown model : {name}")
        return self.tracing.update(name, changes)

    def model(self, name: str, version: int | None) -> dict[str, Any]:
        spec = self._engine.model(name, version).spec
        versions = self._engine.versions(name) if version is None else [version]
        return {
            "name": name,
            "versions": [str(version) for version in versions],
            "platform": spec.platform,
            "inputs": [_tensor(tensor) for tensor in spec.inputs.values()],
            "outputs": [_tensor(tensor) for tensor in spec.outputs.values()],
        }

    def statistics(self, name: str | None, version: int | None) -> dict[str, Any]:
        """Answer Triton's statistics extension, for one model or for all."""
        engine = self._engine
        if name is None:
            models = list(engine.statistics().models)
        elif not (versions := engine.versions(name)):
            raise InferenceError(f"requested model '{name}' is not available")
        elif version is not None and version not in versions:
            raise InferenceError(f"requested model version is not available for model '{name}'")
        else:
            versions = versions if version is None else [version]
            models = [engine.model(name, version).statistics() for version in versions]
        return {"model_stats": [_statistics(model) for model in models]}


def _tensor(tensor: TensorSpec) -> dict[str, Any]:
    return {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.published_shape)}


def _statistics(model: ModelStatistics) -> dict[str, Any]:
    counters = model.counters
    done = counters.outcomes[Cause.DONE]
    durations = {
        "success": (done, counters.request.sum),
        "fail": (counters.failures.total(), counters.failure_seconds),
        "queue": (done, counters.queue.sum),
        **_computing(done - counters.cache_hits, counters.compute.sum),
        "cache_hit": (counters.cache_hits, counters.cache_hit_seconds),
        "cache_miss": (counters.cache_misses, counters.cache_miss_seconds),
    }
    last = 0.0
    if counters.last_answer is not None:  # It is on Trio's clock.
        last = time.time() - (trio.current_time() - counters.last_answer)
    return {
        "name": model.name,
        "version": str(model.version),
        "last_inference": int(1e3 * last),
        "inference_count": counters.inferences,
        "execution_count": counters.executions,
        "inference_stats": _durations(durations),
        "response_stats": {},
        "batch_stats": [
            {"batch_size": size} | _durations(_computing(*counters.batches[size]))
            for size in sorted(counters.batches)
        ],
        "memory_usage": [],
    }


def _computing(count: int, seconds: float) -> dict[str, tuple[int, float]]:
    """Copying is counted with the model's own time."""
    return {
        "compute_input": (count, 0),
        "compute_infer": (count, seconds),
        "compute_output": (count, 0),
    }


def _durations(totals: Mapping[str, tuple[int, float]]) -> dict[str, Any]:
    return {key: {"count": n, "ns": int(seconds * 1e9)} for key, (n, seconds) in totals.items()}
