"""Use Hugging Face's tokenizers from before or after version 1, whichever is installed."""

from collections.abc import Sequence
from typing import Any, Protocol

import msgspec
import tokenizers


class Encoding(Protocol):
    @property
    def ids(self) -> list[int]: ...


class Tokenizer(Protocol):
    """Both versions have these methods. `encode` is left out, because the older holds the GIL."""

    def encode_batch(
        self, texts: list[str], /, *, add_special_tokens: bool = True
    ) -> Sequence[Encoding]: ...

    def decode(self, ids: list[int], /, skip_special_tokens: bool = True) -> str: ...

    def get_vocab(self) -> dict[str, int]: ...


def parse_tokenizer(text: str) -> Tokenizer:
    """Read a `tokenizer.json` without its padding and truncation, or raise `ValueError`."""
    try:
        fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        plain = msgspec.json.encode({**fields, "padding": None, "truncation": None})
        parsed: Any = tokenizers.Tokenizer.from_str(plain.decode())
        tokenizer: Tokenizer = parsed.compile() if hasattr(parsed, "compile") else parsed
    except Exception as error:  # The older version raises a bare `Exception`.
        raise ValueError(str(error)) from None
    return tokenizer
