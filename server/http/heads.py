"""The heads of the fast path's requests and replies. Most clients send the same one each time."""

import re
from functools import lru_cache
from http import HTTPStatus

import httptools
import msgspec

from tercet.server.http.bodies import MAX_HEAD_LINES
from tercet.server.http.browsers import is_browser
from tercet.server.http.replies import Headers, Reply

_INFER = re.compile(rb"/v2/models/([\w.+@=:,~-]+)(?:/versions/(\d{1,18}))?/(infer|generate)")
PROBES = (b"/v2/health/live", b"/v2/health/ready")
USUAL_HEAD = 1024  # A head of up to this size is remembered.
_NOT_SIMPLE = frozenset([b"expect", b"transfer-encoding", b"upgrade"])


class _Parsed:
    """What httptools finds in a request's head."""

    def __init__(self) -> None:
        self.url = b""
        self.fields: list[tuple[bytes, bytes]] = []

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self.fields.append((name, value))


class Head(msgspec.Struct, frozen=True):
    """The head of a request that the fast path takes."""

    text: bytes
    headers: Headers
    close: bool
    action: str  # It is "infer", "generate", "live" or "ready".
    model: str = ""  # A probe has none.
    version: int | None = None
    length: int = 0


def match_inference(url: bytes, headers: Headers) -> re.Match[bytes] | None:
    """Match the model, version and action of an HTTP/1.1 POST, if the fast path takes it."""
    if b"content-length" in headers and _NOT_SIMPLE.isdisjoint(headers) and not is_browser(headers):
        return _INFER.fullmatch(url)
    return None


def head_of(reply: Reply, close: bool) -> bytes:
    length = reply.size if reply.rest else len(reply.body)
    return b"%b%d\r\n\r\n" % (_head_before_length(reply.status, reply.headers, close), length)


@lru_cache(256)
def _head_before_length(status: int, headers: tuple[tuple[str, str], ...], close: bool) -> bytes:
    fields = "".join([f"{name}: {value}\r\n" for name, value in headers])
    last = "Connection: close\r\n" if close else ""
    return (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{fields}{last}Content-Length: ".encode()
    )


def parse_head(data: bytes) -> Head | None:
    """Return None for a request that is left to Hypercorn."""
    if data.count(b"\n") > MAX_HEAD_LINES:
        return None
    parsed = _Parsed()
    parser = httptools.HttpRequestParser(parsed)
    try:
        parser.feed_data(data)
    except (httptools.HttpParserError, httptools.HttpParserUpgrade):
        return None
    # httptools lets spare spaces and bare line feeds pass. Those are for Hypercorn to judge.
    method = parser.get_method()
    if (
        not data.startswith(b"%b %b HTTP/1.1\r\n" % (method, parsed.url))
        or data[-4:] != b"\r\n\r\n"
    ):
        return None
    if sum(name.lower() == b"host" for name, _ in parsed.fields) != 1:
        return None  # Hypercorn refuses it, as RFC 9112 asks.
    headers = Headers(parsed.fields)
    close = b"close" in headers.get(b"connection", b"").lower()
    if method == b"POST" and (match := match_inference(parsed.url, headers)):
        version = None if match[2] is None else int(match[2])
        length = int(headers[b"content-length"])
        return Head(data, headers, close, match[3].decode(), match[1].decode(), version, length)
    simple = b"content-length" not in headers and _NOT_SIMPLE.isdisjoint(headers)
    if method == b"GET" and simple and parsed.url in PROBES and not is_browser(headers):
        return Head(data, headers, close, parsed.url.decode().rpartition("/")[2])
    return None


parse_usual_head = lru_cache(256)(parse_head)
