"""A client's request, of which the proxy reads only what it needs to split it."""

from dataclasses import dataclass
from typing import Any

import msgspec

from tercet.server.openai.requests import CHAT, convert_fields, decode_fields


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _Needed(msgspec.Struct):
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


@dataclass(frozen=True, slots=True)
class Completion:
    path: str
    fields: dict[str, Any]  # These are as the client sent them. The servers judge them.
    is_streamed: bool
    wants_usage: bool
    wants_usage_throughout: bool = False

    @property
    def is_chat(self) -> bool:
        return self.path == CHAT

    @property
    def has_one_prompt(self) -> bool:
        prompt = self.fields.get("prompt")
        return not isinstance(prompt, list) or len(prompt) < 2 or isinstance(prompt[0], int)

    @property
    def has_one_choice(self) -> bool:
        counts = self.fields.get("n"), self.fields.get("best_of")
        return self.has_one_prompt and all(count in (None, 1) for count in counts)

    @property
    def scores_prompt(self) -> bool:
        """Whether the answer tells of the prompt's tokens, as only a server that reads them can."""
        return bool(self.fields.get("echo")) or self.fields.get("prompt_logprobs") is not None

    def unstreamed(self) -> dict[str, Any]:
        return without(self.fields, "stream_options") | {"stream": False}


def parse(path: str, data: bytes) -> Completion:
    """Parse the body that was posted to `path`. Raises `ApiError`."""
    fields = decode_fields(data)
    needed = convert_fields(fields, _Needed)
    options = needed.stream_options or _StreamOptions()
    usage = bool(options.include_usage), bool(options.continuous_usage_stats)
    return Completion(path, fields, bool(needed.stream), *usage)


def without(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def for_one_token(fields: dict[str, Any]) -> dict[str, Any]:
    """Ask for one unstreamed token, and drop the fields that would contradict that."""
    rest = without(fields, "stream_options", "max_completion_tokens", "min_tokens")
    return rest | {"stream": False, "max_tokens": 1}
