"""Checks the secret header that a restricted API needs, as Triton does."""

import hmac
from collections.abc import Iterable, Mapping

from tercet.server.settings.restricted_apis import Api, Rule


class Access:
    def __init__(self, rules: Iterable[Rule] = (), prefix: str = "") -> None:
        self._needed = {
            api: (prefix + rule.key, rule.value.encode(errors="surrogateescape"))
            for rule in rules
            for api in rule.apis
        }
        self.secrets = frozenset(key.lower().encode() for key, _ in self._needed.values())

    def __or__(self, other: "Access") -> "Access":
        """Combine the rules of two ports. Where both restrict an API, this one's rule holds."""
        both = Access()
        both._needed, both.secrets = other._needed | self._needed, self.secrets | other.secrets
        return both

    def missing(self, api: Api, headers: Mapping[bytes, bytes]) -> str | None:
        """Return the header that the caller lacks, or None if it may use the API."""
        if api not in self._needed:
            return None
        key, value = self._needed[api]
        sent = headers.get(key.lower().encode(), b"").strip()
        return None if hmac.compare_digest(sent, value) else key
