"""Groups of APIs that need a header with a secret value, as Triton restricts them."""

import hmac
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Self

_RULE = re.compile(r"([^:]+):([\w!#$%&'*+.^`|~-]+)=(.+)", re.ASCII)


class Api(StrEnum):
    HEALTH = "health"
    METADATA = "metadata"
    INFERENCE = "inference"
    SHARED_MEMORY = "shared-memory"
    MODEL_CONFIG = "model-config"
    MODEL_REPOSITORY = "model-repository"
    STATISTICS = "statistics"
    TRACE = "trace"
    LOGGING = "logging"


@dataclass(frozen=True, slots=True)
class Rule:
    apis: tuple[Api, ...]
    key: str
    value: str = field(repr=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises `ValueError`, which never quotes the value."""
        if not (found := _RULE.fullmatch(text)):
            raise ValueError("expected APIS:HEADER=VALUE, such as trace,logging:admin-key=secret")
        names = found[1].split(",")
        if unknown := set(names) - set(Api):
            raise ValueError(f"unknown API {min(unknown)!r}; they are {', '.join(Api)}")
        return cls(tuple(map(Api, names)), found[2], found[3])


class Access:
    def __init__(self, rules: Iterable[Rule] = (), prefix: str = "") -> None:
        self._needed = {
            api: (prefix + rule.key, rule.value.encode(errors="surrogateescape"))
            for rule in rules
            for api in rule.apis
        }
        self.secrets = frozenset(key.lower().encode() for key, _ in self._needed.values())

    def __or__(self, other: "Access") -> "Access":
        """For pages that show both protocols' requests. An API's rule here beats the other's."""
        both = Access()
        both._needed, both.secrets = other._needed | self._needed, self.secrets | other.secrets
        return both

    def missing(self, api: Api, headers: Mapping[bytes, bytes]) -> str | None:
        """The header that the caller should have sent, if it may not use the API."""
        if api not in self._needed:
            return None
        key, value = self._needed[api]
        sent = headers.get(key.lower().encode(), b"").strip()
        return None if hmac.compare_digest(sent, value) else key
