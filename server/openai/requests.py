"""OpenAI's completion requests. Whatever cannot be honoured is refused by name."""

import codecs
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from tercet.model_repo.backends.llm import request
from tercet.server.openai.errors import ApiError

S = TypeVar("S", bound=msgspec.Struct)

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"

# This finds the top-level parameter that a msgspec error is about.
_FIELD = re.compile(r"(?:at `\$\.|^Object missing required field `(?!.* - at ))(\w+)")
_DEFAULT_COMPLETION_TOKENS = 16
# These are taken only at the values that ask for nothing, which many clients always send.
_NEUTRAL: dict[str, list[object]] = {
    "n": [1],
    "best_of": [1],
    "echo": [False],
    "logprobs": [False],
    "top_logprobs": [0],
    "logit_bias": [{}],
    "suffix": [""],
    "frequency_penalty": [0, 0.0],
    "presence_penalty": [0, 0.0],
    "repetition_penalty": [1, 1.0],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [False, True],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "service_tier": ["auto", "default"],
    "store": [False],
}
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")  # They change no answer.


class DisaggregatedParams(msgspec.Struct, omit_defaults=True):
    """These fields and their names are TensorRT-LLM's."""

    request_type: Literal["context_only", "generation_only", "context_and_generation"]
    first_gen_tokens: list[int] | None = None
    ctx_request_id: int | None = None
    encoded_opaque_state: str | None = None
    disagg_request_id: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] | None = None


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class _Shared(msgspec.Struct, kw_only=True):
    model: str | None = None
    max_tokens: request.MaxTokens | None = None
    temperature: request.Temperature = 1
    top_p: request.TopP = 1
    top_k: request.TopK = 0
    seed: request.Seed | None = None
    stop: request.Stop | request.Stops = []
    ignore_eos: bool = False
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    disaggregated_params: DisaggregatedParams | None = None


class Completion(_Shared):
    prompt: str | list[int | str | list[int]]


class TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class Message(msgspec.Struct, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None
    tool_calls: Annotated[list[Any], msgspec.Meta(max_length=0)] | None = None
    function_call: None = None
    audio: None = None

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        parts = [self.content] if isinstance(self.content, str) else [p.text for p in self.content]
        named = {} if self.name is None else {"name": self.name}
        return {"role": role, "content": "\n".join(parts), **named}


class Chat(_Shared):
    messages: Annotated[list[Message], msgspec.Meta(min_length=1)]
    max_completion_tokens: request.MaxTokens | None = None
    prompt_token_ids: list[int] | None = None  # The generation phase uses these for `messages`.


@dataclass(frozen=True, slots=True)
class CompletionRequest:
    path: str
    body: Completion | Chat
    prompt: str | list[int] | None  # It is None if `messages` make the prompt.
    options: request.Options

    @property
    def is_chat(self) -> bool:
        return self.path == CHAT

    @property
    def wants_usage(self) -> bool:
        return bool(self.body.stream_options.include_usage)


def decode_fields(data: bytes) -> dict[str, Any]:
    """Decode a body, and judge none of its fields. Raises `ApiError`."""
    try:
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise ApiError(f"the body must be a JSON object: {error}") from None


def convert_fields(fields: dict[str, Any], kind: type[S]) -> S:
    """Check the fields that `kind` declares. The `ApiError` names the one at fault."""
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        found = _FIELD.search(str(error))
        name = found[1] if found else "request"
        raise ApiError(f"invalid '{name}': {error}", param=name) from None


def parse(path: str, data: bytes) -> CompletionRequest:
    """Parse the body that was posted to `path`. Raises `ApiError`."""
    fields = {name: value for name, value in decode_fields(data).items() if value is not None}
    kind: type[Completion | Chat] = Chat if path == CHAT else Completion
    for name, value in fields.items():
        if name not in kind.__struct_fields__ and name not in _LABELS:
            _check_neutral(name, value)
    body = convert_fields(fields, kind)
    prompt: str | list[int] | None
    if isinstance(body, Chat):
        prompt, most = body.prompt_token_ids, body.max_completion_tokens or body.max_tokens
    else:
        prompt, most = _only_prompt(body.prompt), body.max_tokens or _DEFAULT_COMPLETION_TOKENS
    options = request.Options(
        max_tokens=most,
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        seed=body.seed,
        stop=[body.stop] if isinstance(body.stop, str) else body.stop,
        ignore_eos=body.ignore_eos,
        stream=body.stream,
    )
    return CompletionRequest(path, body, prompt, options)


def is_called(model: str, name: str) -> bool:
    """Whether a client that says `name` means this model. The last part of its name is enough."""
    return name in (model, model.rstrip("/").rpartition("/")[2])


def _check_neutral(name: str, value: object) -> None:
    allowed = _NEUTRAL.get(name, [])
    if not any(type(value) is type(neutral) and value == neutral for neutral in allowed):
        but = f", except as {msgspec.json.encode(allowed[0]).decode()}" if allowed else ""
        message = f"parameter '{name[:100]}' is not supported{but}"
        raise ApiError(message, param=name[:100], code="unsupported_parameter")


def _only_prompt(prompt: str | list[Any]) -> str | list[int]:
    if isinstance(prompt, str) or all(isinstance(item, int) for item in prompt):
        return prompt
    if len(prompt) > 1:
        message = "'prompt' must be one text or one list of token ids: send each in its own request"
        raise ApiError(message, param="prompt", code="unsupported_parameter")
    return _only_prompt(prompt[0])
