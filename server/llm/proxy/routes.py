"""Serves OpenAI's routes in the proxy, in front of the context and generation servers."""

import logging
from contextlib import ExitStack, suppress
from typing import Any

import httpx2
import msgspec
import trio

from tercet.scheduler.errors import InferenceError
from tercet.server.http.replies import EventStream, Reply
from tercet.server.llm.proxy.adapters.table import ADAPTERS
from tercet.server.llm.proxy.completion import Completion, parse
from tercet.server.llm.proxy.config import Config
from tercet.server.llm.proxy.request import Deployment, ProxyRequest, ReplyStatus
from tercet.server.llm.proxy.routers import Router
from tercet.server.llm.proxy.upstream import Refused, Unavailable, Upstream
from tercet.server.openai.errors import ApiError
from tercet.server.settings.fields import Settings

log = logging.getLogger("tercet")


class _Models(msgspec.Struct):
    data: list[dict[str, Any]]


class Proxy:
    parse = parse_for_tokenizer = staticmethod(parse)

    def __init__(
        self, config: Config, settings: Settings, client: httpx2.AsyncClient, nursery: trio.Nursery
    ) -> None:
        phases = config.context, config.generation
        self._upstream = Upstream(config.server_keys(), client)
        adapter = ADAPTERS[config.context.engine](config, self._upstream)
        self._routers = Router("context", phases[0]), Router("generation", phases[1])
        self._deployment = Deployment(
            self._upstream,
            adapter,
            *self._routers,
            config.max_retries,
            config.max_local_prefill_length,
        )
        self._nursery = nursery
        self._max_requests = settings.max_requests
        self._live: set[trio.CancelScope] = set()
        # Only as many requests run as the servers have slots. The rest wait here, and hold no KV.
        self._slots = trio.CapacityLimiter(sum(p.batch_size * len(p.urls) for p in phases))

    def watch(self) -> None:
        for url in self._upstream.alive:
            self._nursery.start_soon(self._upstream.watch, url, name=f"watch {url}")

    async def outage(self) -> str | None:
        for router in self._routers:
            if not await self._upstream.any_alive(router.urls):
                return f"no {router.name} server is alive"
        return None

    async def models(self) -> list[dict[str, Any]]:
        reply = await self.forward("/v1/models")
        try:
            return msgspec.json.decode(reply.body, type=_Models).data
        except msgspec.DecodeError:
            raise ApiError(f"a server listed no models, with status {reply.status}", 502) from None

    async def forward(self, path: str, body: object = None) -> Reply:
        """Pass on a request that any server can answer."""
        alive = self._upstream.alive
        for url in sorted(alive, key=lambda url: not alive[url]):
            try:
                with suppress(Unavailable):
                    return Reply(200, await self._upstream.read(url, path, body))
            except Refused as refusal:
                return refusal.reply
        raise ApiError(f"no server is alive to answer {path}", 503)

    async def tokenize(self, request: Completion) -> Reply:
        return await self.forward(request.path, request.fields)

    def metrics(self) -> str:
        up: dict[str, int] = {}
        requests: dict[str, int] = {}
        for router in self._routers:
            for url in router.urls:  # `normal_url` leaves nothing in it to escape.
                labels = f'{{phase="{router.name}",url="{url}"}}'
                up[labels], requests[labels] = int(self._upstream.alive[url]), router.requests[url]
        gauges = [
            ("requests_live", "Requests in the proxy", {"": len(self._live)}),
            ("server_up", "Whether it is alive", up),
            ("server_requests", "Requests open on it", requests),
        ]
        lines = []
        for suffix, description, samples in gauges:
            name = f"tercet_proxy_{suffix}"
            lines += [f"# HELP {name} {description}\n", f"# TYPE {name} gauge\n"]
            lines += [f"{name}{labels} {value}\n" for labels, value in samples.items()]
        return "".join(lines)

    async def complete(self, completion: Completion, lifetime: ExitStack) -> Reply | EventStream:
        for name in self._deployment.adapter.own_fields:
            if completion.fields.get(name) is not None:
                message = f"parameter '{name}' is for the proxy to set, and not its clients"
                raise ApiError(message, param=name, code="unsupported_parameter")
        if len(self._live) >= self._max_requests:
            message = f"the proxy holds at most {self._max_requests} requests (--max-requests)"
            raise ApiError(message, 503)
        self._live.add(scope := trio.CancelScope())
        lifetime.callback(scope.cancel)
        # A stream outlives this call, so the request has a task of its own.
        answer: Reply | EventStream = await self._nursery.start(
            self._run_request, completion, scope
        )
        return answer

    async def _run_request(
        self, completion: Completion, scope: trio.CancelScope, task_status: ReplyStatus
    ) -> None:
        try:
            with scope:
                async with self._slots:
                    await ProxyRequest(self._deployment, completion, task_status).run()
        except InferenceError:
            raise
        except Exception:  # One request's error must not cancel the others.
            log.exception("error on a request")
        finally:
            self._live.remove(scope)
