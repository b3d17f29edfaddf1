"""Reads Tercet's metrics port, to find requests that are still live and models that crashed."""

import re
from urllib.parse import SplitResult

import msgspec
import trio

from tercet.server.client.answers import Broken, Malformed, Refused
from tercet.server.lab.stress.http import HttpClient
from tercet.server.lab.stress.target import METADATA_TIMEOUT

_ANSWERED = re.compile(
    rb"^(?:tercet_request_outcomes_total|nv_inference_request_failure)\{.*\} (\d+)$", re.MULTILINE
)
_RESTARTS = re.compile(rb'^tercet_instance_restarts_total\{model=(".*"),.*\} (\d+)$', re.MULTILINE)


class MetricsUnavailable(Exception):
    """The metrics port cannot be read, so the check cannot be made."""


class _Request(msgspec.Struct):
    id: str
    model: str
    state: str


class _Tree(msgspec.Struct):
    requests: list[_Request]


def conventional_url(url: SplitResult, offset: int) -> SplitResult | None:
    """Guess the metrics URL, since Triton's ports follow one another. A proxy's need not."""
    if url.port is None or url.port + offset > 65535 or url.path.strip("/"):
        return None
    host = url.netloc.rpartition(":")[0]
    return SplitResult("http", f"{host}:{url.port + offset}", "", "", "")


class MetricsClient:
    """A client of the metrics port. Each method raises `MetricsUnavailable`."""

    def __init__(self, url: SplitResult) -> None:
        self.url = url.geturl()
        self._client = HttpClient(url._replace(path=url.path.removesuffix("/metrics")))

    async def answered(self) -> int:
        """Count the server's answers, to check that this is the tested server's port."""
        if not (counts := _ANSWERED.findall(await self._get("/metrics"))):
            raise MetricsUnavailable(f"{self.url} is not the metrics port of a Tercet server")
        return sum(map(int, counts))

    async def restarts(self, models: frozenset[str]) -> int:
        labels = set(map(msgspec.json.encode, models))  # Prometheus quotes a name as JSON does.
        found = _RESTARTS.findall(await self._get("/metrics"))
        return sum(int(number) for label, number in found if label in labels)

    async def alive(self, prefix: str) -> list[str]:
        """List the live requests whose ids have this prefix, and so are this run's."""
        try:
            tree = msgspec.json.decode(await self._get("/debug/tree"), type=_Tree)
        except msgspec.DecodeError as error:
            raise MetricsUnavailable(f"{self.url}/debug/tree: {error}") from None
        return [f"{r.id} ({r.state})" for r in tree.requests if r.id.startswith(prefix)]

    async def _get(self, path: str) -> bytes:
        try:
            with trio.fail_after(METADATA_TIMEOUT):
                return await self._client.get(path)
        except trio.TooSlowError:
            raise MetricsUnavailable(f"{self.url}: no answer in {METADATA_TIMEOUT} s") from None
        except (Broken, Malformed, Refused) as error:
            raise MetricsUnavailable(f"{self.url}: {error}") from None
