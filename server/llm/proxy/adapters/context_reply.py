"""The split by `disaggregated_params`, which is TensorRT-LLM's and which `tercet llm` also uses.

This module checks a context server's reply, and builds from it what the proxy sends next.
"""

import secrets
from dataclasses import dataclass
from typing import Any

import msgspec

from tercet.model_repo.backends.llm.request import NOT_FINISHED
from tercet.server.http.replies import EVENTS, Reply
from tercet.server.llm.proxy.chunks import as_events
from tercet.server.llm.proxy.completion import Completion, without
from tercet.server.openai.errors import ApiError
from tercet.server.openai.replies import json_reply

PARAMS = "disaggregated_params"
PROMPT_FIELDS = ("prompt_token_ids", "prompt_token_ids_b64")
_FIRST_ID = 1 << 40  # TensorRT-LLM keeps the lower ids for each server's own requests.


class _Message(msgspec.Struct):
    tool_calls: list[dict[str, Any]] | None = None


class _Choice(msgspec.Struct):
    message: _Message | None = None
    finish_reason: str | None = None
    disaggregated_params: dict[str, Any] | None = None


class _Reply(msgspec.Struct):
    choices: list[_Choice] = []
    prompt_token_ids: list[int | list[int]] | None = None


@dataclass(frozen=True, slots=True)
class ContextReply:
    completion: Completion
    whole: dict[str, Any]
    reason: str
    params: dict[str, Any]
    prompt: list[Any] | None

    @property
    def has_ended(self) -> bool:
        """TensorRT-LLM says "length" for the one token of this phase, whatever was asked for."""
        is_pending = self.reason in ("length", NOT_FINISHED)
        return not is_pending and self.params.get("remote_tail_start") is None

    def for_generation(self) -> dict[str, Any]:
        params = self.params | {"request_type": "generation_only"}
        if "ctx_usage" in params:  # A release that does not know this field would refuse it.
            params["ctx_usage"] = self.whole.get("usage")
        fields = self.completion.fields | {PARAMS: params}
        if self.prompt is not None:
            fields["prompt_token_ids" if self.completion.is_chat else "prompt"] = self.prompt
        return fields

    def for_client(self) -> Reply:
        """Return the context server's answer, without the fields of the KV transfer."""
        choices = [without(choice, PARAMS) for choice in self.whole["choices"]]
        whole = without(self.whole, *PROMPT_FIELDS) | {"choices": choices}
        if self.completion.is_streamed:
            return Reply(200, as_events(whole, self.completion), EVENTS)
        return json_reply(whole)


def new_request_id() -> int:
    return _FIRST_ID + secrets.randbelow(2**63 - _FIRST_ID)


def for_context(completion: Completion, request_id: int) -> dict[str, Any]:
    params = {"request_type": "context_only", "disagg_request_id": request_id}
    return completion.unstreamed() | {PARAMS: params}


def bad_reply(url: str, problem: str) -> ApiError:
    return ApiError(f"context server {url} gave a bad reply: {problem}", 502)


def check_reply(url: str, data: bytes, completion: Completion) -> ContextReply:
    """Parse a context server's reply. Raises `ApiError` if it is not a valid one."""
    try:
        whole = msgspec.json.decode(data)
        reply = msgspec.convert(whole, _Reply)
    except (ValueError, RecursionError) as error:
        raise bad_reply(url, f"it is not a completion with one choice: {error}") from None
    if len(reply.choices) != 1:
        raise bad_reply(url, f"it must have exactly one choice, and has {len(reply.choices)}")
    [choice] = reply.choices
    if (params := choice.disaggregated_params) is None:
        raise bad_reply(url, f"it has no '{PARAMS}', so check the config file's 'engine'")
    if completion.is_chat and choice.message is None:
        raise bad_reply(url, "its choice has no 'message'")
    prompt: list[Any] | None = reply.prompt_token_ids
    if prompt and isinstance(prompt[0], list):  # A completion's reply has a list for each prompt.
        prompt = prompt[0]
    checked = ContextReply(completion, whole, choice.finish_reason or NOT_FINISHED, params, prompt)
    if params.get("ctx_request_id") is None and not checked.has_ended:
        raise bad_reply(url, "its 'ctx_request_id' is null")
    return checked
