"""Chooses which server of a phase gets a request. It does no I/O."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import msgspec

from tercet.server.llm.proxy.config import PhaseConfig


class Probe(msgspec.Struct, frozen=True):
    """What one server says of a prompt."""

    prompt_tokens: int
    cached_tokens: int


class Router:
    def __init__(self, name: str, config: PhaseConfig) -> None:
        self.name = name
        self.urls = config.urls
        self.requests = Counter[str]()
        self._tokens = Counter[str]()
        self._config = config
        self._by_last_use = list(config.urls)  # The least recently used server wins a tie.

    @property
    def needs_probes(self) -> bool:
        router = self._config.router
        return len(self.urls) > 1 and (router.type == "kv_cache_aware" or router.use_tokens)

    def choose(self, candidates: Collection[str], probes: Mapping[str, Probe]) -> str:
        router = self._config.router

        def cost(url: str) -> float:
            if router.type == "round_robin":
                return 0
            if router.type == "load_balancing":
                return (self._tokens if router.use_tokens else self.requests)[url]
            probe = probes.get(url)
            matched = probe.cached_tokens / max(1, probe.prompt_tokens) if probe else 0
            return self.requests[url] / self._config.batch_size - matched

        return min((url for url in self._by_last_use if url in candidates), key=cost)

    @contextmanager
    def busy(self, url: str, probes: Mapping[str, Probe]) -> Iterator[None]:
        """Count a request against the server that was chosen for it."""
        tokens = max((probe.prompt_tokens for probe in probes.values()), default=1)
        self._by_last_use.remove(url)
        self._by_last_use.append(url)
        self.requests[url] += 1
        self._tokens[url] += tokens
        try:
            yield
        finally:
            self.requests[url] -= 1
            self._tokens[url] -= tokens
