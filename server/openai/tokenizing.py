"""Tokenizes prompts and tries grammars, without holding up other requests.

Neither a tokenizer nor a grammar's compiler can be stopped in the middle. So a long prompt or a new
grammar goes to another process, which is killed if its caller leaves.
"""

import hashlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import trio

from tercet.model_repo.backends.llm.request import Details, Grammar, TooLong
from tercet.model_repo.ipc.problems import LoadError
from tercet.scheduler.errors import Code, InferenceError
from tercet.server.http.parser_pool import JsonParserPool
from tercet.server.net.offload import offload
from tercet.server.openai.chat import Conversation, parameter_of
from tercet.server.openai.errors import ApiError

if TYPE_CHECKING:  # A server that has no language model need not have their packages.
    from tercet.model_repo.backends.llm.grammar import Vocabulary
    from tercet.model_repo.backends.llm.prompts import Prompts

Text = str | Conversation

_COST = 16  # A character takes this many times longer than `offload` expects of a byte.
_DECODE_COST = 64
_MESSAGE = 256  # A template takes as long for one message as tokenizing does for these characters.
_LONG = 64 << 10
_MOST_IDS = 300_000  # This many can come back from a helper without holding up the event loop.
_GRAMMAR_SECONDS = 2
_GRAMMAR_SIZE = 1 << 10  # No other job is in this class of size, so none waits behind a grammar.
_GRAMMAR_STACK = 1 << 20  # The model's threads have more, so what passes here cannot overflow them.
_KEPT_GRAMMARS = 1024


class AsyncTokenizer:
    """One loaded model's. Its methods raise `InferenceError`."""

    def __init__(self, details: Details, helpers: JsonParserPool) -> None:
        self.details = details
        self._helpers = helpers
        self._prompts: Prompts | None = None
        self._loading = trio.Lock()
        self._good_grammars: dict[bytes, None] = {}  # The oldest is first.

    async def ids_of(
        self, texts: list[Text], size: int, add_special_tokens: bool | None = None
    ) -> list[list[int]]:
        """Tokenize texts or conversations, which came in a body of `size` bytes."""
        size += _MESSAGE * sum(len(t.messages) for t in texts if isinstance(t, Conversation))
        if size <= _LONG:
            return await offload(_COST * size, _ids, await self._load(), texts, add_special_tokens)
        job = _ids_in_helper, self.details, texts, add_special_tokens
        return await self._helpers.run(_COST * size, None, *job)

    async def text_of(self, ids: list[int]) -> str:
        if len(ids) * _DECODE_COST <= _COST * _LONG:
            return await offload(_DECODE_COST * len(ids), _text, await self._load(), ids)
        job = _text_in_helper, self.details, ids
        return await self._helpers.run(_DECODE_COST * len(ids), None, *job)

    async def checked(self, grammar: Grammar) -> Grammar:
        """Give a grammar the model's form of calls, and make sure that it compiles in good time."""
        grammar = msgspec.structs.replace(grammar, form=(await self._load()).template.call_form)
        if (key := hashlib.sha256(msgspec.msgpack.encode(grammar)).digest()) in self._good_grammars:
            return grammar
        try:
            await self._helpers.run(_GRAMMAR_SIZE, None, _compile_in_helper, self.details, grammar)
        except InferenceError as error:
            name, problem = parameter_of(grammar), error.message
            if error.code is Code.UNAVAILABLE:  # The helper has run out of time, or of stack.
                problem = f"the schema is too complex or deep to compile in {_GRAMMAR_SECONDS} s"
            elif error.code is not Code.INVALID_ARG:
                raise
            raise ApiError(f"invalid '{name}': {problem}", param=name) from None
        self._good_grammars[key] = None
        if len(self._good_grammars) > _KEPT_GRAMMARS:
            del self._good_grammars[next(iter(self._good_grammars))]
        return grammar

    async def _load(self) -> "Prompts":
        if self._prompts is None:
            async with self._loading:
                if self._prompts is None:
                    self._prompts = await trio.to_thread.run_sync(_read_prompts, self.details)
        return self._prompts


def _read_prompts(details: Details) -> "Prompts":
    from tercet.model_repo.backends.llm.prompts import Prompts

    try:
        return Prompts(Path(details.folder), details.longest)
    except LoadError as error:
        message = f"the model's files have changed since it was loaded: {error}"
        raise InferenceError(message, Code.INTERNAL) from None


def _ids(prompts: "Prompts", texts: list[Text], special: bool | None) -> list[list[int]]:
    """By default, a tokenizer adds its special tokens to a text, and not to a conversation."""
    return [
        prompts.of_text(text, add_special_tokens=special is not False)
        if isinstance(text, str)
        else prompts.of_chat(*msgspec.structs.astuple(text), add_special_tokens=bool(special))
        for text in texts
    ]


def _text(prompts: "Prompts", ids: list[int]) -> str:
    return prompts.tokenizer.decode(ids, skip_special_tokens=False)


# The rest runs in a helper process.

_kept_prompts = lru_cache(2)(_read_prompts)


@lru_cache(2)
def _kept_vocabulary(details: Details) -> "Vocabulary":
    from tercet.model_repo.backends.llm.grammar import Vocabulary

    return Vocabulary(details)


def _ids_in_helper(details: Details, texts: list[Text], special: bool | None) -> list[list[int]]:
    found, most = _ids(_kept_prompts(details), texts, special), max(details.longest, _MOST_IDS)
    if (longest := max(map(len, found))) > most:
        raise TooLong(details.longest, f"the prompt has {longest}")
    if (total := sum(map(len, found))) > most:
        raise ApiError(f"the prompts have {total} tokens, and may have {most}", param="prompt")
    return found


def _text_in_helper(details: Details, ids: list[int]) -> str:
    return _text(_kept_prompts(details), ids)


def _compile_in_helper(details: Details, grammar: Grammar) -> None:
    vocabulary = _kept_vocabulary(details)
    threading.stack_size(_GRAMMAR_STACK)
    signal.setitimer(signal.ITIMER_PROF, _GRAMMAR_SECONDS)  # Its signal ends the process.
    try:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(vocabulary.matcher, grammar).result()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
