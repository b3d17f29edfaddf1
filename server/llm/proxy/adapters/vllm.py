"""vLLM with its `NixlConnector`, whose generation server pulls a prompt's KV.

Only a generation server can free the context server's blocks, which it also does for a request that
it aborts or refuses. So the generation request goes out even if the client has left.
"""

import uuid
from functools import partial
from typing import Any

import msgspec

from tercet.server.llm.proxy.adapters.context_reply import bad_reply
from tercet.server.llm.proxy.completion import for_one_token
from tercet.server.llm.proxy.request import Adapter, ProxyRequest
from tercet.server.llm.proxy.shield import open_shield

_PARAMS = "kv_transfer_params"
_FOR_CONTEXT = {"do_remote_decode": True, "do_remote_prefill": False} | dict.fromkeys(
    ("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")
)
_GRACE = 1  # The generation request has this many seconds to arrive, before a hang-up aborts it.


class _Choice(msgspec.Struct):
    finish_reason: str | None = None


class _Reply(msgspec.Struct):
    choices: tuple[_Choice]
    kv_transfer_params: dict[str, Any] | None = None


class VllmAdapter(Adapter):
    own_fields = (_PARAMS,)

    async def split(self, request: ProxyRequest) -> None:
        completion, headers = request.completion, {"X-Request-Id": str(uuid.uuid4())}
        first = for_one_token(completion.fields) | {_PARAMS: _FOR_CONTEXT}
        async with open_shield() as shield:
            async with (
                request.context_server() as url,
                self._upstream.call(url, completion.path, first, headers) as response,
            ):
                shield.raise_for(_GRACE)
                fields = completion.fields | _handoff(url, await response.aread())
            relay = partial(request.relay, fields=fields, headers=headers, shield=shield)
            await request.on_generation_server(relay)


def _handoff(url: str, data: bytes) -> dict[str, Any]:
    """Return the fields that lead a generation server to the KV. Raises `ApiError`."""
    try:
        reply = msgspec.json.decode(data, type=_Reply)
    except (ValueError, RecursionError) as error:
        raise bad_reply(url, f"it is not a completion with one choice: {error}") from None
    if reply.kv_transfer_params:
        return {_PARAMS: reply.kv_transfer_params}
    if reply.choices[0].finish_reason == "length":
        raise bad_reply(url, f"it has no '{_PARAMS}': start the server with --kv-transfer-config")
    return {}  # The server may keep no KV if its one token ended the answer.
