"""`tercet llm`, whose context server holds a prompt's KV under a lease.

The proxy chooses the lease's number, so it can cancel the lease even if it never saw the reply.
"""

from contextlib import suppress
from functools import partial

import msgspec
import trio

from tercet.server.llm.client import LEASES, PROBE
from tercet.server.llm.proxy.adapters.context_reply import (
    PARAMS,
    PROMPT_FIELDS,
    ContextReply,
    check_reply,
    for_context,
    new_request_id,
)
from tercet.server.llm.proxy.completion import Completion
from tercet.server.llm.proxy.request import Adapter, ProxyRequest
from tercet.server.llm.proxy.routers import Probe
from tercet.server.llm.proxy.upstream import Refused
from tercet.server.openai.errors import ApiError

_SIDE_CALL_TIMEOUT = 2  # The proxy waits this many seconds for a probe or a lease's cancel.


class TercetAdapter(Adapter):
    own_fields = (PARAMS, *PROMPT_FIELDS)

    async def split(self, request: ProxyRequest) -> None:
        completion, number, url = request.completion, new_request_id(), None
        try:
            async with request.context_server() as url:
                fields = for_context(completion, number)
                data = await self._upstream.read(url, completion.path, fields)
            reply = check_reply(url, data, completion)
            if _holds_no_lease(reply):
                return request.answer(reply.for_client())
            fields = reply.for_generation()
            await request.on_generation_server(partial(request.relay, fields=fields))
        except BaseException:
            # Once it streams, the generation server has used the lease.
            if url is not None and not request.is_streaming:
                await self._cancel_lease(url, number)
            raise

    async def probe(self, urls: list[str], completion: Completion) -> dict[str, Probe]:
        """Ask each live server how much of the prompt it has cached. A slow one is left out."""
        probes = {}

        async def probe_one(url: str) -> None:
            with suppress(ApiError, Refused, msgspec.DecodeError):
                data = await self._upstream.read(url, PROBE + completion.path, completion.fields)
                probes[url] = msgspec.json.decode(data, type=Probe)

        with trio.move_on_after(_SIDE_CALL_TIMEOUT):
            async with trio.open_nursery() as nursery:
                for url in urls:
                    if self._upstream.alive[url]:
                        nursery.start_soon(probe_one, url)
        return probes

    async def _cancel_lease(self, url: str, number: int) -> None:
        """Cancel a lease, even from a cancelled task. If this fails, the lease times out."""
        with trio.move_on_after(_SIDE_CALL_TIMEOUT, shield=True), suppress(ApiError, Refused):
            async with self._upstream.call(url, f"{LEASES}/{number}", method="DELETE"):
                pass


def _holds_no_lease(reply: ContextReply) -> bool:
    """The server holds nothing for an answer that was to have only one token."""
    fields = reply.completion.fields
    most = fields.get("max_completion_tokens") or fields.get("max_tokens")
    return reply.has_ended or (reply.reason == "length" and most == 1)
