"""What a native model can learn about the call that it is serving."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Context:
    """Passed to a parameter of `infer` that is annotated with this class."""

    parameters: Mapping[str, bool | int | float | str]
    """The request's parameters. Requests share a call only if theirs are equal."""

    request_ids: tuple[str, ...]
    """One for each request in the call; empty text where the client gave none."""

    config: Mapping[str, Any]
    """The model's config, as `/v2/models/NAME/config` gives it."""
