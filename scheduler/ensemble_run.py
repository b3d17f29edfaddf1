"""One request's way through an ensemble. Each step runs inside the request's cancel scope.

Steps that can only run one after another run in the request's own task. Branches and streams have a
task for each step in the request's nursery, and those tasks are joined by channels.
"""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import trio

from tercet.scheduler import missing
from tercet.scheduler.call import Call
from tercet.scheduler.deadlocks import fail_if_deadlocked
from tercet.scheduler.desertion import ask_policy
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.graph import CALLER, Graph, Route
from tercet.scheduler.join import Join, StepResult, UnequalStreams, merge
from tercet.scheduler.limits import Tokens
from tercet.scheduler.messages import Request, Response
from tercet.scheduler.model import Model
from tercet.scheduler.policies import Moment
from tercet.scheduler.spec import StepSpec
from tercet.scheduler.statistics import Cause
from tercet.scheduler.tensors import Shape, Tensor, shapes_agree
from tercet.scheduler.validation import prepare
from tercet.scheduler.window import WINDOW

_NOTHING = StepResult({}, {}, {})  # What a step gives once its request has failed.


@dataclass(frozen=True, slots=True)
class Step:
    spec: StepSpec
    model: Model
    tokens: Tokens
    inputs: Sequence[tuple[str, str, Shape | None]]  # Each has its source, name and declared shape.
    outputs: tuple[str, ...]
    window: int

    @classmethod
    def of(cls, spec: StepSpec, model: Model, tokens: Tokens) -> "Step":
        declared, window = model.spec.inputs, max(1, min(WINDOW, tokens.limit // 2))
        inputs = [(source, name, declared[name].shape) for name, source in spec.inputs.items()]
        return cls(spec, model, tokens, inputs, tuple(spec.outputs), window)


class EnsembleRun:
    def __init__(self, call: Call, graph: Graph, route: Route, steps: Sequence[Step]) -> None:
        self.waiting_for_tokens: list[Model] = []
        self._call = call
        self._graph = graph
        self._route = route
        self._steps = steps
        self._time_after: Mapping[int, float] = {}
        if call.deadline != math.inf:
            self._time_after = route.time_after([step.model.estimate for step in steps])
        self._never: dict[str, str] = {}  # Tensors that are certain to be missing.
        self._joins: dict[int, Join] = {}
        # For each step: what it has started, and has not yet passed on whole.
        self._unread: dict[int, deque[Call | StepResult]] = defaultdict(deque)
        self._unequal: str | None = None
        self._has_responded = False  # The caller has all the responses that it will get.

    def is_at(self, model: Model) -> bool:
        """Whether the request is in a step of this model, or waits for its token."""
        return model in self.waiting_for_tokens or any(
            child.model is model for child in self._call.children
        )

    async def run(self) -> None:
        call = self._call
        tensors = {tensor.name: tensor for tensor in call.request.inputs}
        absent = {}
        if len(tensors) < len(call.model.spec.inputs):
            absent = missing.left_out("the request", call.model.spec.inputs.keys() - tensors.keys())
            self._fail_if_hopeless(absent)
        inputs = StepResult(tensors, {}, absent)
        if (spent := self._route.spent) is None:
            async with trio.open_nursery() as self._nursery:
                await self._run_together(inputs)
            call.respond(Response())  # The end of a stream, unless its last response was final.
            return
        made, sources = {CALLER: inputs}, self._route.sources
        for index in self._route.steps:
            child = await self._start(index, merge(made, sources[index]))
            for source in spent[index]:
                del made[source]
            if isinstance(child, Call):
                child = self._result(index, await anext(child), single=True) or _NOTHING
            made[index] = child
        self._respond(merge(made, sources[CALLER]), final=True)

    async def _run_together(self, inputs: StepResult) -> None:
        self._joins = {reader: Join(sources) for reader, sources in self._route.sources.items()}
        await self._send(CALLER, inputs)
        for index in self._route.steps:
            self._nursery.start_soon(self._run_step, index, name=self._steps[index].spec.model)
        while (result := await self._receive(CALLER)) is not None:
            self._joins[CALLER].acknowledge()
            self._respond(result, final=not self._call.model.spec.decoupled or self._is_over())
            while self._call.full:
                await self._call.wait_for_change()
        self._has_responded = True
        self._fail_if_unequal()

    def _is_over(self) -> bool:
        """Whether it is already certain that no response and no error can follow."""
        return not any(join.pending for join in self._joins.values()) and all(
            isinstance(child, Call)
            and child.cause is Cause.DONE
            and all(response.empty for response in child.responses.unread)
            for children in self._unread.values()
            for child in children
        )

    def _respond(self, result: StepResult, *, final: bool) -> None:
        call, outputs, parameters = self._call, [], result.parameters
        spec = call.model.spec
        for name in call.request.outputs:
            if name in result.tensors:
                declared = spec.outputs[name]
                shape = declared.shape if declared.reshape is None else declared.reshape
                outputs.append(_fitted(result.tensors[name], name, shape))
        if len(outputs) < len(call.request.outputs):
            reasons = missing.encode(result.missing, call.request.outputs)
            parameters = parameters | {missing.PARAMETER: reasons}
        if outputs or not spec.decoupled:
            call.respond(Response(outputs, final, parameters))

    async def _run_step(self, index: int) -> None:
        if index in self._graph.streamed:
            await self._run_streamed_step(index)
        elif (result := await self._receive(index)) is not None:
            await self._start_joined(index, result)
            single = result.single
            del result
            await self._forward(index, single=single)
        for join in self._readers(index):
            join.end(index)

    async def _run_streamed_step(self, index: int) -> None:
        """Start a call for each result, several at once, and forward their responses in order."""
        step = self._steps[index]
        slots = Tokens(1 if step.model.spec.decoupled else step.tokens.limit)
        started, to_forward = trio.open_memory_channel[bool](slots.limit)

        async def forward_all() -> None:
            async for single in to_forward:
                await self._forward(index, single=single)
                slots.give_back()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(forward_all)
            with started:
                await slots.take()
                while (result := await self._receive(index)) is not None:
                    await self._start_joined(index, result)
                    started.send_nowait(result.single)
                    await slots.take()

    async def _receive(self, reader: int) -> StepResult | None:
        try:
            return await self._joins[reader].receive()
        except UnequalStreams as error:
            # The error waits until the responses that were paired have reached the caller.
            name = "the response" if reader == CALLER else self._name(reader)
            self._unequal = self._unequal or (
                f"{name} joins streams of unequal length: {self._name(error.shorter)} ended after "
                f"{error.length} responses, and {self._name(error.longer)} gave more"
            )
            self._fail_if_unequal()
            return None

    async def _start_joined(self, index: int, result: StepResult) -> None:
        self._unread[index].append(await self._start(index, result))
        self._joins[index].acknowledge()

    async def _start(self, index: int, result: StepResult) -> Call | StepResult:
        """Call the step's model. If it is not called, return the result to send in its place."""
        call, step = self._call, self._steps[index]
        if result.missing and (lost := missing.skipped(step.spec, step.model.spec, result.missing)):
            return StepResult({}, {}, lost, result.single)
        if call.cause is not None:
            return _NOTHING
        tensors, inputs = result.tensors, []
        for source, name, shape in step.inputs:
            if source in tensors:
                inputs.append(_fitted(tensors[source], name, shape))
        request = Request(inputs, step.outputs, call.request.id, call.request.parameters)
        try:
            prepared = prepare(step.model.spec, request)
        except InferenceError as error:
            self._fail(error.message, error.code)
            return _NOTHING
        prepared.request.named_outputs = False  # This ensemble judges what the step leaves out.
        if not step.tokens.try_take():
            self.waiting_for_tokens.append(step.model)
            if call.depth:
                fail_if_deadlocked(call)
            await step.tokens.take()
            self.waiting_for_tokens.remove(step.model)
        if call.overdue:
            call.miss_deadline()
        if call.runtime.cancel_policy is not None:
            ask_policy(call.root, Moment.NEXT_STEP)
        if call.cause is not None:  # The request was cancelled while this step waited.
            step.tokens.give_back()
            return _NOTHING
        is_streamed, model = index in self._graph.streamed, step.model.model_for(request)
        ordered = call.ordered or is_streamed
        child = Call(model, prepared, step.tokens, 0, call, call.deadline, step.window, ordered)
        if call.depth:
            child.depth = call.depth
        if self._time_after:
            child.time_after = call.time_after + self._time_after.get(index, 0)
        model.admit(child)
        if child.in_sequence:  # It outlives its request's error, so the engine's nursery owns it.
            child.start_task()
        elif is_streamed or model.spec.decoupled:  # Any other step runs in the task that reads it.
            child.start_task(self._nursery)
        return child

    async def _forward(self, index: int, *, single: bool) -> None:
        """Pass on all the responses of the oldest call that the step has started."""
        unread = self._unread[index]
        if isinstance(child := unread[0], StepResult):
            unread.popleft()
            await self._send(index, child)
            return
        single = single and not child.model.spec.decoupled
        while True:
            response = await anext(child)
            if response.final:
                unread.popleft()
            if (result := self._result(index, response, single=single)) is not None:
                await self._send(index, result)
            if response.final:
                return

    async def _send(self, source: int, result: StepResult) -> None:
        joins = self._readers(source)
        for join in joins:
            join.pending += 1
        for join in joins:
            await join.send(source, result)

    def _readers(self, source: int) -> list[Join]:
        sources = self._route.sources
        return [join for reader, join in self._joins.items() if source in sources[reader]]

    def _result(self, index: int, response: Response, *, single: bool) -> StepResult | None:
        """Return None for the end of a stream, and for an error, which fails the request."""
        step, parameters, absent = self._steps[index], response.parameters, {}
        if response.error is not None:
            self._fail(response.error, response.code)
            return None
        if response.outputs is None and step.model.spec.decoupled:
            return None
        names = step.spec.outputs
        tensors = {names[tensor.name]: tensor for tensor in response.outputs or ()}
        if len(tensors) < len(names):
            absent = missing.left_out(self._name(index), set(names.values()) - tensors.keys())
            self._fail_if_hopeless(absent)
        if step.model.spec.steps and missing.PARAMETER in parameters:  # Those are not our outputs.
            parameters = {k: v for k, v in parameters.items() if k != missing.PARAMETER}
        return StepResult(tensors, parameters, absent, single)

    def _fail_if_hopeless(self, absent: Mapping[str, str]) -> None:
        """Follow an omission through the steps that it skips, and fail now if that is certain."""
        call, never = self._call, self._never
        if call.model.spec.decoupled:  # The next response may have them.
            return
        never |= absent
        for step in (self._steps[index] for index in self._route.steps):
            never |= missing.skipped(step.spec, step.model.spec, never)
        wanted = call.request.outputs
        is_step = call.parent is not None and call.parent.model.spec.steps
        hopeless = call.request.named_outputs or (not is_step and never.keys() >= set(wanted))
        lost = [name for name in wanted if missing.was_skipped(never.get(name, ""))]
        if hopeless and lost:
            self._fail(
                "unexpected deadlock, at least one output is not set while no more ensemble steps "
                f"can be made: output '{lost[0]}' cannot arrive: {never[lost[0]]}",
                Code.INVALID_ARG,
            )

    def _fail_if_unequal(self) -> None:
        if self._unequal is not None and self._has_responded:
            self._fail(self._unequal, Code.INTERNAL)

    def _fail(self, message: str, code: Code) -> None:
        self._call.fail(f"in ensemble '{self._call.model.spec.name}', {message}", code)

    def _name(self, index: int) -> str:
        return f"step '{self._steps[index].spec.model}'"


def _fitted(tensor: Tensor, name: str, declared: Shape | None) -> Tensor:
    """Rename a tensor, adding or dropping a batch dimension of one where that makes it fit."""
    shape = tensor.shape
    if declared is not None and len(shape) != len(declared):
        if shapes_agree(declared, (1, *shape)):
            shape = (1, *shape)
        elif shape[:1] == (1,) and shapes_agree(declared, shape[1:]):
            shape = shape[1:]
    return Tensor(name, tensor.datatype, shape, tensor.data)
