"""Runs the choices of a completion, each as one call of the model."""

import logging
from collections.abc import Callable, Iterable
from typing import Self

import msgspec
import trio

from tercet.model_repo.backends.llm.request import (
    KV_TENSOR,
    LOGPROBS_OUTPUT,
    REQUEST_INPUT,
    GenerationRequest,
    Logprob,
)
from tercet.scheduler.call import Call
from tercet.scheduler.engine import Engine
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.messages import Request, Response
from tercet.scheduler.model import Model
from tercet.scheduler.tensors import Tensor
from tercet.scheduler.validation import Prepared
from tercet.scheduler.window import WINDOW
from tercet.server.openai.responses import Piece

log = logging.getLogger("tercet")

_AT_ONCE = 32  # Other callers' requests then get their turns between those of a large one.


class Choices:
    """Leaving its `with` block cancels every call that has started, and starts no more."""

    def __init__(self, calls: Iterable[Call]) -> None:
        """Taking the next of `calls` starts it, or raises `InferenceError`."""
        self._waiting = enumerate(calls)
        self._running: dict[int, Call] = {}

    def __enter__(self) -> Self:
        try:
            self._start_more()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        for call in self._running.values():
            call.__exit__(*exc_info)

    async def next(self) -> tuple[int, Response] | None:
        """Return a response with its choice's index, or None at the end. Raises a call's error."""
        self._start_more()
        if not (running := self._running):
            return None
        # Waiting for one call in particular could deadlock: it may need the slot or the blocks of
        # another, which in turn waits to be read.
        while len(running) > 1 and not any(call.responses.unread for call in running.values()):
            async with trio.open_nursery() as nursery:
                for call in running.values():
                    nursery.start_soon(_wait_for_response, call, nursery.cancel_scope)
        index = max(running, key=lambda index: len(running[index].responses.unread))
        (response := await anext(running[index])).raise_error()
        if response.final:
            del running[index]
        return index, response

    def _start_more(self) -> None:
        while len(self._running) < _AT_ONCE and (started := next(self._waiting, None)):
            self._running[started[0]] = started[1]


async def _wait_for_response(call: Call, scope: trio.CancelScope) -> None:
    await call.responses.wait()
    scope.cancel()


def start_call(
    engine: Engine,
    model: Model,
    generation: GenerationRequest,
    name: str,
    annotate: Callable[[Request], None],
    kv: bytes | None = None,
) -> Call:
    if model.retired_at is not None:  # Its replacement may give the same ids other meanings.
        message = (
            f"model '{model.spec.name}' was reloaded or unloaded during the request: try again"
        )
        raise InferenceError(message, Code.UNAVAILABLE)
    given = {REQUEST_INPUT: msgspec.msgpack.encode(generation), KV_TENSOR: kv}
    inputs = [Tensor(key, "UINT8", (len(data),), data) for key, data in given.items() if data]
    request = Request(inputs, tuple(model.spec.outputs), name)
    annotate(request)
    log.debug("request %r for model %r", request.id, model.spec.name)
    window = 0 if generation.context_only else WINDOW
    return engine.infer(model, Prepared(request, 1), window=window)


def read_piece(response: Response) -> Piece:
    """Decode a response, or raise its error."""
    response.raise_error()
    outputs = {tensor.name: tensor for tensor in response.outputs or ()}
    [text], tokens, [reason] = (
        outputs[name].to_numpy().ravel().tolist()
        for name in ("text_output", "output_ids", "finish_reason")
    )
    scored = outputs.get(LOGPROBS_OUTPUT)
    logprobs = [] if scored is None else msgspec.msgpack.decode(scored.data, type=list[Logprob])
    cached = int(response.parameters.get("cached_tokens", 0))
    return Piece(text.decode(), tokens, reason.decode(), logprobs, cached)
