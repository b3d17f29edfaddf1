"""OpenAI's shapes for an answer, whole or streamed."""

import secrets
import time
from typing import Any, NamedTuple

import msgspec

from tercet.server.openai.replies import DONE, event
from tercet.server.openai.requests import CompletionRequest


class Piece(NamedTuple):
    """A part of an answer. The last part has a finish reason, and the usage."""

    text: str
    tokens: list[int]
    reason: str
    usage: Any


def usage(prompt: int, completion: int, cached: int) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


class Writer:
    def __init__(self, model: str, request: CompletionRequest) -> None:
        self.id = f"{'chatcmpl' if request.is_chat else 'cmpl'}-{secrets.token_hex(16)}"
        self._request = request
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        self._has_begun = False

    def whole(self, piece: Piece) -> dict[str, Any]:
        kind = "chat.completion" if self._request.is_chat else "text_completion"
        choice = self._choice(piece, "message", role="assistant")
        return self._head | {"object": kind, "choices": [choice], "usage": piece.usage}

    def events(self, piece: Piece) -> bytes:
        """Encode a piece as server-sent events. A piece with nothing to show gives none."""
        request, choices = self._request, []
        if request.is_chat and not self._has_begun:
            choices.append(self._choice(Piece("", [], "", None), "delta", role="assistant"))
        self._has_begun = True
        if piece.text or piece.reason or request.body.return_token_ids:
            choices.append(self._choice(piece, "delta"))
        kind = "chat.completion.chunk" if request.is_chat else "text_completion"
        head = self._head | {"object": kind}
        if request.wants_usage:
            head["usage"] = None
        chunks = [head | {"choices": [choice]} for choice in choices]
        if piece.reason and request.wants_usage:
            chunks.append(head | {"choices": [], "usage": piece.usage})
        data = b"".join(event(msgspec.json.encode(chunk)) for chunk in chunks)
        return data + DONE if piece.reason else data

    def _choice(self, piece: Piece, chat_key: str, **role: str) -> dict[str, Any]:
        text = piece.text
        content = {chat_key: role | {"content": text}} if self._request.is_chat else {"text": text}
        tokens = {"token_ids": piece.tokens} if self._request.body.return_token_ids else {}
        reason = piece.reason or None
        return {"index": 0, **content, **tokens, "logprobs": None, "finish_reason": reason}
