"""A generation request and its options, and the limits of the engine that runs it."""

import time
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta

from tercet.scheduler.errors import InferenceError

# No config lists these tensors, so only the server's own code can use them.
REQUEST_INPUT = "tercet request"  # This holds a `GenerationRequest`, in MessagePack.
KV_TENSOR = "tercet kv"  # This holds keys and values, as `ModelRunner.read` gives them.
LOGPROBS_OUTPUT = "tercet logprobs"  # This holds a list of `Logprob`, in MessagePack.
DETAILS = "language model"  # Under this key, a spec's `details` have the model's `Details`.
CALL_START, CALL_END = "<tool_call>", "</tool_call>"
NOT_FINISHED = "not_finished"
# If a model's folder has this file, the pool keeps its index there, for `tercet llm` to read.
INDEX_FILE = ".tercet-kv-index"

MaxTokens = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Temperature = Annotated[float, Meta(ge=0, le=2)]
TopP = Annotated[float, Meta(ge=0, le=1)]
TopK = Annotated[int, Meta(ge=-1, le=2**31 - 1)]  # Both 0 and -1 keep every token.
MinTokens = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Meta(ge=1e-6, le=1e6)]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Stop = Annotated[str, Meta(min_length=1, max_length=256)]
Stops = Annotated[list[Stop], Meta(max_length=16)]


class Options(msgspec.Struct, kw_only=True):
    max_tokens: MaxTokens | None = None  # None is as many as fit.
    temperature: Temperature = 0
    top_p: TopP = 1
    top_k: TopK = 0
    min_p: TopP = 0
    min_tokens: MinTokens = 0
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: RepetitionPenalty = 1
    seed: Seed | None = None
    stop: Stops = []
    ignore_eos: bool = False
    stream: bool = False


class CallForm(StrEnum):
    """How a model writes calls of tools. Each call is a JSON object with the function's name."""

    TAGGED = "tagged"  # Hermes and Qwen put each between `CALL_START` and `CALL_END`.
    BARE = "bare"  # Llama 3 writes one call, and nothing else.
    LISTED = "listed"  # Mistral writes a list, after `[TOOL_CALLS]`.


class Schema(msgspec.Struct, frozen=True):
    text: str  # This is a JSON Schema, which must be an object.
    strict: bool  # If so, a keyword that cannot be enforced is an error.


class Grammar(msgspec.Struct, frozen=True):
    """An answer may be a JSON value, or calls of these functions, or any text that has no call."""

    answer: Schema | None = None
    functions: tuple[tuple[str, Schema], ...] = ()
    allows_text: bool = False
    parallel: bool = False  # An answer may have several calls.
    form: CallForm = CallForm.TAGGED


class Logprob(msgspec.Struct, array_like=True, gc=False):
    token: bytes
    logprob: float | None  # A prompt's first token has none.
    top: list[tuple[bytes, float]]


class GenerationRequest(msgspec.Struct):
    prompt: list[int]
    options: Options
    # The context phase answers with the first token. If more is to come, it holds its blocks
    # until the stream is given credit, and then sends them.
    context_only: bool = False
    first_token: int | None = None  # The generation phase starts with the context phase's token.
    logit_bias: dict[int, float] = {}
    logprobs: int | None = None  # Score each token, and this many of the likeliest in its place.
    scores_prompt: bool = False
    grammar: Grammar | None = None  # Compiling it cannot be stopped, so the server tries it first.
    arrived_at: float = msgspec.field(default_factory=time.time)


class Details(msgspec.Struct, frozen=True):
    """What the server needs in order to write a loaded model's requests."""

    folder: str
    longest: int  # A prompt and its answer may have this many tokens together.
    vocabulary: int
    end_tokens: tuple[int, ...]
    loaded_at: float  # A reload may find other files in the same folder.


@dataclass(frozen=True, slots=True)
class Sizes:
    """Each field is a parameter of the model's config, and a flag of `tercet llm`."""

    max_batch_size: int = 32
    max_num_tokens: int = 256
    kv_cache_tokens: int = 0  # Zero is as many as fit in `DEFAULT_POOL_BYTES`.
    threads: int = 0  # Zero is one for each core.


DEFAULT_POOL_BYTES = 1 << 30


def check_prompt(prompt: list[int], max_tokens: int | None, vocabulary: int, longest: int) -> int:
    """Check a prompt, and return how many tokens may follow it. Raises `InferenceError`."""
    if not prompt:
        raise InferenceError("the prompt is empty")
    if len(prompt) + (max_tokens or 1) > longest:
        asked = f"max_tokens is {max_tokens}" if max_tokens else "the answer needs at least 1"
        raise TooLong(longest, f"the prompt has {len(prompt)} and {asked}")
    check_ids(prompt, vocabulary, "the prompt")
    return max_tokens or longest - len(prompt)


def check_ids(tokens: list[int], vocabulary: int, owner: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < vocabulary:
            raise InferenceError(f"{owner} has token {token}; ids are 0 to {vocabulary - 1}")


class TooLong(InferenceError):
    def __init__(self, longest: int, detail: str) -> None:
        super().__init__(f"This model's maximum context length is {longest} tokens, but {detail}")
