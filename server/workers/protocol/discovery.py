"""Front ends list themselves in etcd, each under a lease, and workers watch the list.

A change in etcd only ever adds links. Nothing here closes one, so an outage of etcd only delays the
discovery of new front ends. This module uses etcd's JSON gateway, in which bytes are base64 and
64-bit numbers are strings.
"""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import cycle
from typing import Any, TypeVar

import httpx2 as httpx
import msgspec
import trio

from tercet.server.net.addresses import Address
from tercet.server.net.etcd_url import Cluster

log = logging.getLogger("tercet")

LEASE_SECONDS = 10
_RENEWAL = 2
_TIMEOUT = 3
_RETRY = 0.5
_WATCH_RENEWAL = 15  # A broken watch looks like a quiet one, so each is renewed this often.

T = TypeVar("T")


class _Header(msgspec.Struct):
    revision: int


class _Lease(msgspec.Struct):
    ID: int
    TTL: int = 0  # etcd leaves this out once the lease has expired.


class _Renewal(msgspec.Struct):
    result: _Lease


class _Pair(msgspec.Struct):
    key: bytes
    lease: int = 0


class _Listing(msgspec.Struct):
    header: _Header
    kvs: list[_Pair] = []


class _Event(msgspec.Struct):
    kv: _Pair
    type: str = "PUT"


class _Changes(msgspec.Struct):
    events: list[_Event] = []
    canceled: bool = False


class _WatchResponse(msgspec.Struct):
    result: _Changes


class _Etcd:
    def __init__(self, cluster: Cluster) -> None:
        self._tls = cluster.tls
        self._members = cycle(cluster.members)
        self._member = next(self._members)
        self._is_down = False
        self.own_host = ""  # This is this machine's address, as etcd sees it.

    def url(self, method: str) -> str:
        return f"{'http' if self._tls is None else 'https'}://{self._member}/v3/{method}"

    def connect(self) -> httpx.AsyncClient:
        """Read the TLS files again, since they may have been renewed. Raises `OSError`."""
        verify = True if self._tls is None else self._tls.load()
        self.http = httpx.AsyncClient(timeout=_TIMEOUT, trust_env=False, verify=verify)
        return self.http

    async def call(self, method: str, kind: type[T], **request: Any) -> T:
        body = msgspec.json.encode(request)
        async with self.http.stream("POST", self.url(method), content=body) as response:
            self.own_host = response.extensions["network_stream"].get_extra_info("client_addr")[0]
            await response.aread()
        if response.is_error:
            raise httpx.HTTPError(f"status {response.status_code}, {response.text[:200]!r}")
        answer = msgspec.json.decode(response.content, type=kind, strict=False)
        if self._is_down:
            self._is_down = False
            log.info("etcd at %s answers again", self._member)
        return answer

    async def persist(self, work: Callable[[], Awaitable[None]]) -> None:
        """Repeat `work` forever. After a failure, use the cluster's next member."""
        while True:
            try:
                async with self.connect():
                    await work()
            except (httpx.HTTPError, msgspec.MsgspecError, OSError) as error:
                if not self._is_down:
                    self._is_down = True
                    reason = _reason(error)
                    if self._tls and isinstance(error, httpx.ReadError | httpx.WriteError):
                        reason += ", perhaps because it refuses the client certificate"
                    log.warning("etcd at %s: %s; links stay up meanwhile", self._member, reason)
                self._member = next(self._members)
                await trio.sleep(_RETRY)


def _reason(error: Exception) -> str:
    """Describe a failure. httpx wraps a TLS failure in errors that have no message."""
    cause = error.__cause__ or error.__context__
    if not str(error) and isinstance(cause, Exception):
        return _reason(cause)
    is_broken = isinstance(error, trio.BrokenResourceError)
    return str(error) or ("the connection broke" if is_broken else type(error).__name__)


async def advertise(cluster: Cluster, host: str | None, port: int) -> None:
    """List this front end until cancelled. With no `host`, list the address that etcd sees."""
    etcd, lease = _Etcd(cluster), 0

    async def hold_a_lease() -> None:
        nonlocal lease
        lease = (await etcd.call("lease/grant", _Lease, TTL=LEASE_SECONDS)).ID
        key = f"{cluster.prefix}{Address(host or etcd.own_host, port)}".encode()
        is_listed = False
        while (await etcd.call("lease/keepalive", _Renewal, ID=lease)).result.TTL > 0:
            if not is_listed:
                await etcd.call("kv/put", dict, key=key, lease=lease)
                log.info("listed in etcd as %s", key.decode())
            await trio.sleep(_RENEWAL)
            # The key may be deleted while its lease lives. Any lease on it will do, or two front
            # ends that advertise one address would keep overwriting each other.
            listing = await etcd.call("kv/range", _Listing, key=key)
            is_listed = any(pair.lease for pair in listing.kvs)

    try:
        await etcd.persist(hold_a_lease)
    finally:
        with trio.move_on_after(1, shield=True), suppress(httpx.HTTPError, OSError, ValueError):
            async with etcd.connect():
                await etcd.call("lease/revoke", dict, ID=lease)


async def follow(cluster: Cluster, on_change: Callable[[set[Address]], None]) -> None:
    """Call back with all the front ends that are listed, now and whenever that changes."""
    etcd, prefix = _Etcd(cluster), cluster.prefix.encode()
    span = {"key": prefix, "range_end": prefix[:-1] + bytes([prefix[-1] + 1])}

    async def list_and_watch() -> None:
        listing = await etcd.call("kv/range", _Listing, **span)
        keys = {pair.key for pair in listing.kvs}
        on_change(_addresses(keys, prefix))
        watch = {"create_request": span | {"start_revision": listing.header.revision + 1}}
        body, url = msgspec.json.encode(watch), etcd.url("watch")
        with trio.move_on_after(_WATCH_RENEWAL) as watching:
            async with etcd.http.stream("POST", url, content=body, timeout=None) as response:
                # Only a cancel leaves this loop, since a `break` would abandon httpx's generators.
                async for line in response.aiter_lines():
                    if _apply(line, keys):
                        on_change(_addresses(keys, prefix))
                    else:
                        watching.cancel()
        await trio.sleep(_RETRY)

    await etcd.persist(list_and_watch)


def _apply(line: str, keys: set[bytes]) -> bool:
    """Apply one line of a watch to `keys`. Return whether the watch continues."""
    try:
        changes = msgspec.json.decode(line, type=_WatchResponse, strict=False).result
    except msgspec.MsgspecError:  # etcd sent an error, as it does when it stops.
        return False
    for event in changes.events:
        (keys.discard if event.type == "DELETE" else keys.add)(event.kv.key)
    return not changes.canceled


def _addresses(keys: set[bytes], prefix: bytes) -> set[Address]:
    addresses = set()
    for key in keys:
        with suppress(ValueError):  # Another program may have put a key here.
            addresses.add(Address.parse(key.removeprefix(prefix).decode()))
    return addresses
