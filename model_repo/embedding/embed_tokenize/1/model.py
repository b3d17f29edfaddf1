"""Sentences to the token ids that MiniLM takes."""

from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tercet
from tercet.model_repo.backends.tokenizer import parse_tokenizer

MAX_SENTENCES = 128
MAX_TOKENS = 256  # The model is published with this limit.
# Tokenizing takes hundreds of bytes for each character, so no more of a text is read than this.
MAX_CHARACTERS = 64 * MAX_TOKENS
# The batcher joins only equal shapes, so round lengths let more requests share a run.
WIDTH_STEP = 8

tokenizer = parse_tokenizer(Path(__file__).with_name("tokenizer.json").read_text("utf-8"))

Ids = Annotated[NDArray[np.int64], -1, -1]


class Tokens(NamedTuple):
    input_ids: Ids
    attention_mask: Ids
    token_type_ids: Ids
    token_count: Annotated[NDArray[np.int64], -1]


async def infer(text: Annotated[NDArray[np.str_], -1], context: tercet.Context) -> Tokens:
    if not 1 <= len(text) <= MAX_SENTENCES:
        raise tercet.InferenceError(
            f"input 'text' must hold 1 to {MAX_SENTENCES} sentences; got {len(text)}"
        )
    if not isinstance(truncate := context.parameters.get("truncate", False), bool):
        raise tercet.InferenceError("parameter 'truncate' must be true or false")
    rows = [_ids(index, each, truncate) for index, each in enumerate(text.tolist())]
    counts = np.array([len(row) for row in rows])
    width = counts.max() + -counts.max() % WIDTH_STEP
    mask = np.arange(width) < counts[:, None]
    ids = np.zeros(mask.shape, np.int64)  # Zero is the id of [PAD].
    ids[mask] = np.concatenate(rows)
    return Tokens(ids, mask.astype(np.int64), np.zeros_like(ids), counts)


def _ids(index: int, text: str, truncate: bool) -> list[int]:
    if len(text) > MAX_CHARACTERS and not truncate:
        raise _too_long(index, len(text), "characters", MAX_CHARACTERS)
    *ids, separator = tokenizer.encode_batch([text[:MAX_CHARACTERS]])[0].ids
    if len(ids) >= MAX_TOKENS and not truncate:
        raise _too_long(index, len(ids) + 1, "tokens", MAX_TOKENS)
    return [*ids[: MAX_TOKENS - 1], separator]


def _too_long(index: int, size: int, unit: str, limit: int) -> tercet.InferenceError:
    return tercet.InferenceError(
        f"text[{index}] has {size} {unit}, and the limit is {limit}: split it, or "
        "set the parameter 'truncate' to true to embed only its beginning"
    )
