"""Tokenizes prompts without holding up other requests.

A tokenizer cannot be stopped in the middle of a text. So a long prompt goes to another process,
which is killed if its caller leaves.
"""

from functools import cache
from pathlib import Path

from tercet.model_repo.backends.llm.prompts import Prompts
from tercet.model_repo.backends.llm.request import TooLong
from tercet.server.http.parser_pool import JsonParserPool
from tercet.server.net.offload import offload

Prompt = str | list[dict[str, str]]

_COST = 16  # A character takes this many times longer than `offload` expects of a byte.
_MESSAGE = 256  # A template takes as long for one message as tokenizing does for these characters.
_LONG = 64 << 10


class AsyncTokenizer:
    def __init__(self, folder: Path, longest: int, helpers: JsonParserPool) -> None:
        self._source = folder, longest
        self._helpers = helpers

    async def ids_of(self, prompt: Prompt) -> list[int]:
        """Tokenize text or a conversation. Raises `InferenceError`."""
        if isinstance(prompt, str):
            size = len(prompt)
        else:
            size = len(prompt) * _MESSAGE
            if size <= _LONG:
                size += sum(len(text) for message in prompt for text in message.values())
        if size <= _LONG:
            return await offload(_COST * size, _tokenize, *self._source, prompt)
        return await self._helpers.run(_COST * size, None, _tokenize_long, *self._source, prompt)


@cache
def prompts_of(folder: Path, longest: int) -> Prompts:
    """Load a model's tokenizer, once in each process. Raises `LoadError`."""
    return Prompts(folder, longest)


def _tokenize(folder: Path, longest: int, prompt: Prompt) -> list[int]:
    prompts = prompts_of(folder, longest)
    return prompts.of_text(prompt) if isinstance(prompt, str) else prompts.of_chat(prompt)


def _tokenize_long(folder: Path, longest: int, prompt: Prompt) -> list[int]:
    """Check the length here, since millions of ids would hold up the receiving event loop."""
    ids = _tokenize(folder, longest, prompt)
    if len(ids) > longest:
        raise TooLong(longest, f"the prompt has {len(ids)}")
    return ids
