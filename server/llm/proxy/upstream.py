"""Calls the servers behind the proxy, and checks their health."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager

import httpx2
import msgspec
import trio

from tercet.server.http.replies import JSON, Reply
from tercet.server.llm.client import describe
from tercet.server.openai.api_key import KEY_HEADER
from tercet.server.openai.errors import ApiError

log = logging.getLogger("tercet")

FROZEN_AFTER = 10  # A server that leaves a health check open this long is dead, sockets or not.
_CHECK_PERIOD = 1
_MAX_EVENT_SIZE = 64 << 20  # One event may have the logprobs of a whole prompt.
_RETRIED = (502, 503)


class Unavailable(ApiError):
    """Another server, or another try, might do better."""

    def __init__(self, url: str, problem: str, status: int = 502, *, reached: bool = True) -> None:
        super().__init__(f"server {url} {problem}", status)
        self.url = url
        self.reached = reached


class Refused(Exception):
    """A server's own 4xx, for the client to see as it is."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply


class Upstream:
    def __init__(self, keys: Mapping[str, str | None], client: httpx2.AsyncClient) -> None:
        """`keys` has each server's URL, and its API key if it needs one."""
        self.alive = dict.fromkeys(keys, True)
        self._credentials = {
            url: {KEY_HEADER: f"Bearer {key}"} if key else {} for url, key in keys.items()
        }
        self._client = client
        self._calls: dict[str, set[trio.CancelScope]] = {url: set() for url in self.alive}

    @asynccontextmanager
    async def call(
        self,
        url: str,
        path: str,
        body: object = None,
        headers: Mapping[str, str] | None = None,
        *,
        method: str = "GET",
    ) -> AsyncIterator[httpx2.Response]:
        """Yield an unread reply of status 200, or raise `ApiError` or `Refused`. Exit hangs up."""
        method, content = (method, None) if body is None else ("POST", msgspec.json.encode(body))
        headers = {**dict(JSON), **self._credentials[url], **(headers or {})}
        self._calls[url].add(scope := trio.CancelScope())
        try:
            with scope:
                async with self._client.stream(
                    method, url + path, content=content, headers=headers
                ) as response:
                    if response.status_code != 200:
                        await response.aread()
                        raise _failure(url, response)
                    yield response
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            self._note(url, describe(error))
            problem = f"cannot be reached: {describe(error)}"
            raise Unavailable(url, problem, reached=False) from None
        except httpx2.HTTPError as error:
            raise Unavailable(url, f"broke off: {describe(error)}") from None
        finally:
            self._calls[url].remove(scope)
        if scope.cancelled_caught:
            raise Unavailable(url, f"has answered nothing for {FROZEN_AFTER} seconds")

    async def read(
        self, url: str, path: str, body: object = None, headers: Mapping[str, str] | None = None
    ) -> bytes:
        async with self.call(url, path, body, headers) as response:
            return await response.aread()

    async def any_alive(self, urls: Iterable[str]) -> bool:
        """Check the servers' health now, and return as soon as one is alive."""
        found = trio.Event()

        async def check(url: str) -> None:
            if await self._check(url):
                found.set()
                nursery.cancel_scope.cancel()

        with trio.move_on_after(FROZEN_AFTER / 2):
            async with trio.open_nursery() as nursery:
                for url in urls:
                    nursery.start_soon(check, url)
        return found.is_set()

    async def watch(self, url: str) -> None:
        while True:
            with trio.move_on_after(FROZEN_AFTER) as timeout:
                await self._check(url)
            # Only silence ends a server's calls. One that refuses may be draining, and finish them.
            if timeout.cancelled_caught:
                self._note(url, f"no answer for {FROZEN_AFTER} seconds")
                for scope in self._calls[url]:
                    scope.cancel()
            await trio.sleep(_CHECK_PERIOD)

    async def _check(self, url: str) -> bool:
        try:
            headers = self._credentials[url]
            response = await self._client.get(f"{url}/health", headers=headers, timeout=None)
            status = response.status_code
            self._note(url, None if status == 200 else f"/health gives {status}")
        except httpx2.HTTPError as error:
            self._note(url, describe(error))
        return self.alive[url]

    def _note(self, url: str, problem: str | None) -> None:
        if problem and self.alive[url]:
            log.warning("server %s is down: %s", url, problem)
        elif not problem and not self.alive[url]:
            log.info("server %s is up", url)
        self.alive[url] = not problem


async def read_events(
    url: str, response: httpx2.Response, take: Callable[[str], Awaitable[None]]
) -> None:
    """Give `take` the data of each event. Raises `Unavailable` if the stream stops short."""
    last = ""
    source = aiter(httpx2.EventSource(response, _MAX_EVENT_SIZE))
    try:
        async for item in source:
            await take(last := item.data)
    finally:
        # `aclose` would leave httpx2's inner generators open. A cancelled read unwinds all.
        with trio.move_on_after(0):
            async for _ in source:
                pass
    if last != "[DONE]" and not last.startswith('{"error"'):
        raise Unavailable(url, "ended its stream early")


class _Detail(msgspec.Struct):
    message: str


class _Error(msgspec.Struct):
    error: _Detail


def _failure(url: str, response: httpx2.Response) -> Exception:
    status = response.status_code
    if status == 401:  # The client's key was right, and the server's words might quote the proxy's.
        return ApiError(f"server {url} wants another API key: set 'server_api_key'", 502)
    if 400 <= status < 500:
        kind = response.headers.get("content-type", "application/json")
        return Refused(Reply(status, response.content, (("Content-Type", kind),)))
    try:
        detail = msgspec.json.decode(response.content, type=_Error).error.message
    except ValueError:
        detail = response.text[:500]
    if status in _RETRIED:
        return Unavailable(url, f"answered {status}: {detail}", status)
    return ApiError(f"server {url} answered {status}: {detail}", 502)
