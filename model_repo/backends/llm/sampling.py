"""Chooses the next token from the logits."""

import numpy as np
from numpy.typing import NDArray

from tercet.model_repo.backends.llm.request import Options

_MIN_TEMPERATURE = 1e-5


def sample(logits: NDArray[np.float32], options: Options, position: int) -> int:
    """Draw a token. Any server draws the same one for the same seed and position."""
    if options.temperature < _MIN_TEMPERATURE:
        return int(logits.argmax())
    weights = np.exp((logits - logits.max()) / np.float32(options.temperature))
    if options.top_k or options.top_p < 1:
        kept = np.sort(weights)[::-1][: options.top_k or None]
        totals = kept.cumsum(dtype=np.float64)
        weights[weights < kept[totals.searchsorted(options.top_p * totals[-1])]] = 0
    seed = None if options.seed is None else (options.seed % 2**64, position)
    # This is the Gumbel-max trick. Unlike a search of the cumulative weights, it is seldom upset by
    # the last bits of the logits, which vary with the batch.
    return int((weights / np.random.default_rng(seed).standard_exponential(len(weights))).argmax())
