"""llama.cpp's server, which saves a slot's KV to a file that another server restores.

The proxy deals out each server's slots, so that no request takes one between another's prefill and
its save, or between its restore and its decode. The proxy also deletes the file.

Every request to a server is streamed. While a server answers anyone else, it notices a hang-up only
when it has something to write. So it is also asked to report its progress after each batch of a
prompt. A generation server needs that too, for a request that is not split or whose KV it drops.
"""

import itertools
import logging
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import trio

from tercet.server.llm.proxy.chunks import WholeAnswer
from tercet.server.llm.proxy.completion import Completion, without
from tercet.server.llm.proxy.config import Config
from tercet.server.llm.proxy.request import Adapter, ProxyRequest
from tercet.server.llm.proxy.shield import open_shield
from tercet.server.llm.proxy.upstream import Refused, Upstream, read_events
from tercet.server.openai.errors import ApiError
from tercet.server.openai.replies import json_reply

log = logging.getLogger("tercet")

S = TypeVar("S", bound=msgspec.Struct)
_Usage = tuple[int, dict[str, Any]]  # A choice's index, and its usage.
_PROGRESS = {"return_progress": True}
_SAVE_GRACE = 30  # A save cannot be stopped, and its file can be deleted only once it is written.


class _Props(msgspec.Struct):
    total_slots: Annotated[int, msgspec.Meta(ge=1)]


class _Saved(msgspec.Struct):
    n_saved: int


class _Slots:
    def __init__(self) -> None:
        self._limiter = trio.CapacityLimiter(1)
        self._taken: set[int] = set()

    @asynccontextmanager
    async def take(self, total: int) -> AsyncIterator[int]:
        self._limiter.total_tokens = total
        async with self._limiter:
            self._taken.add(slot := next(n for n in itertools.count() if n not in self._taken))
            try:
                yield slot
            finally:
                self._taken.remove(slot)


class LlamaCppAdapter(Adapter):
    own_fields = ("id_slot",)

    def __init__(self, config: Config, upstream: Upstream) -> None:
        super().__init__(config, upstream)
        assert config.context.slot_save_path is not None
        self._folder = Path(config.context.slot_save_path)
        self._slots = defaultdict[str, _Slots](_Slots)

    def can_split(self, completion: Completion) -> bool:
        return completion.has_one_prompt  # The server copies a slot for each further choice.

    async def split(self, request: ProxyRequest) -> None:
        file = self._folder / f"tercet-{secrets.token_hex(16)}.kv"

        async def generate(url: str) -> None:
            async with self._slot(url) as slot:
                await self._ask(url, f"/slots/{slot}?action=restore", msgspec.Struct, file)
                await _delete(file)
                await self._generate(request, url, slot)

        try:
            async with request.context_server() as url, self._slot(url) as slot:
                await self._prefill(url, slot, request.completion)
                await self._save(url, slot, file)
            await request.on_generation_server(generate)
        finally:
            await _delete(file)

    async def run_whole(self, request: ProxyRequest, url: str) -> None:
        async with self._slot(url) as slot:
            await self._generate(request, url, slot)

    @asynccontextmanager
    async def _slot(self, url: str) -> AsyncIterator[int]:
        # The server is asked each time, since it may have restarted with another number.
        props = await self._ask(url, "/props", _Props)
        async with self._slots[url].take(props.total_slots) as slot:
            yield slot

    async def _prefill(self, url: str, slot: int, completion: Completion) -> None:
        own = {"id_slot": slot, "n_predict": 1}  # `n_predict` wins over `max_tokens`.
        await self._complete(url, completion, without(completion.fields, "n", "n_cmpl") | own)

    async def _save(self, url: str, slot: int, file: Path) -> None:
        async with open_shield() as shield:
            shield.raise_for(_SAVE_GRACE)
            saved = await self._ask(url, f"/slots/{slot}?action=save", _Saved, file)
        if not await trio.Path(file).exists():
            problem = "its --slot-save-path is not the folder that 'slot_save_path' names"
            raise ApiError(f"server {url} saved the KV out of the proxy's reach: {problem}", 502)
        if not saved.n_saved:
            log.warning("server %s cleared a slot before its save: start it with --parallel", url)

    async def _generate(self, request: ProxyRequest, url: str, slot: int) -> None:
        completion = request.completion
        fields = {"cache_prompt": True} | completion.fields | {"id_slot": slot}
        if completion.is_streamed:
            is_hidden = None if fields.get("return_progress") else _is_progress
            await request.relay(url, fields | _PROGRESS, is_hidden=is_hidden)
        else:
            request.answer(json_reply(await self._complete(url, completion, fields)))

    async def _complete(
        self, url: str, completion: Completion, fields: dict[str, Any]
    ) -> dict[str, Any]:
        """Ask for a stream, and return it as a whole answer."""
        whole, usages = WholeAnswer(), list[_Usage]()

        async def add(data: str) -> None:
            if data == "[DONE]" or _is_progress(data):
                return
            chunk = msgspec.json.decode(data, type=dict[str, Any])
            if error := chunk.get("error"):
                raise ApiError(f"server {url} failed: {error['message']}", 502)
            if usage := chunk.get("usage"):
                index = chunk["choices"][0]["index"] if chunk["choices"] else 0
                usages.append((index, usage))
            whole.add(chunk | {"usage": None})

        fields = fields | _PROGRESS | {"stream": True, "stream_options": {"include_usage": True}}
        try:
            async with self._upstream.call(url, completion.path, fields) as response:
                await read_events(url, response, add)
            return whole.finish(completion) | {"usage": _total(usages, completion)}
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ApiError(f"server {url} sent a bad chunk: {error!r}", 502) from None

    async def _ask(self, url: str, path: str, kind: type[S], file: Path | None = None) -> S:
        """Call a route of llama.cpp's own, where a refusal is no fault of the client's."""
        try:
            data = await self._upstream.read(url, path, file and {"filename": file.name})
            return msgspec.json.decode(data, type=kind)
        except Refused as refusal:
            problem = refusal.reply.body[:500].decode(errors="replace")
        except ValueError as error:
            problem = str(error)
        hint = "each server must be llama.cpp's, with the same model and --slot-save-path"
        raise ApiError(f"server {url} failed at {path} ({hint}): {problem}", 502)


def _is_progress(data: str) -> bool:
    """Whether a chunk only reports on the prompt. Inside a JSON string, a quote is escaped."""
    return '"prompt_progress":{' in data


def _total(usages: list[_Usage], completion: Completion) -> dict[str, Any] | None:
    """The server gives each choice a usage of its own. A prompt counts once, as at OpenAI."""
    each = [usage for _, usage in sorted(usages, key=lambda pair: pair[0])]
    if len(each) < 2:
        return each[0] if each else None
    prompts = 1 if completion.has_one_prompt else len(completion.fields["prompt"])
    firsts = each[:: max(1, len(each) // prompts)]
    read = sum(usage["prompt_tokens"] for usage in firsts)
    cached = sum(usage.get("prompt_tokens_details", {}).get("cached_tokens", 0) for usage in firsts)
    written = sum(usage["completion_tokens"] for usage in each)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


async def _delete(file: Path) -> None:
    with trio.CancelScope(shield=True):
        try:
            await trio.Path(file).unlink(missing_ok=True)
        except OSError as error:
            log.error("cannot delete a prompt's KV: %s", error)
