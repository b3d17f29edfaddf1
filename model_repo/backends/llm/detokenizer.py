"""Turns generated tokens into text, and decides when a sequence has finished.

Text is returned only once it cannot change. So it never ends in part of a character, or in what may
turn out to be the start of a stop string.
"""

from collections.abc import Collection

from tercet.model_repo.backends.llm.request import GenerationRequest
from tercet.model_repo.backends.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"  # A tokenizer writes this for part of a character.


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        generation: GenerationRequest,
        max_tokens: int,
        end_tokens: Collection[int],
    ) -> None:
        self.tokens: list[int] = []
        self.finish_reason = ""
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._stops = generation.options.stop
        self._min_tokens = generation.options.min_tokens
        self._end_tokens = () if generation.options.ignore_eos else end_tokens
        # A token's text can depend on the tokens before it, as with a leading space.
        self._context = generation.prompt
        self._undecoded: list[int] = []  # These newest tokens end inside a character.
        self._decoded = 0  # They have given this many whole characters so far.
        self._held = ""  # This text may be the start of a stop string.
        self._ready: list[str] = []  # The next `take` returns this text.
        self._taken = 0  # `take` has returned this many tokens.

    def add(self, token: int) -> None:
        self.tokens.append(token)
        searched = len(self._held)
        if token in self._end_tokens:
            self.finish_reason = "stop"
        else:
            self._held += self._decode(token)
            if len(self.tokens) == self._max_tokens:
                self.finish_reason = "length"
        text = self._held
        stops = self._stops if len(self.tokens) > self._min_tokens else ()
        places = (text.find(stop, max(0, searched - len(stop) + 1)) for stop in stops)
        if found := [at for at in places if at >= 0]:
            self.finish_reason, end = "stop", min(found)
        elif self.finish_reason:
            end = len(text)
        else:
            starts = (at for at in range(len(text)) if self._begins_a_stop(text[at:]))
            end = next(starts, len(text))
        self._ready.append(text[:end])
        self._held = text[end:]

    def take(self) -> tuple[str, list[int]]:
        """Return the text and the tokens that are new since the last call."""
        text, tokens = "".join(self._ready), self.tokens[self._taken :]
        self._ready, self._taken = [], len(self.tokens)
        return text, tokens

    def _begins_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)

    def _decode(self, token: int) -> str:
        """Return the whole characters that a token adds.

        The tokenizer's own `DecodeStream` holds back all of a token that ends inside a character,
        which would hide a stop string, and lose text at the end.
        """
        self._undecoded.append(token)
        before = self._tokenizer.decode(self._context)
        text = self._tokenizer.decode(self._context + self._undecoded)
        follows = text.startswith(before)  # Or else it completes the prompt's last character.
        text = text[len(before if follows else before.rstrip(_REPLACEMENT)) :]
        whole = text.rstrip(_REPLACEMENT)
        new, self._decoded = whole[self._decoded :], max(self._decoded, len(whole))
        if whole and whole == text:
            self._context = self._undecoded if follows else self._context + self._undecoded
            self._undecoded, self._decoded = [], 0
        return new
