"""Ask Tercet's metrics port whether any request of this run is still alive, or crashed a model."""

import re
from urllib.parse import SplitResult

import msgspec
import trio

from tercet.server.client.answers import Broken, Malformed, Refused
from tercet.server.lab.stress.http import HttpClient
from tercet.server.lab.stress.target import PATIENCE

_ANSWERED = re.compile(
    rb"^(?:tercet_request_outcomes_total|nv_inference_request_failure)\{.*\} (\d+)$", re.MULTILINE
)
_RESTARTS = re.compile(rb'^tercet_instance_restarts_total\{model=(".*"),.*\} (\d+)$', re.MULTILINE)


class Unseen(Exception):
    """The check could not be made."""


class _Request(msgspec.Struct):
    id: str
    model: str
    state: str


class _Tree(msgspec.Struct):
    requests: list[_Request]


def conventional_url(url: SplitResult, offset: int) -> SplitResult | None:
    """Triton's ports for HTTP, gRPC and metrics follow one another. A proxy's need not."""
    if url.port is None or url.port + offset > 65535 or url.path.strip("/"):
        return None
    host = url.netloc.rpartition(":")[0]
    return SplitResult("http", f"{host}:{url.port + offset}", "", "", "")


class Leftovers:
    """Each method raises `Unseen`."""

    def __init__(self, url: SplitResult) -> None:
        self.url = url.geturl()
        self._client = HttpClient(url._replace(path=url.path.removesuffix("/metrics")))

    async def answered(self) -> int:
        """A number that rises with each request, by which to know the right server's port."""
        if not (counts := _ANSWERED.findall(await self._get("/metrics"))):
            raise Unseen(f"{self.url} is not the metrics port of a Tercet server")
        return sum(map(int, counts))

    async def restarts(self, models: frozenset[str]) -> int:
        labels = set(map(msgspec.json.encode, models))  # Prometheus quotes a name as JSON does.
        found = _RESTARTS.findall(await self._get("/metrics"))
        return sum(int(number) for label, number in found if label in labels)

    async def alive(self, prefix: str) -> list[str]:
        """The requests whose ids start so. Other clients' requests are their own affair."""
        try:
            tree = msgspec.json.decode(await self._get("/debug/tree"), type=_Tree)
        except msgspec.DecodeError as error:
            raise Unseen(f"{self.url}/debug/tree: {error}") from None
        return [f"{r.id} ({r.state})" for r in tree.requests if r.id.startswith(prefix)]

    async def _get(self, path: str) -> bytes:
        try:
            with trio.fail_after(PATIENCE):
                return await self._client.get(path)
        except trio.TooSlowError:
            raise Unseen(f"{self.url}: no answer in {PATIENCE} s") from None
        except (Broken, Malformed, Refused) as error:
            raise Unseen(f"{self.url}: {error}") from None
