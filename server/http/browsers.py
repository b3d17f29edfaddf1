"""Which web pages may use a port. Clients that are not browsers are never refused here.

A browser sends requests for any page that its user opens, and from inside the user's network. So a
request from another origin is refused. So is one that names a foreign host on a loopback port: the
page's own name was made to resolve to this machine, and the browser sees no other origin in that.
"""

import ipaddress
import re
from collections.abc import Sequence

from tercet.server.http.replies import Headers, HttpError

Fields = list[tuple[bytes, bytes]]

# Over clear text, a page's GET of its own origin has no other mark. PowerShell says "Mozilla" too.
_ENGINE = re.compile(rb"Mozilla/.*(?:AppleWebKit/|Gecko/|Trident/)")
_PORT = re.compile(rb":\d*\Z")


def is_browser(headers: Headers) -> bool:
    return (
        b"origin" in headers
        or b"sec-fetch-site" in headers
        or _ENGINE.match(headers.get(b"user-agent", b"")) is not None
    )


class BrowserPolicy:
    def __init__(self, origins: Sequence[str], address: str, *, is_loopback: bool) -> None:
        """`origins` are those of `--cors-origin`, and `address` is what the port is bound to."""
        self._origins = {origin.encode() for origin in origins}
        self._is_loopback = is_loopback
        self._hosts = {b"localhost", address.lower().encode()}
        self._hosts |= {_PORT.sub(b"", origin.partition(b"://")[2]) for origin in self._origins}

    def admit(self, method: str, headers: Headers) -> Fields:
        """Return the fields to add to the response, or raise `HttpError` to refuse the request."""
        if not is_browser(headers):
            return []
        host, origin = headers.get(b"host", b"").lower(), headers.get(b"origin")
        if self._is_loopback and not self._is_own(_PORT.sub(b"", host)):
            raise _refusal(f"for the host {host.decode('latin-1')!r} on a loopback port")
        if origin is not None and (origin in self._origins or b"*" in self._origins):
            return [
                (b"access-control-allow-origin", origin),
                (b"access-control-expose-headers", b"*"),
                (b"vary", b"Origin"),
            ]
        # The browser's own word comes first, since a proxy may have rewritten the host.
        site = headers.get(b"sec-fetch-site")
        if origin is not None:
            is_same = site == b"same-origin" if site else origin.partition(b"://")[2] == host
            if not is_same:
                raise _refusal(f"from the origin {origin.decode('latin-1')!r}")
        elif site in (b"same-site", b"cross-site"):
            is_link = method == "GET" and headers.get(b"sec-fetch-dest") == b"document"
            if not is_link:
                raise _refusal("from another origin")
        return []

    def _is_own(self, host: bytes) -> bool:
        """Only a name can be made to resolve elsewhere, so any address is the server's own."""
        try:
            ipaddress.ip_address(host.strip(b"[]").decode())
        except ValueError:
            return host in self._hosts or host.endswith(b".localhost")
        return True


def preflight(method: str, headers: Headers) -> Fields | None:
    """Return the answer's fields if a browser is asking whether it may send a request."""
    if method != "OPTIONS" or b"access-control-request-method" not in headers:
        return None
    return [
        (b"access-control-allow-methods", b"GET, POST, DELETE"),
        (b"access-control-allow-headers", headers.get(b"access-control-request-headers", b"*")),
        (b"access-control-allow-private-network", b"true"),
        (b"access-control-max-age", b"600"),
    ]


def _refusal(what: str) -> HttpError:
    return HttpError(
        f"a browser's request {what} is refused: --cors-origin=ORIGIN admits a page", 403
    )
