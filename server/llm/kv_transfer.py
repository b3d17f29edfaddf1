"""Moves a prompt's KV blocks from a context server to a generation server."""

import hashlib
import hmac
from collections.abc import AsyncIterator
from contextlib import ExitStack

import httpx2
import msgspec

from tercet.model_repo.backends.llm.checkpoint import Checkpoint
from tercet.model_repo.backends.llm.request import GenerationRequest
from tercet.scheduler.call import Call
from tercet.scheduler.model import Model
from tercet.server.llm import signing
from tercet.server.llm.client import CONNECT_TIMEOUT, LEASES, describe
from tercet.server.llm.leases import Lease, Leases
from tercet.server.openai.errors import ApiError
from tercet.server.openai.requests import DisaggregatedParams
from tercet.server.openai.responses import Piece

_STALL_TIMEOUT = 30


class KvTransfer:
    """Both ends of a transfer. Its methods raise `ApiError`."""

    def __init__(self, checkpoint: Checkpoint, leases: Leases, client: httpx2.AsyncClient) -> None:
        self.leases = leases
        self._fingerprint = checkpoint.fingerprint()
        self._bytes_per_token = checkpoint.architecture.kv_bytes_per_token
        self._client = client

    def offer(
        self, number: int, lease: Lease, origin: str, prompt: list[int], piece: Piece
    ) -> DisaggregatedParams:
        """Offer a lease at `origin`, for a prompt and the piece that has its first token."""
        url = f"{origin}{LEASES}/{number}" if lease.call.cause is None else None
        state = signing.State(
            self._fingerprint,
            _digest(prompt + piece.tokens),
            piece.cached,
            url,
            lease.nonce,
            piece.logprobs,
        )
        sealed = signing.seal(state)
        lease.offer()
        return DisaggregatedParams("context_only", piece.tokens, number, sealed, number)

    def send(self, number: int, authorization: bytes, lifetime: ExitStack) -> AsyncIterator[bytes]:
        """Stream a lease's blocks to a peer. The lease ends when `lifetime` closes."""
        lease = self.leases.get(number)
        if lease is None or not lease.is_on_offer:
            raise ApiError("there is no such lease: it has been used, cancelled or timed out", 404)
        if not hmac.compare_digest(authorization, signing.proof(lease.nonce).encode()):
            raise ApiError("only a peer of this server may fetch KV blocks", 403)
        return _pieces(lifetime.enter_context(lease.transfer()))

    def verify(self, params: DisaggregatedParams, request: GenerationRequest) -> signing.State:
        state = signing.unseal(params.encoded_opaque_state or "")
        first = params.first_gen_tokens or []
        if state.model != self._fingerprint:
            problem = "comes from a context server that runs another model or quantization"
        elif len(first) != 1 or state.tokens != _digest(request.prompt + first):
            problem = "was signed for another prompt, or for other 'first_gen_tokens'"
        elif bool(state.logprobs) != (request.logprobs is not None):
            problem = "was signed for a request with other 'logprobs'"
        else:
            return state
        raise ApiError(f"'encoded_opaque_state' {problem}", param="disaggregated_params")

    async def fetch(self, url: str, nonce: str, tokens: int, model: Model) -> bytes:
        """Download the blocks. They count against the model's budget while they arrive."""
        size = tokens * self._bytes_per_token
        if not model.budget.try_take(size):
            limit = f"{model.budget.limit} bytes (--max-request-bytes)"
            raise ApiError(f"the KV of the requests here would exceed {limit}: try again", 503)
        try:
            return await self._download(url, nonce, size)
        finally:
            model.budget.give_back(size)

    async def _download(self, url: str, nonce: str, size: int) -> bytes:
        headers = {"Authorization": signing.proof(nonce)}
        timeout = httpx2.Timeout(_STALL_TIMEOUT, connect=CONNECT_TIMEOUT)
        try:
            response = await self._client.get(url, headers=headers, timeout=timeout)
        except httpx2.HTTPError as error:
            problem = describe(error)
        else:
            if response.status_code != 200:
                problem = f"status {response.status_code}: {response.text[:300]}"
            elif len(response.content) != size:
                problem = f"{len(response.content)} bytes came, of {size}"
            else:
                return response.content
        raise ApiError(f"cannot fetch KV blocks from {url}: {problem}", 502)


async def _pieces(call: Call) -> AsyncIterator[bytes]:
    """Yield a call's blocks. If it fails, the body ends early, which its reader notices."""
    async for response in call:
        for tensor in response.outputs or ():
            yield bytes(tensor.data)


def _digest(tokens: list[int]) -> str:
    return hashlib.sha256(msgspec.json.encode(tokens)).hexdigest()
