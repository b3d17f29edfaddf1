"""OpenAI's shapes for an answer, whole or streamed."""

import codecs
import secrets
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from tercet.model_repo.backends.llm.request import Logprob
from tercet.server.openai.replies import DONE, event
from tercet.server.openai.requests import CompletionRequest
from tercet.server.openai.tool_calls import CallParser, CallPart

Object = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # OpenAI writes this for an impossible token, as JSON has no infinity.


class Piece(NamedTuple):
    """A part of one choice. Its last part has a finish reason."""

    text: str
    tokens: list[int]
    reason: str
    logprobs: list[Logprob]  # With `echo`, a choice's first part also has those of the prompt.
    cached: int = 0  # The last part counts the prompt's tokens that came from the cache.


class Prompt(NamedTuple):
    tokens: list[int]
    echo: str = ""


class Writer:
    """Writes the choices of one request. Each prompt has `n` of them in a row."""

    def __init__(self, model: str, request: CompletionRequest, prompts: Sequence[Prompt]) -> None:
        self.id = f"{'chatcmpl' if request.is_chat else 'cmpl'}-{secrets.token_hex(16)}"
        self._request = request
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        each_choice = (prompt for prompt in prompts for _ in range(request.body.n))
        self._choices = [_Choice(request, *pair) for pair in enumerate(each_choice)]
        self._unfinished = len(self._choices)
        self._prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        self._completion_tokens = self._cached_tokens = 0

    def choice(self, index: int, piece: Piece) -> Object:
        """Write a choice that came in one piece."""
        return self._add(index, piece, "message")

    def whole(self, choices: Sequence[object]) -> Object:
        kind = "chat.completion" if self._request.is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    def events(self, index: int, piece: Piece) -> bytes:
        """Encode a piece as server-sent events. A piece with nothing to show gives none."""
        request, options, events = self._request, self._request.body.stream_options, []
        kind = "chat.completion.chunk" if request.is_chat else "text_completion"

        def send(*choices: Object) -> None:
            chunk = self._head | {"object": kind, "choices": choices}
            if options.include_usage:
                has_usage = options.continuous_usage_stats or not choices
                chunk["usage"] = self._usage() if has_usage else None
            events.append(event(msgspec.json.encode(chunk)))

        if request.is_chat and not self._choices[index].has_begun:
            send(self._choices[index].opening())
        choice = self._add(index, piece, "delta")
        shown = any(choice["delta"].values()) if request.is_chat else choice["text"]
        if shown or piece.reason or piece.logprobs or request.body.return_token_ids:
            send(choice)
        if not self._unfinished and options.include_usage:
            send()
        return b"".join(events if self._unfinished else [*events, DONE])

    def _add(self, index: int, piece: Piece, chat_key: str) -> Object:
        if self._request.only_echoes:  # The model had to choose one token, which nobody wants.
            piece = Piece("", [], "length", piece.logprobs[:-1], piece.cached)
        self._completion_tokens += len(piece.tokens)
        if piece.reason:
            self._unfinished -= 1
            self._cached_tokens += 0 if index % self._request.body.n else piece.cached
        return self._choices[index].write(piece, chat_key)

    def _usage(self) -> Object:
        counts: Object = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }
        details = {"prompt_tokens_details": {"cached_tokens": self._cached_tokens}}
        return counts if self._unfinished else counts | details


class _Choice:
    def __init__(self, request: CompletionRequest, index: int, prompt: Prompt) -> None:
        self.has_begun = False
        self._request = request
        self._index = index
        self._prompt = prompt
        self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        names = request.functions
        self._calls = CallParser(names, parallel=request.parallel) if names else None

    def opening(self) -> Object:
        delta = {"role": "assistant", "content": ""}
        return self._around({"delta": delta}, [], None, "")

    def write(self, piece: Piece, chat_key: str) -> Object:
        request, reason, logprobs = self._request, piece.reason, None
        if request.is_chat:
            body: Object = {chat_key: self._message(piece, is_whole=chat_key == "message")}
            # As OpenAI does, a call of a function that the request named ends with "stop".
            has_called = self._calls is not None and self._calls.has_whole_calls
            if reason == "stop" and has_called and not request.names_tool:
                reason = "tool_calls"
            if request.logprobs is not None:
                logprobs = {"content": list(map(_chat_logprob, piece.logprobs))}
        else:
            body = {"text": piece.text if self.has_begun else self._prompt.echo + piece.text}
            if request.logprobs is not None:
                logprobs = self._completion_logprobs(piece.logprobs)
        self.has_begun = True
        return self._around(body, piece.tokens, logprobs, reason)

    def _around(self, body: Object, tokens: list[int], logprobs: object, reason: str) -> Object:
        ids = {"token_ids": tokens} if self._request.body.return_token_ids else {}
        end = {"logprobs": logprobs, "finish_reason": reason or None}
        return {"index": self._index, **body, **ids, **end}

    def _message(self, piece: Piece, *, is_whole: bool) -> Object:
        text, parts = piece.text, list[CallPart]()
        if self._calls is not None:
            text, parts = self._calls.feed(text, is_last=bool(piece.reason))
        message: Object = {"role": "assistant"} if is_whole else {}
        if not parts:
            return message | {"content": text}
        calls = [_call(part) | ({} if is_whole else {"index": part.index}) for part in parts]
        return message | {"content": text or None, "tool_calls": calls}

    def _completion_logprobs(self, entries: list[Logprob]) -> Object:
        offsets = [self._offset]
        for entry in entries:
            offsets.append(offsets[-1] + len(self._decoder.decode(entry.token)))
        if self._request.echo and not self.has_begun:
            # A tokenizer may begin a prompt with a token or a space that its text does not have.
            added = offsets[len(self._prompt.tokens)] - len(self._prompt.echo)
            offsets = [max(0, offset - added) for offset in offsets]
        self._offset = offsets.pop()
        return {
            "tokens": [_spelling(entry.token) for entry in entries],
            "token_logprobs": [_finite(entry.logprob) for entry in entries],
            "top_logprobs": list(map(_alternatives, entries)),
            "text_offset": offsets,
        }


def _call(part: CallPart) -> Object:
    if part.name is None:
        return {"function": {"arguments": part.arguments}}
    function = {"name": part.name, "arguments": part.arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def _chat_logprob(entry: Logprob) -> Object:
    def describe(token: bytes, logprob: float | None) -> Object:
        return {"token": _spelling(token), "logprob": _finite(logprob), "bytes": list(token)}

    top = [describe(*pair) for pair in entry.top]
    return describe(entry.token, entry.logprob) | {"top_logprobs": top}


def _alternatives(entry: Logprob) -> Object | None:
    """List the likeliest tokens, and the chosen one. Of two spelt alike, the first wins."""
    if entry.logprob is None:
        return None
    found: Object = {}
    for token, logprob in (*entry.top, (entry.token, entry.logprob)):
        found.setdefault(_spelling(token), _finite(logprob))
    return found


def _spelling(token: bytes) -> str:
    try:
        return token.decode()
    except UnicodeDecodeError:  # The token holds a part of a character.
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(_LEAST_LOGPROB, logprob)
