"""Actions that load the HTTP port's own work: its parsers, its encoders and its connections."""

import asyncio
import gzip
import json
from contextlib import asynccontextmanager

from tests.soak import catalog
from tests.soak.ledger import Wrong
from tests.support.http import given

HTTP_MIX = {
    "left_conversion": 0.2,
    "unread_answer": 0.2,
    "control_bomb": 0.2,
    "foreign_page": 0.5,
    "half_close": 0.5,
}
_BOMB = gzip.compress(b"[" + b"[]," * 10_000_000 + b"[]]")


def _post(path, body, *fields):
    head = [f"POST {path} HTTP/1.1", "Host: localhost", f"Content-Length: {len(body)}", *fields]
    return "\r\n".join([*head, "", ""]).encode() + body


class HttpLoads:
    """A part of `Action`."""

    async def left_conversion(self):
        """Leave while a large request is being decompressed or parsed, or its answer encoded."""
        async with self._sent(self._large("Accept-Encoding: gzip")):
            await asyncio.sleep(self.random.uniform(0, 0.5))
        return "left"

    async def unread_answer(self):
        async with self._sent(self._large()):
            await asyncio.sleep(self.random.uniform(1, 8))
        return "left"

    async def control_bomb(self):
        async with self._sent(_post("/v2/logging", _BOMB, "Content-Encoding: gzip")) as (reader, _):
            await _expect(reader, 413)
        return "its own error"

    async def foreign_page(self):
        async with self._sent(_post("/v2/logging", b"{}", "Origin: null")) as (reader, _):
            await _expect(reader, 403)
        return "its own error"

    async def half_close(self):
        probe = b"\r\nGET /v2/health/live HTTP/1.1\r\nHost: localhost\r\n\r\n"
        async with self._sent(probe) as (reader, writer):
            writer.write_eof()
            await _expect(reader, 200)

    def _large(self, *fields):
        count = self.random.randint(1, 4) << 16
        request = {"id": self.name, "inputs": [given("x", [0.1] * count, shape=[1, count])]}
        path = f"/v2/models/{self._model(catalog.UNARY[:5]).name}/infer"
        body = gzip.compress(json.dumps(request).encode(), 1)
        return _post(path, body, "Content-Encoding: gzip", *fields)

    @asynccontextmanager
    async def _sent(self, request):
        port = self.deployment.server.ports["http"]
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            writer.write(request)
            await writer.drain()
            yield reader, writer
        finally:
            writer.transport.abort()


async def _expect(reader, status):
    if not (line := await reader.readline()).startswith(b"HTTP/1.1 %d" % status):
        raise Wrong(f"the answer began {line!r}")
