"""Parses `--http-restricted-api` and `--grpc-restricted-protocol`."""

import re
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
        """Parse `APIS:HEADER=VALUE`. A `ValueError` never quotes the value, which is a secret."""
        if not (found := _RULE.fullmatch(text)):
            raise ValueError("expected APIS:HEADER=VALUE, such as trace,logging:admin-key=secret")
        names = found[1].split(",")
        if unknown := set(names) - set(Api):
            raise ValueError(f"unknown API {min(unknown)!r}; they are {', '.join(Api)}")
        return cls(tuple(map(Api, names)), found[2], found[3])
