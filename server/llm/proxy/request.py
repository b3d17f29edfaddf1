"""Runs one request through the proxy: on a context server, and then on a generation server.

Whatever ends it early closes its connections, which cancels the work on those servers. Between the
phases there is no connection to close, so the lease is cancelled by its number, which the proxy
chose and therefore knows even if it never saw the reply.
"""

import logging
import secrets
from collections.abc import AsyncGenerator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import httpx2
import trio

from tercet.scheduler.errors import InferenceError
from tercet.server.http.replies import EventStream, Reply
from tercet.server.llm.proxy.context_reply import check_reply
from tercet.server.llm.proxy.routers import Probe, Router
from tercet.server.llm.proxy.upstream import Refused, Unavailable, Upstream
from tercet.server.openai.errors import ApiError
from tercet.server.openai.replies import DONE, error_event, event
from tercet.server.openai.requests import CompletionRequest

log = logging.getLogger("tercet")

ReplyStatus = trio.TaskStatus[Reply | EventStream]


@dataclass(frozen=True, slots=True)
class Deployment:
    upstream: Upstream
    context: Router
    generation: Router
    max_retries: int
    max_local_prefill_length: int | None


class ProxyRequest:
    def __init__(
        self, deployment: Deployment, completion: CompletionRequest, task_status: ReplyStatus
    ) -> None:
        self._deployment = deployment
        self._upstream = deployment.upstream
        self._completion = completion
        self._task_status = task_status
        self._failures: dict[str, Unavailable] = {}
        # This is set once the first event has been sent.
        self._events: trio.MemorySendChannel[bytes] | None = None

    async def run(self) -> None:
        """Answer the request. Raises `InferenceError`, unless it has begun to answer."""
        with ExitStack() as self._resources:
            try:
                await self._retry()
            except Refused as refusal:
                self._task_status.started(refusal.reply)
            except InferenceError as error:
                if self._events is None:
                    raise
                await self._events.send(error_event(error))

    async def _retry(self) -> None:
        retries = self._deployment.max_retries
        while True:
            try:
                return await self._attempt()
            except Unavailable as failure:
                log.warning("%s", failure.message.encode("unicode_escape").decode())
                retries -= failure.reached  # Finding a server unreachable costs no retry.
                if self._events is not None or retries < 0:
                    raise
                self._failures[failure.url] = failure

    async def _attempt(self) -> None:
        deployment, completion = self._deployment, self._completion
        most = deployment.max_local_prefill_length
        # This fails before the prefill if no server could decode.
        self._candidates(deployment.generation)
        probes = await self._probe(deployment.generation, always=most is not None)
        if most is not None:
            url = deployment.generation.choose(self._candidates(deployment.generation), probes)
            if (probe := probes.get(url)) and probe.prompt_tokens - probe.cached_tokens <= most:
                return await self._generate(url, completion.fields, probes)

        context_probes = await self._probe(deployment.context)
        url = deployment.context.choose(self._candidates(deployment.context), context_probes)
        number = secrets.randbits(63)
        fields = _for_context(completion, number)
        try:
            with deployment.context.busy(url, context_probes):
                async with self._upstream.call(url, completion.path, fields) as response:
                    reply = check_reply(url, await response.aread(), completion)
            if reply.is_complete:
                return self._task_status.started(reply.for_client())
            chosen = deployment.generation.choose(self._candidates(deployment.generation), probes)
            await self._generate(chosen, reply.for_generation(), probes)
        except BaseException:
            if self._events is None:  # Otherwise the generation server has used the lease.
                await self._upstream.cancel_lease(url, number)
            raise

    async def _generate(self, url: str, fields: dict[str, Any], probes: dict[str, Probe]) -> None:
        with self._deployment.generation.busy(url, probes):
            async with self._upstream.call(url, self._completion.path, fields) as response:
                if self._completion.options.stream:
                    await self._relay(url, response)
                    return
                body = await response.aread()
        self._task_status.started(Reply(200, body))

    async def _relay(self, url: str, response: httpx2.Response) -> None:
        """Pass on whole events, so that an error can follow wherever the server breaks off."""
        last = b""
        source = aiter(httpx2.EventSource(response))
        try:
            async for item in source:
                last = event(item.data.replace("\n", "\ndata: ").encode())
                if self._events is None:
                    self._events, receiver = trio.open_memory_channel[bytes](0)
                    self._resources.enter_context(self._events)
                    self._task_status.started(EventStream(200, _read(receiver)))
                await self._events.send(last)
        finally:
            # `aclose` would leave httpx2's inner generators open. A cancelled read unwinds all.
            with trio.move_on_after(0):
                async for _ in source:
                    pass
        if last != DONE and not last.startswith(b'data: {"error"'):
            raise Unavailable(url, "ended its stream early")

    async def _probe(self, router: Router, *, always: bool = False) -> dict[str, Probe]:
        if always or router.needs_probes:
            return await self._upstream.probe(router.urls, self._completion)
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


def _for_context(completion: CompletionRequest, lease: int) -> dict[str, Any]:
    fields = {name: value for name, value in completion.fields.items() if name != "stream_options"}
    params = {"request_type": "context_only", "disagg_request_id": lease}
    return fields | {"stream": False, "disaggregated_params": params}


async def _read(receiver: trio.MemoryReceiveChannel[bytes]) -> AsyncGenerator[bytes, None]:
    async for data in receiver:
        yield data
