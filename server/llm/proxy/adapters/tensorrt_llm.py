"""TensorRT-LLM, whose context server holds a prompt's KV until a generation server collects it.

So once the context server has replied, the generation request goes out even if the client has left.
"""

import hmac
import json
from contextlib import suppress
from typing import Any

import trio

from tercet.server.llm.proxy.adapters.context_reply import (
    PARAMS,
    PROMPT_FIELDS,
    check_reply,
    for_context,
    new_request_id,
)
from tercet.server.llm.proxy.completion import for_one_token
from tercet.server.llm.proxy.request import Adapter, ProxyRequest
from tercet.server.llm.proxy.shield import open_shield
from tercet.server.llm.proxy.upstream import Refused
from tercet.server.openai.errors import ApiError

# A stream's first event shows that the KV has moved. A whole answer gives no such sign, so all of
# its time may be spent decoding for a client who has left.
_STREAM_GRACE = 30
_GRACE = 2


class TensorRtLlmAdapter(Adapter):
    own_fields = (PARAMS, *PROMPT_FIELDS)

    async def split(self, request: ProxyRequest) -> None:
        completion = request.completion
        async with open_shield() as shield:
            first = for_context(completion, new_request_id())
            async with (
                request.context_server() as url,
                self._upstream.call(url, completion.path, first) as response,
            ):
                shield.raise_for(_STREAM_GRACE if completion.is_streamed else _GRACE)
                reply = check_reply(url, await response.aread(), completion)
            if reply.has_ended:
                request.answer(reply.for_client())
                return
            fields, headers = reply.for_generation(), self._signature(reply.params)

            async def generate(url: str) -> None:
                try:
                    await request.relay(url, fields, headers, shield)
                except Refused:  # A plainer request can still collect the KV.
                    with trio.move_on_after(_GRACE, shield=True), suppress(ApiError, Refused):
                        plain = for_one_token(fields)
                        await self._upstream.read(url, completion.path, plain, headers)
                    raise

            await request.on_generation_server(generate)

    def _signature(self, params: dict[str, Any]) -> dict[str, str]:
        """Sign the params that name a peer, as servers with `internal_request_auth_key` demand."""
        if not (key := self._config.generation.internal_request_auth_key):
            return {}
        signed = {name: params.get(name) for name in ("encoded_opaque_state", "ctx_info_endpoint")}
        if (salt := params.get("multimodal_cache_salt")) is not None:
            signed["multimodal_cache_salt"] = salt
        text = json.dumps(signed, sort_keys=True, separators=(",", ":"))
        digest = hmac.digest(key.encode(), text.encode(), "sha256")
        return {"x-trtllm-disagg-auth": f"sha256={digest.hex()}"}
