"""Runs one request through the proxy: on a context server, and then on a generation server.

This module chooses the servers, retries, and answers the client. The engine's `Adapter` says what
each server is sent. Whatever ends a request early closes its connections, which cancels the work on
those servers. KV that waits between the phases has no connection, so the adapter must free it.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import httpx2
import trio

from tercet.scheduler.errors import InferenceError
from tercet.server.http.replies import EventStream, Reply
from tercet.server.llm.proxy.completion import Completion
from tercet.server.llm.proxy.config import Config
from tercet.server.llm.proxy.routers import Probe, Router
from tercet.server.llm.proxy.shield import Shield
from tercet.server.llm.proxy.upstream import Refused, Unavailable, Upstream, read_events
from tercet.server.openai.errors import ApiError
from tercet.server.openai.replies import error_event, event

log = logging.getLogger("tercet")

ReplyStatus = trio.TaskStatus[Reply | EventStream]


class Adapter(ABC):
    """Says how one engine splits a request, and how its KV is freed after a cancel."""

    own_fields: tuple[str, ...]  # These steer the transfer, so a client may not send them.

    def __init__(self, config: Config, upstream: Upstream) -> None:
        self._config = config
        self._upstream = upstream

    def can_split(self, completion: Completion) -> bool:
        """A transfer carries one sequence's KV, and nothing about the prompt's logits."""
        return completion.has_one_choice and not completion.scores_prompt

    @abstractmethod
    async def split(self, request: "ProxyRequest") -> None:
        """Run both phases and answer the client. However that ends, leave no KV held."""

    async def run_whole(self, request: "ProxyRequest", url: str) -> None:
        """Have a generation server do both phases."""
        await request.relay(url, request.completion.fields)

    async def probe(self, urls: list[str], completion: Completion) -> dict[str, Probe]:
        """Return what each server knows of the prompt, if the engine can be asked."""
        return {}


@dataclass(frozen=True, slots=True)
class Deployment:
    upstream: Upstream
    adapter: Adapter
    context: Router
    generation: Router
    max_retries: int
    max_local_prefill_length: int | None


class ProxyRequest:
    def __init__(
        self, deployment: Deployment, completion: Completion, task_status: ReplyStatus
    ) -> None:
        self.completion = completion
        self._deployment = deployment
        self._upstream = deployment.upstream
        self._adapter = deployment.adapter
        self._task_status = task_status
        self._failures: dict[str, Unavailable] = {}
        self._generation_probes: dict[str, Probe] = {}
        # This is set once the first event has been sent.
        self._events: trio.MemorySendChannel[bytes] | None = None

    @property
    def is_streaming(self) -> bool:
        return self._events is not None

    async def run(self) -> None:
        """Answer the request. Raises `InferenceError`, unless it has begun to answer."""
        with ExitStack() as self._resources:
            try:
                await self._retry()
            except Refused as refusal:
                self.answer(refusal.reply)
            except InferenceError as error:
                if self._events is None:
                    raise
                await self._events.send(error_event(error))

    def answer(self, reply: Reply) -> None:
        self._task_status.started(reply)

    @asynccontextmanager
    async def context_server(self) -> AsyncIterator[str]:
        """Choose a context server, and count the request against it within the block."""
        router = self._deployment.context
        probes = await self._probe(router)
        url = router.choose(self._candidates(router), probes)
        with router.busy(url, probes):
            yield url

    async def on_generation_server(self, generate: Callable[[str], Awaitable[None]]) -> None:
        """Call `generate` with a server's URL. If that cannot be reached, the KV goes elsewhere."""
        router, probes = self._deployment.generation, self._generation_probes
        while True:
            url = router.choose(self._candidates(router), probes)
            try:
                with router.busy(url, probes):
                    return await generate(url)
            except Unavailable as failure:
                if failure.reached:
                    raise
                self._note(failure)

    async def relay(
        self,
        url: str,
        fields: dict[str, Any],
        headers: Mapping[str, str] | None = None,
        shield: Shield | None = None,
        is_hidden: Callable[[str], bool] | None = None,
    ) -> None:
        """Give the client a server's answer to `fields`. Its first event lowers `shield`.

        `is_hidden` takes an event's data, and says whether the client did not ask for it.
        """
        async with self._upstream.call(url, self.completion.path, fields, headers) as response:
            if self.completion.is_streamed:
                await self._relay_events(url, response, shield, is_hidden)
                return
            body = await response.aread()
        self.answer(Reply(200, body))

    async def _relay_events(
        self,
        url: str,
        response: httpx2.Response,
        shield: Shield | None,
        is_hidden: Callable[[str], bool] | None,
    ) -> None:
        """Pass on whole events, so that an error can follow wherever the server breaks off."""

        async def send(data: str) -> None:
            if is_hidden and is_hidden(data):
                return
            if self._events is None:
                if shield:
                    shield.lower()
                self._events, receiver = trio.open_memory_channel[bytes](0)
                self._resources.enter_context(self._events)
                self._task_status.started(EventStream(200, _read(receiver)))
            await self._events.send(event(data.replace("\n", "\ndata: ").encode()))

        await read_events(url, response, send)

    async def _retry(self) -> None:
        retries = self._deployment.max_retries
        while True:
            try:
                return await self._attempt()
            except Unavailable as failure:
                self._note(failure)
                retries -= failure.reached  # Finding a server unreachable costs no retry.
                if self._events is not None or retries < 0:
                    raise

    async def _attempt(self) -> None:
        router, most = self._deployment.generation, self._deployment.max_local_prefill_length
        self._candidates(router)  # This fails before the prefill if no server could decode.
        is_split = self._adapter.can_split(self.completion)
        probes = self._generation_probes = await self._probe(router, always=most is not None)
        if most is not None and (
            probe := probes.get(router.choose(self._candidates(router), probes))
        ):
            is_split = is_split and probe.prompt_tokens - probe.cached_tokens > most
        if is_split:
            await self._adapter.split(self)
        else:
            await self.on_generation_server(partial(self._adapter.run_whole, self))

    def _note(self, failure: Unavailable) -> None:
        log.warning("%s", failure.message.encode("unicode_escape").decode())
        self._failures[failure.url] = failure

    async def _probe(self, router: Router, *, always: bool = False) -> dict[str, Probe]:
        if always or router.needs_probes:
            return await self._adapter.probe(router.urls, self.completion)
        return {}

    def _candidates(self, router: Router) -> list[str]:
        """Return the servers to choose from, leaving out those that this request could not reach.

        Live ones come first, and among equals those that have not yet failed this request.
        """
        failures = self._failures
        ranks = {
            url: (not self._upstream.alive[url], url in failures)
            for url in router.urls
            if url not in failures or failures[url].reached
        }
        if not ranks:
            reasons = "; ".join(failures[url].message for url in router.urls)
            raise ApiError(f"no {router.name} server is alive: {reasons}", 503)
        best = min(ranks.values())
        return [url for url, rank in ranks.items() if rank == best]


async def _read(receiver: trio.MemoryReceiveChannel[bytes]) -> AsyncGenerator[bytes, None]:
    async for data in receiver:
        yield data
