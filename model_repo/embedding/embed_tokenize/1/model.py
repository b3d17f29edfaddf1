"""Sentences to the token ids that MiniLM takes."""

from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Padding, Tokenizer, Truncation

import tercet

MAX_SENTENCES = 128
MAX_TOKENS = 256  # The model is published with this limit.
# The batcher joins only equal shapes, so round lengths let more requests share a run.
PADDING = Padding(pad_to_multiple_of=8)

tokenizer = Tokenizer.from_file(str(Path(__file__).with_name("tokenizer.json"))).compile()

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
    texts = text.tolist()
    # One token more shows that a text is too long, without padding the others to its length.
    truncation = Truncation(MAX_TOKENS if truncate else MAX_TOKENS + 1)
    rows = tokenizer.encode_batch(texts, padding=PADDING, truncation=truncation)
    for index, row in enumerate(rows):
        if sum(row.attention_mask) > MAX_TOKENS:
            length = len(tokenizer.encode(texts[index], padding=None, truncation=None).ids)
            raise tercet.InferenceError(
                f"text[{index}] has {length} tokens, and the limit is {MAX_TOKENS}: split it, or "
                "set the parameter 'truncate' to true to embed only its beginning"
            )
    return Tokens(
        np.array([row.ids for row in rows]),
        np.array([row.attention_mask for row in rows]),
        np.array([row.type_ids for row in rows]),
        np.array([sum(row.attention_mask) for row in rows]),
    )
