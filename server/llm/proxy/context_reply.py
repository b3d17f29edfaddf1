"""Checks a context server's reply, and builds from it what the proxy sends next."""

from dataclasses import dataclass
from typing import Any

import msgspec

from tercet.model_repo.backends.llm.request import NOT_FINISHED
from tercet.server.http.replies import EVENTS, Reply
from tercet.server.openai.errors import ApiError
from tercet.server.openai.replies import json_reply
from tercet.server.openai.requests import CompletionRequest
from tercet.server.openai.responses import Piece, Writer


class _Message(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    text: str = ""
    message: _Message = msgspec.field(default_factory=_Message)
    token_ids: list[int] | None = None
    finish_reason: str | None = None
    disaggregated_params: dict[str, Any] | None = None


class _Reply(msgspec.Struct):
    model: str = ""
    choices: list[_Choice] = []
    usage: Any = None
    prompt_token_ids: list[int] | None = None


@dataclass(frozen=True, slots=True)
class ContextReply:
    completion: CompletionRequest
    model: str
    piece: Piece
    params: dict[str, Any]
    prompt: list[int] | None

    @property
    def is_complete(self) -> bool:
        # TensorRT-LLM says "length" for the one token of this phase, whatever was asked for.
        is_short = self.piece.reason == "length" and self.completion.options.max_tokens != 1
        return not (is_short or self.piece.reason == NOT_FINISHED)

    def for_generation(self) -> dict[str, Any]:
        params = self.params | {"request_type": "generation_only"}
        fields = self.completion.fields | {"disaggregated_params": params}
        if self.prompt is not None:
            fields["prompt_token_ids" if self.completion.is_chat else "prompt"] = self.prompt
        return fields

    def for_client(self) -> Reply:
        """Build the whole answer for the client, without the fields of the KV transfer."""
        writer = Writer(self.model, self.completion)
        if self.completion.options.stream:
            return Reply(200, writer.events(self.piece), EVENTS)
        return json_reply(writer.whole(self.piece))


def check_reply(url: str, data: bytes, completion: CompletionRequest) -> ContextReply:
    """Parse a context server's reply. Raises `ApiError` if it is not a valid one."""

    def bad(problem: str) -> ApiError:
        return ApiError(f"context server {url} gave a bad reply: {problem}", 502)

    try:
        reply = msgspec.json.decode(data, type=_Reply)
    except (ValueError, RecursionError) as error:
        raise bad(f"it is not a completion with one choice: {error}") from None
    if len(reply.choices) != 1:
        raise bad(f"it must have exactly one choice, and has {len(reply.choices)}")
    [choice] = reply.choices
    if (params := choice.disaggregated_params) is None:
        raise bad("it has no 'disaggregated_params'")
    if params.get("ctx_request_id") is None:
        raise bad("its 'ctx_request_id' is null")
    text, reason = choice.message.content or choice.text, choice.finish_reason or NOT_FINISHED
    piece = Piece(text, choice.token_ids or [], reason, reply.usage)
    return ContextReply(completion, reply.model, piece, params, reply.prompt_token_ids)
