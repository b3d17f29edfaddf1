"""An ensemble's graph: checked once at load, and laid out for `Ensemble` to run."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from tercet.scheduler.spec import ModelSpec, TensorSpec
from tercet.scheduler.tensors import Shape, format_shape, shapes_agree, to_config_type

CALLER = -1  # Stands for the ensemble's inputs as a source, and for its outputs as a reader.


class GraphError(Exception):
    """`where` is the path in the config of the field to blame."""

    def __init__(self, message: str, *where: str | int) -> None:
        super().__init__(message)
        self.where = where


@dataclass(frozen=True, slots=True)
class Route:
    """The part of a graph that one set of requested outputs needs."""

    steps: tuple[int, ...]
    sources: Mapping[int, tuple[int, ...]]  # For each of those steps and for CALLER.
    # This is set for a chain, in which no two steps can run at once and none streams. It has the
    # sources that each step is the last to read, whose tensors can then be dropped.
    spent: Mapping[int, Sequence[int]] | None = None

    def time_after(self, estimates: Sequence[float]) -> dict[int, float]:
        """Return the time of the longest path after each step, and after the request's inputs."""
        after = dict.fromkeys(self.sources, 0.0)
        for index in reversed(self.steps):
            for source in self.sources[index]:
                after[source] = max(after[source], estimates[index] + after[index])
        return after


class Graph:
    def __init__(self, spec: ModelSpec, models: Sequence[ModelSpec]) -> None:
        """`models` has one entry for each step. Raises `GraphError`."""
        self._spec = spec
        self._models = models
        self.writers = dict.fromkeys(spec.inputs, CALLER)
        # Each tensor as its writer declares it.
        self._declared = {name: (spec, _inner(tensor)) for name, tensor in spec.inputs.items()}
        for index in range(len(models)):
            self._add_outputs(index)
        for index in range(len(models)):
            self._check_inputs(index)
        self._check_ends()
        self._sources = {i: self._writers_of(s.inputs.values()) for i, s in enumerate(spec.steps)}
        self._order = self._sort()
        self.streamed = self._find_streamed()
        read = {*self._writers_of(spec.outputs), *(s for ss in self._sources.values() for s in ss)}
        self._dead_ends = tuple(index for index in self._order if index not in read)

    def route(self, outputs: Collection[str]) -> Route:
        """Steps that feed no output at all are there for their effects, so they always run."""
        ends = self._writers_of(outputs)
        needed = {*ends, *self._dead_ends}
        for index in reversed(self._order):
            if index in needed:
                needed.update(self._sources[index])
        steps = tuple(index for index in self._order if index in needed)
        if not self._spec.decoupled:  # Its one response must wait for any step that may fail.
            ends += self._dead_ends
        sources = {CALLER: ends} | {index: self._sources[index] for index in steps}
        if self._spec.decoupled or any(a not in sources[b] for a, b in pairwise(steps)):
            return Route(steps, sources)
        last = {source: reader for reader in (*steps, CALLER) for source in sources[reader]}
        spent = {
            step: [source for source in sources[step] if last[source] == step] for step in steps
        }
        return Route(steps, sources, spent)

    def _writers_of(self, tensors: Iterable[str]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(self.writers[name] for name in tensors))

    def _error(self, index: int, field: str, message: str) -> GraphError:
        message = f"in ensemble {self._spec.name}, {message}"
        return GraphError(message, "ensemble_scheduling", "step", index, field)

    def _add_outputs(self, index: int) -> None:
        model = self._models[index]
        for name, tensor in sorted(self._spec.steps[index].outputs.items()):
            if name not in model.outputs:
                raise self._error(
                    index,
                    "output_map",
                    f"ensemble tensor {tensor} is mapped from non-existing output {name} in model "
                    f"{model.name}, whose outputs are {', '.join(model.outputs)}",
                )
            if tensor in self.writers:
                raise self._error(
                    index, "output_map", f"ensemble tensor '{tensor}' is written more than once"
                )
            self.writers[tensor] = index
            self._declared[tensor] = (model, model.outputs[name])

    def _check_inputs(self, index: int) -> None:
        spec, model, step = self._spec, self._models[index], self._spec.steps[index]
        if 0 < model.max_batch_size < spec.max_batch_size:
            raise GraphError(
                f"ensemble {spec.name} allows maximum batch size {spec.max_batch_size}, but it "
                f"contains model {model.name} which only allows maximum batch size to be "
                f"{model.max_batch_size}",
                "max_batch_size",
            )
        for name, tensor in sorted(step.inputs.items()):
            if name not in model.inputs:
                problem = (
                    f"ensemble tensor {tensor} is mapping to non-existing input {name} in model "
                    f"{model.name}, whose inputs are {', '.join(model.inputs)}"
                )
            elif tensor not in self.writers:
                problem = f"ensemble tensor '{tensor}' is not an input, and no step writes it"
            else:
                problem = self._mismatch(tensor, model, model.inputs[name])
            if problem:
                raise self._error(index, "input_map", problem)
        for name, expected in model.inputs.items():
            if name not in step.inputs and not expected.optional:
                problem = (
                    f"input {name} in model {model.name} is not mapped to any ensemble tensors"
                )
                raise self._error(index, "input_map", problem)

    def _check_ends(self) -> None:
        spec = self._spec
        if not spec.outputs:
            raise GraphError(f"ensemble '{spec.name}' must have an output", "platform")
        read = {tensor for step in spec.steps for tensor in step.inputs.values()}
        for index, name in enumerate(spec.inputs):
            if name not in read and name not in spec.outputs:
                message = f"ensemble input '{name}' for ensemble '{spec.name}' is not used"
                raise GraphError(message, "input", index)
        for index, (name, expected) in enumerate(spec.outputs.items()):
            if name not in self.writers:
                message = f"output '{name}' for ensemble '{spec.name}' is not written by any step"
                raise GraphError(message, "output", index)
            if problem := self._mismatch(name, spec, _inner(expected)):
                raise GraphError(f"in ensemble {spec.name}, {problem}", "output", index)

    def _mismatch(self, tensor: str, reader: ModelSpec, expected: TensorSpec) -> str:
        writer, given = self._declared[tensor]
        if given.datatype != expected.datatype:
            kind, a, b = "data type", *map(to_config_type, (given.datatype, expected.datatype))
        elif (
            given.shape is None
            or expected.shape is None
            or shapes_agree(given.shape, expected.shape)
            or shapes_agree(_unbatched(writer, given.shape), _unbatched(reader, expected.shape))
        ):
            return ""
        else:
            kind, a, b = "shape", format_shape(given.shape), format_shape(expected.shape)
        return (
            f"ensemble tensor {tensor}: inconsistent {kind}: {a} is inferred from model "
            f"{writer.name} while {b} is inferred from model {reader.name}"
        )

    def _sort(self) -> tuple[int, ...]:
        try:
            order = TopologicalSorter(self._sources).static_order()
            return tuple(index for index in order if index != CALLER)
        except CycleError as error:
            cycle = error.args[1]
            names = " -> ".join(self._models[index].name for index in cycle)
            raise self._error(cycle[0], "input_map", f"the steps form a cycle: {names}") from None

    def _find_streamed(self) -> frozenset[int]:
        """The steps downstream of a stream, which run once for each of its responses."""
        # For each step: the streams that it depends on, each with the decoupled steps in between.
        paths: dict[int, dict[int, tuple[int, ...]]] = {CALLER: {}}
        streamed = set()
        ends = self._writers_of(self._spec.outputs)
        for index in (*self._order, CALLER):
            joined: dict[int, tuple[int, ...]] = {}
            for source in self._sources.get(index, ends):
                for stream, since in paths[source].items():
                    # Pairing one stream with itself at two rates could take a buffer of any size.
                    if joined.setdefault(stream, since) != since:
                        problem = "receives inputs originated from different decoupled models"
                        raise self._about_join(index, problem)
            if joined:
                streamed.add(index)
            if index != CALLER and self._models[index].decoupled:
                joined = {stream: (*since, index) for stream, since in joined.items()}
                joined = joined or {index: ()}
            paths[index] = joined
        return frozenset(streamed)

    def _about_join(self, index: int, problem: str) -> GraphError:
        if index == CALLER:
            return GraphError(f"in ensemble {self._spec.name}, the response {problem}", "output")
        name = self._models[index].name
        return self._error(index, "input_map", f"step of model '{name}' {problem}")


def _inner(tensor: TensorSpec) -> TensorSpec:
    """An ensemble's input or output as its steps see it."""
    shape = tensor.shape if tensor.reshape is None else tensor.reshape
    return TensorSpec(tensor.name, tensor.datatype, shape)


def _unbatched(model: ModelSpec, shape: Shape) -> Shape:
    return shape[1:] if model.max_batch_size else shape
