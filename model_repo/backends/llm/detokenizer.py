"""From generated tokens to text, and when to stop.

Text is given out only once it is sure to stand: never part of a character, and never what may yet
turn out to be the start of a stop string.
"""

from collections.abc import Collection

from tercet.model_repo.backends.llm.request import GenerationRequest
from tercet.model_repo.backends.tokenizer import Tokenizer

_BROKEN = "\ufffd"  # What a tokenizer writes for part of a character.


class Answer:
    def __init__(
        self, tokenizer: Tokenizer, order: GenerationRequest, most: int, end_tokens: Collection[int]
    ) -> None:
        self.tokens: list[int] = []
        self.finish_reason = ""
        self._tokenizer = tokenizer
        self._most = most
        self._stops = order.options.stop
        self._end_tokens = () if order.options.ignore_eos else end_tokens
        # How a token is spelt can depend on those before it, as with a leading space.
        self._context = order.prompt
        self._unspelt: list[int] = []  # The newest tokens, if they end inside a character.
        self._spelt = 0  # How many whole characters those have given so far.
        self._held = ""  # Text that may be the start of a stop string.
        self._sure: list[str] = []  # Text for the next `take`.
        self._taken = 0  # How many tokens `take` has returned.

    def add(self, token: int) -> None:
        self.tokens.append(token)
        if token in self._end_tokens:
            self.finish_reason = "stop"
        else:
            self._held += self._spell(token)
            if len(self.tokens) == self._most:
                self.finish_reason = "length"
        text = self._held
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.finish_reason, end = "stop", min(found)
        elif self.finish_reason:
            end = len(text)
        else:
            starts = (at for at in range(len(text)) if self._begins_a_stop(text[at:]))
            end = next(starts, len(text))
        self._sure.append(text[:end])
        self._held = text[end:]

    def take(self) -> tuple[str, list[int]]:
        """The text and the tokens that are new since the last call."""
        text, tokens = "".join(self._sure), self.tokens[self._taken :]
        self._sure, self._taken = [], len(self.tokens)
        return text, tokens

    def _begins_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)

    def _spell(self, token: int) -> str:
        """The whole characters that a token adds.

        The tokenizer's own `DecodeStream` holds back all of a token that ends inside a character,
        which would hide a stop string, and lose text at the end.
        """
        self._unspelt.append(token)
        before = self._tokenizer.decode(self._context)
        text = self._tokenizer.decode(self._context + self._unspelt)
        follows = text.startswith(before)  # Or else it completes the prompt's last character.
        text = text[len(before if follows else before.rstrip(_BROKEN)) :]
        whole = text.rstrip(_BROKEN)
        new, self._spelt = whole[self._spelt :], max(self._spelt, len(whole))
        if whole and whole == text:
            self._context = self._unspelt if follows else self._context + self._unspelt
            self._unspelt, self._spelt = [], 0
        return new
