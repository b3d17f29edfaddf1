"""One request's way through an ensemble: a task for each step, joined by channels.

Each channel carries whole responses from one step to one reader, one at a time, so a slow reader
slows its sources. A reader pairs the nth response of each source with the nth of the others. When
one of its sources ends it closes them all, and what the others still send to it is dropped.

Steps that can only run one after another need neither: the request's own task calls them in turn.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import trio

from tercet.scheduler.call import WINDOW, Call
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.family import refuse_cycle
from tercet.scheduler.graph import CALLER, Graph, Route
from tercet.scheduler.messages import Parameters, Request, Response
from tercet.scheduler.model import Model
from tercet.scheduler.policies import Moment
from tercet.scheduler.spec import StepSpec
from tercet.scheduler.tensors import Shape, Tensor, shapes_agree
from tercet.scheduler.tokens import Tokens
from tercet.scheduler.validation import prepare


@dataclass(frozen=True, slots=True)
class Step:
    spec: StepSpec
    model: Model
    tokens: Tokens


class Bundle(msgspec.Struct, frozen=True, gc=False):
    tensors: Mapping[str, Tensor]  # By the ensemble's names.
    parameters: Parameters


class Passage:
    def __init__(self, call: Call, graph: Graph, route: Route, steps: Sequence[Step]) -> None:
        self.waiting_for_tokens: list[Model] = []
        # Tensors that will never come because their step is skipped, and the omission to blame.
        self._skipped: dict[str, str] = {}
        self._absent: dict[str, str] = {}  # Those, and the omitted ones.
        self._call = call
        self._graph = graph
        self._route = route
        self._steps = steps
        self._time_after: Mapping[int, float] = {}
        if call.deadline != math.inf:
            self._time_after = route.time_after([step.model.estimate for step in steps])
        self._inlets: dict[int, list[trio.MemoryReceiveChannel[Bundle]]] = {}
        self._outlets: dict[int, list[trio.MemorySendChannel[Bundle]]] = {}

    async def run(self) -> None:
        call = self._call
        inputs = Bundle({tensor.name: tensor for tensor in call.request.inputs}, {})
        if len(inputs.tensors) < len(call.model.spec.inputs):
            self._note_absent("the request", call.model.spec.inputs.keys() - inputs.tensors.keys())
        async with trio.open_nursery() as self._nursery:
            if self._route.spent is not None:
                await self._run_in_turn({CALLER: inputs}, self._route.spent)
            else:
                await self._run_together(inputs)
        call.respond(Response())  # The end of a stream. Any other call has been answered.

    async def _run_in_turn(
        self, made: dict[int, Bundle], spent: Mapping[int, Sequence[int]]
    ) -> None:
        sources = self._route.sources
        for index in self._route.steps:
            child = await self._start(index, _merged([made[source] for source in sources[index]]))
            for source in spent[index]:
                del made[source]
            if isinstance(child, Call):
                child = self._bundle(index, await anext(child)) or Bundle({}, {})
            made[index] = child
        self._respond(_merged([made[source] for source in sources[CALLER]]))

    async def _run_together(self, inputs: Bundle) -> None:
        for reader, sources in self._route.sources.items():
            for source in sources:
                outlet, inlet = trio.open_memory_channel[Bundle](1)
                self._outlets.setdefault(source, []).append(outlet)
                self._inlets.setdefault(reader, []).append(inlet)
        for outlet in self._outlets.get(CALLER, ()):
            with outlet:
                outlet.send_nowait(inputs)
        for index in self._route.steps:
            self._nursery.start_soon(self._run_step, index, name=self._steps[index].spec.model)
        while (bundle := await self._join(CALLER)) is not None:
            self._respond(bundle)
            if not self._call.model.spec.decoupled:
                return
            await self._call.wait_for_room()

    def _respond(self, bundle: Bundle) -> None:
        call, outputs = self._call, []
        spec = call.model.spec
        for name in call.request.outputs:
            if name in bundle.tensors:
                declared = spec.outputs[name]
                shape = declared.shape if declared.reshape is None else declared.reshape
                outputs.append(_fitted(bundle.tensors[name], name, shape))
        if outputs or not spec.decoupled:
            call.respond(Response(outputs, not spec.decoupled, bundle.parameters))

    async def _run_step(self, index: int) -> None:
        if index in self._graph.streamed:
            await self._run_streamed_step(index)
        elif (bundle := await self._join(index)) is not None:
            await self._forward(index, await self._start(index, bundle))
        for outlet in self._outlets.get(index, ()):
            outlet.close()

    async def _run_streamed_step(self, index: int) -> None:
        """Start a call for each bundle, several at once, and forward the results in order."""
        step = self._steps[index]
        places = Tokens(1 if step.model.spec.decoupled else step.tokens.limit)
        started, to_forward = trio.open_memory_channel[Call | Bundle](places.limit)

        async def forward_all() -> None:
            async for child in to_forward:
                await self._forward(index, child)
                del child  # Its tensors would stay until the next came.
                places.give_back()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(forward_all)
            with started:
                await places.take()
                while (bundle := await self._join(index)) is not None:
                    started.send_nowait(await self._start(index, bundle))
                    await places.take()

    async def _join(self, reader: int) -> Bundle | None:
        inlets = self._inlets[reader]
        try:
            bundles = [await inlet.receive() for inlet in inlets]
        except trio.EndOfChannel:
            for inlet in inlets:
                inlet.close()
            return None
        return _merged(bundles)

    async def _start(self, index: int, bundle: Bundle) -> Call | Bundle:
        """Call the step's model. If it is not called, return the bundle to send in its place."""
        call, step = self._call, self._steps[index]
        inputs = []
        for name, source in step.spec.inputs.items():
            declared = step.model.spec.inputs[name]
            if source in bundle.tensors:
                inputs.append(_fitted(bundle.tensors[source], name, declared.shape))
            elif not declared.optional:
                return Bundle({}, {})
        request = Request(
            inputs, tuple(step.spec.outputs), call.request.id, call.request.parameters
        )
        try:
            request, batch_size = prepare(step.model.spec, request)
        except InferenceError as error:
            self._fail(error.message, error.code)
            return Bundle({}, {})

        request.insists = False  # What it leaves out is for this ensemble to judge.
        if not step.tokens.try_take():
            self.waiting_for_tokens.append(step.model)
            if call.depth:
                refuse_cycle(call)
            await step.tokens.take()
            self.waiting_for_tokens.remove(step.model)
        if call.overdue:
            call.miss_deadline()
        call.root.reconsider(Moment.NEXT_STEP)
        if call.cause is not None:  # It came since this task was woken.
            step.tokens.give_back()
            return Bundle({}, {})
        window = max(1, min(WINDOW, step.tokens.limit // 2))
        ordered = call.ordered or index in self._graph.streamed
        model = step.model.home_of(request)
        child = Call(model, request, batch_size, call, math.inf, window, ordered)
        child.time_after = call.time_after + self._time_after.get(index, 0)
        model.launch(child, self._nursery, step.tokens.give_back)
        return child

    async def _forward(self, index: int, child: Call | Bundle) -> None:
        outlets = self._outlets.get(index, ())
        if isinstance(child, Bundle):
            await _send(outlets, child)
            return
        while True:
            response = await anext(child)
            if (bundle := self._bundle(index, response)) is not None:
                await _send(outlets, bundle)
            if response.final:
                return

    def _bundle(self, index: int, response: Response) -> Bundle | None:
        """An error fails the request."""
        if response.error is not None:
            self._fail(response.error, response.code)
        if response.error is not None or response.outputs is None:
            return None
        step = self._steps[index].spec
        tensors = {step.outputs[tensor.name]: tensor for tensor in response.outputs}
        if len(tensors) < len(step.outputs):
            self._note_absent(f"step '{step.model}'", set(step.outputs.values()) - tensors.keys())
        return Bundle(tensors, response.parameters)

    def _note_absent(self, by: str, tensors: Iterable[str]) -> None:
        """Follow an omission through the steps that it skips, and fail now if that is certain."""
        call = self._call
        if call.model.spec.decoupled:  # The next response may have them.
            return
        absent = self._absent
        absent |= {name: f"{by} left out '{name}'" for name in tensors}
        for step in (self._steps[index] for index in self._route.steps):
            for name, source in step.spec.inputs.items():
                if source in absent and not step.model.spec.inputs[name].optional:
                    why = absent[source].partition(", so ")[0]
                    why += f", so step '{step.spec.model}' was skipped"
                    self._skipped |= dict.fromkeys(step.spec.outputs.values(), why)
                    absent |= self._skipped
                    break
        wanted = call.request.outputs
        is_step = call.parent is not None and call.parent.model.spec.steps
        hopeless = call.request.insists or (not is_step and absent.keys() >= set(wanted))
        if hopeless and (lost := next((n for n in wanted if n in self._skipped), None)):
            self._fail(
                "unexpected deadlock, at least one output is not set while no more ensemble steps "
                f"can be made: output '{lost}' cannot arrive: {self._skipped[lost]}",
                Code.INVALID_ARG,
            )

    def _fail(self, message: str, code: Code) -> None:
        self._call.fail(f"in ensemble '{self._call.model.spec.name}', {message}", code)


def _merged(bundles: list[Bundle]) -> Bundle:
    if len(bundles) == 1:
        return bundles[0]
    return Bundle(
        {name: tensor for bundle in bundles for name, tensor in bundle.tensors.items()},
        {name: value for bundle in bundles for name, value in bundle.parameters.items()},
    )


async def _send(outlets: Iterable[trio.MemorySendChannel[Bundle]], bundle: Bundle) -> None:
    for outlet in outlets:
        with suppress(trio.BrokenResourceError):  # This reader has finished.
            try:
                outlet.send_nowait(bundle)
            except trio.WouldBlock:
                await outlet.send(bundle)


def _fitted(tensor: Tensor, name: str, declared: Shape | None) -> Tensor:
    """Rename a tensor, adding or dropping a batch dimension of one where that makes it fit."""
    shape = tensor.shape
    if declared is not None and len(shape) != len(declared):
        if shapes_agree(declared, (1, *shape)):
            shape = (1, *shape)
        elif shape[:1] == (1,) and shapes_agree(declared, shape[1:]):
            shape = shape[1:]
    return tensor.viewed(name, shape)
