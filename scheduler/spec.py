"""All that the scheduler knows of a model: plain, checked values, free of any config format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tercet.scheduler.schema import ModelSchema
from tercet.scheduler.tensors import Shape, Tensor, shapes_agree


@dataclass(frozen=True, slots=True)
class TensorSpec:
    name: str
    datatype: str
    shape: Shape | None  # As callers see it, batch dimension included. None allows any.
    optional: bool = False
    reshape: Shape | None = None  # As the model sees it, where that differs.
    ragged: bool = False  # Requests are batched whatever shape they give it.
    labels: tuple[str, ...] = ()  # An output's, for classification.

    @property
    def published_shape(self) -> Shape:
        return (-1,) if self.shape is None else self.shape

    def allows(self, shape: Shape) -> bool:
        return self.shape is None or shapes_agree(self.shape, shape)


@dataclass(frozen=True, slots=True)
class QueuePolicy:
    max_size: int = 0  # Zero is no limit but the server's own.
    timeout: float = 0
    allow_override: bool = False
    delay_late: bool = False  # Past the timeout, go behind the others instead of failing.


@dataclass(frozen=True, slots=True)
class Batching:
    preferred_sizes: frozenset[int] = frozenset()
    delay: float = 0
    preserve_ordering: bool = False
    priority_levels: int = 0
    default_priority: int = 0
    default_policy: QueuePolicy = QueuePolicy()
    policies: Mapping[int, QueuePolicy] = field(default_factory=dict)

    @property
    def has_policies(self) -> bool:
        """Whether its queue has levels, sizes or timeouts."""
        return bool(self.priority_levels or self.policies) or self.default_policy != QueuePolicy()

    def level(self, priority: int) -> int:
        return priority if 0 < priority <= self.priority_levels else self.default_priority

    def policy(self, level: int) -> QueuePolicy:
        return self.policies.get(level, self.default_policy)


@dataclass(frozen=True, slots=True)
class Sequencing:
    slots: int = 1  # Sequences that each instance holds at once.
    idle: float = 1
    # The `oldest` strategy sets this. Under `direct`, a sequence owns one row of every batch.
    batching: Batching | None = None
    # Under `direct`, a batch waits up to `delay` for the share `utilization` of its slots to fill.
    delay: float = 0
    utilization: float = 0
    iterative: bool = False
    id_type: str | None = None  # The datatype of the control input that carries the id.
    # Each state output's name, with the input that a sequence's first request gets in its place.
    states: Mapping[str, Tensor] = field(default_factory=dict)


class Resource(NamedTuple):
    name: str
    device: int | None  # None for a resource that all devices share.


@dataclass(frozen=True, slots=True)
class RateLimit:
    """What one instance must hold to execute, if the server has a rate limiter."""

    resources: Mapping[Resource, int] = field(default_factory=dict)
    priority: int = 1  # An instance of priority 2 gets half the turns of one of priority 1.


@dataclass(frozen=True, slots=True)
class StepSpec:
    model: str
    version: int | None
    inputs: Mapping[str, str]  # The model's name for a tensor, to the ensemble's.
    outputs: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class ModelSpec:
    name: str
    version: int
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    platform: str = ""
    max_batch_size: int = 0
    decoupled: bool = False
    batching: Batching | None = None
    sequencing: Sequencing | None = None
    instances: int = 1
    rate_limits: tuple[RateLimit, ...] = ()  # For each instance, unless no instance has one.
    concurrency: int = 1  # Batches that each instance runs at once.
    cancel_grace: float | None = None
    steps: tuple[StepSpec, ...] = ()
    max_inflight: int = 0
    retry: bool = False  # Work that has started may run again, if its instance dies.
    cached: bool = False  # Its responses may come from the response cache.
    calls_models: bool = False  # Its code looks as if it makes child calls.
    open_ended: bool = False  # The model checks its own requests, so unlisted tensors pass.
    remote: bool = False  # Workers serve it, so the server is ready with or without it.
    # Its backend tells these to the front ends on this machine. Clients and peers never get them.
    details: Mapping[str, object] = field(default_factory=dict, compare=False)
    schema: ModelSchema | None = None  # It has one if it takes or gives plain Python values.
    first_response_buckets: tuple[float, ...] = ()  # For Triton's histogram, in milliseconds.
    config: object = field(default=None, compare=False)  # Front ends publish this.
    # For each layout that passed validation: its batch size, its outputs, and if it named them.
    layouts: dict[object, tuple[int, tuple[str, ...], bool]] = field(
        default_factory=dict, init=False, compare=False, repr=False
    )
