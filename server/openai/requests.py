"""OpenAI's completion requests. Whatever cannot be honoured is refused by name."""

import codecs
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from tercet.model_repo.backends.llm import request
from tercet.server.openai import chat
from tercet.server.openai.errors import ApiError

S = TypeVar("S", bound=msgspec.Struct)
_TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
_Messages = Annotated[list[chat.Message], Meta(min_length=1)]
_Tools = Annotated[list[chat.Tool], Meta(max_length=128)]

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
TOKENIZE = "/tokenize"
DETOKENIZE = "/detokenize"

# This finds the top-level parameter that a msgspec error is about.
_FIELD = re.compile(r"(?:at `\$\.|^Object missing required field `(?!.* - at ))(\w+)")
_DEFAULT_COMPLETION_TOKENS = 16
_MAX_CHOICES = 1024
# These are taken only at the values that ask for nothing, which many clients always send.
_NEUTRAL: dict[str, list[object]] = {
    "best_of": [1],
    "echo": [False],
    "top_logprobs": [0],
    "suffix": [""],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [False, True],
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
    disagg_request_id: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Literal[False] | None = None


class _Shared(msgspec.Struct, kw_only=True):
    model: str | None = None
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    min_tokens: request.MinTokens = 0
    temperature: request.Temperature = 1
    top_p: request.TopP = 1
    top_k: request.TopK = 0
    min_p: request.TopP = 0
    presence_penalty: request.Penalty = 0
    frequency_penalty: request.Penalty = 0
    repetition_penalty: request.RepetitionPenalty = 1
    logit_bias: Annotated[
        dict[str, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=1024)
    ] = {}
    response_format: chat.ResponseFormat = chat.ResponseFormat("text")
    seed: request.Seed | None = None
    stop: request.Stop | request.Stops = []
    ignore_eos: bool = False
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    disaggregated_params: DisaggregatedParams | None = None


class Completion(_Shared):
    prompt: str | list[int | str | list[int]]
    max_tokens: request.MinTokens = _DEFAULT_COMPLETION_TOKENS  # It may be zero with `echo`.
    echo: bool = False
    logprobs: _TopLogprobs | None = None


class Chat(_Shared):
    messages: _Messages
    max_tokens: request.MaxTokens | None = None
    max_completion_tokens: request.MaxTokens | None = None
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0
    tools: _Tools = []
    tool_choice: chat.ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    prompt_token_ids: list[int] | None = None  # The generation phase uses these for `messages`.


class Tokenize(msgspec.Struct):
    """This and `Detokenize` are vLLM's."""

    model: str | None = None
    prompt: str | None = None
    messages: _Messages | None = None
    tools: _Tools = []
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    add_special_tokens: bool | None = None


class Detokenize(msgspec.Struct):
    tokens: list[int]
    model: str | None = None


@dataclass(frozen=True, slots=True)
class CompletionRequest:
    body: Completion | Chat
    size: int  # The body had this many bytes.
    prompts: Sequence[str | list[int] | chat.Conversation]  # They are all of one kind.
    options: request.Options
    logit_bias: dict[int, float]
    logprobs: int | None  # Each token is scored beside this many of the likeliest.
    grammar: request.Grammar | None
    functions: Collection[str] = ()  # The answer may call these.
    parallel: bool = False
    names_tool: bool = False

    @property
    def is_chat(self) -> bool:
        return isinstance(self.body, Chat)

    @property
    def echo(self) -> bool:
        return isinstance(self.body, Completion) and self.body.echo

    @property
    def only_echoes(self) -> bool:
        return self.body.max_tokens == 0


@dataclass(frozen=True, slots=True)
class TokenizerRequest:
    body: Tokenize | Detokenize
    size: int
    text: str | chat.Conversation = ""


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
    if path == CHAT:
        return _chat_request(_decode(data, Chat), len(data))
    body = _decode(data, Completion)
    if not (body.max_tokens or body.echo):
        raise ApiError("'max_tokens' must be at least 1, unless with 'echo'", param="max_tokens")
    if len(prompts := _prompts(body.prompt)) * body.n > _MAX_CHOICES:
        message = f"'prompt' and 'n' ask for over {_MAX_CHOICES} choices: send fewer at once"
        raise ApiError(message, param="prompt")
    answer = body.response_format.schema()
    grammar = chat.grammar_of(answer, [], "none", parallel=False)
    options, bias = _options(body, body.max_tokens or 1), _logit_bias(body)
    return CompletionRequest(body, len(data), prompts, options, bias, body.logprobs, grammar)


def _chat_request(body: Chat, size: int) -> CompletionRequest:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("'top_logprobs' needs 'logprobs' to be true", param="top_logprobs")
    choice = body.tool_choice
    functions = chat.callable_functions(body.tools, choice)
    shown = body.tools if functions else []
    conversation = chat.Conversation.of(body.messages, shown, body.chat_template_kwargs)
    names_tool = isinstance(choice, chat.NamedTool)
    parallel = body.parallel_tool_calls and not names_tool
    answer = body.response_format.schema()
    return CompletionRequest(
        body,
        size,
        [conversation if body.prompt_token_ids is None else body.prompt_token_ids],
        _options(body, body.max_completion_tokens or body.max_tokens),
        _logit_bias(body),
        body.top_logprobs if body.logprobs else None,
        chat.grammar_of(answer, functions, choice, parallel=parallel),
        {function.name for function in functions},
        parallel,
        names_tool,
    )


def parse_for_tokenizer(path: str, data: bytes) -> TokenizerRequest:
    if path == DETOKENIZE:
        return TokenizerRequest(_decode(data, Detokenize), len(data))
    body = _decode(data, Tokenize)
    if (body.prompt is None) == (body.messages is None):
        raise ApiError("give either 'prompt' or 'messages'", param="prompt")
    variables = {"add_generation_prompt": body.add_generation_prompt} | body.chat_template_kwargs
    conversation = body.messages and chat.Conversation.of(body.messages, body.tools, variables)
    return TokenizerRequest(body, len(data), conversation or body.prompt or "")


def is_called(model: str, name: str) -> bool:
    """Whether a client that says `name` means this model. The last part of its name is enough."""
    return name in (model, model.rstrip("/").rpartition("/")[2])


def _check_neutral(name: str, value: object) -> None:
    allowed = _NEUTRAL.get(name, [])
    if not any(type(value) is type(neutral) and value == neutral for neutral in allowed):
        but = f", except as {msgspec.json.encode(allowed[0]).decode()}" if allowed else ""
        message = f"parameter '{name[:100]}' is not supported{but}"
        raise ApiError(message, param=name[:100], code="unsupported_parameter")


def _decode(data: bytes, kind: type[S]) -> S:
    fields = {name: value for name, value in decode_fields(data).items() if value is not None}
    if fields.get("logprobs") is False:  # Clients send this to both routes.
        del fields["logprobs"]
    for name, value in fields.items():
        if name not in kind.__struct_fields__ and name not in _LABELS:
            _check_neutral(name, value)
    return convert_fields(fields, kind)


def _options(body: Completion | Chat, most: int | None) -> request.Options:
    if most is not None and body.min_tokens > most:
        raise ApiError(f"'min_tokens' must be at most 'max_tokens', {most}", param="min_tokens")
    same = {name: getattr(body, name) for name in request.Options.__struct_fields__}
    stops = [body.stop] if isinstance(body.stop, str) else body.stop
    return msgspec.structs.replace(request.Options(**same), max_tokens=most, stop=stops)


def _logit_bias(body: Completion | Chat) -> dict[int, float]:
    if not all(re.fullmatch("[0-9]{1,9}", key) for key in body.logit_bias):
        raise ApiError("the keys of 'logit_bias' must be token ids", param="logit_bias")
    return {int(key): bias for key, bias in body.logit_bias.items()}


def _prompts(prompt: str | list[Any]) -> list[Any]:
    kinds = set() if isinstance(prompt, str) else set(map(type, prompt))
    if len(kinds) > 1:
        raise ApiError("'prompt' must not mix texts, token ids and lists of ids", param="prompt")
    return [prompt] if kinds <= {int} else list(prompt)
