"""Chooses a sequence's tokens from the logits, and scores them.

The options have vLLM's meanings, and apply in its order: the grammar, `min_tokens`, `logit_bias`,
the penalties, the temperature, `min_p`, `top_k` and `top_p`. Logprobs are the model's own, from
before all of those.
"""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tercet.model_repo.backends.llm.request import GenerationRequest, Options

Floats = NDArray[np.float32]

_MIN_TEMPERATURE = 1e-5
_LARGEST = np.finfo(np.float32).max / 2


class Score(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]  # These are the likeliest tokens, with the likeliest first.


class Constraint(Protocol):
    def allowed(self) -> NDArray[np.bool_]:
        """Return whether each token may come next."""

    def advance(self, token: int) -> None: ...


class Sampler:
    """One sequence's state. The step's thread uses it, and the event loop does between steps."""

    def __init__(
        self,
        request: GenerationRequest,
        end_tokens: Collection[int] = (),
        constraint: Constraint | None = None,
    ) -> None:
        self.scores: list[Score] = []  # Its reader empties this.
        self._request = request
        self._options = options = request.options
        self._end_tokens = list(end_tokens)
        self._constraint = constraint
        self._counts: Counter[int] = Counter()
        self._generated = 0
        self._seen = set(request.prompt if options.repetition_penalty != 1 else ())
        self._scored = 0 if request.scores_prompt else len(request.prompt) - 1

    @property
    def next_position(self) -> int:
        """The first position whose logits are still needed. Those score the token after it."""
        return self._scored + self._generated

    def read(self, logits: Floats, end: int) -> int | None:
        """Take the logits of the positions before `end`. Return the next token, if they give it."""
        prompt = self._request.prompt
        for position, row in enumerate(logits, end - len(logits)):
            if position < self.next_position:
                continue
            if position < len(prompt) - 1:
                self._score(row, prompt[position + 1])
                self._scored += 1
            else:
                token = sample(self._adjusted(row), self._options, end)
                self._score(row, token)
                self.accept(token)
                return token
        return None

    def accept(self, token: int) -> None:
        """Note a token of the answer, which a context server may have chosen."""
        self._generated += 1
        self._counts[token] += 1
        self._seen.add(token)
        if self._constraint is not None:
            self._constraint.advance(token)

    def _adjusted(self, logits: Floats) -> Floats:
        options, logits = self._options, logits.copy()
        if bias := self._request.logit_bias:
            logits[list(bias)] += list(bias.values())
        if (penalty := options.repetition_penalty) != 1:
            seen = list(self._seen)
            values = logits[seen].astype(np.float64)
            values = np.where(values > 0, values / penalty, values * penalty)
            logits[seen] = values.clip(-_LARGEST, _LARGEST)
        if self._counts and (options.frequency_penalty or options.presence_penalty):
            counts = np.array(list(self._counts.values()), np.float32)
            penalties = options.frequency_penalty * counts + options.presence_penalty
            logits[list(self._counts)] -= penalties
        if self._generated < options.min_tokens:
            # This is finite, so that an answer still ends if its grammar allows nothing else.
            logits[self._end_tokens] = -_LARGEST
        if self._constraint is not None:
            logits[~self._constraint.allowed()] = -np.inf
        return logits

    def _score(self, logits: Floats, token: int) -> None:
        if (count := self._request.logprobs) is None:
            return
        shifted = logits - logits.max()
        logprobs = shifted - np.log(np.exp(shifted).sum())
        count = min(count, len(logits))
        best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
        top = [(each, float(logprobs[each])) for each in best]
        top.sort(key=lambda pair: (-pair[1], pair[0]))
        self.scores.append(Score(token, float(logprobs[token]), top))


def sample(logits: Floats, options: Options, position: int) -> int:
    """Draw a token. Any server draws the same one for the same seed and position."""
    if options.temperature < _MIN_TEMPERATURE:
        return int(logits.argmax())
    with np.errstate(over="ignore"):
        weights = np.exp((logits - logits.max()) / np.float32(options.temperature))
    if options.min_p:
        weights[weights < options.min_p] = 0  # The likeliest token's weight is 1.
    if options.top_k > 0 or options.top_p < 1:
        kept = np.sort(weights)[::-1][: max(options.top_k, 0) or None]
        totals = kept.cumsum(dtype=np.float64)
        weights[weights < kept[totals.searchsorted(options.top_p * totals[-1])]] = 0
    seed = None if options.seed is None else (options.seed % 2**64, position)
    # This is the Gumbel-max trick. Unlike a search of the cumulative weights, it is seldom upset by
    # the last bits of the logits, which vary with the batch.
    return int((weights / np.random.default_rng(seed).standard_exponential(len(weights))).argmax())
