"""Holds an answer to a JSON schema, or to a call of a tool, with llguidance."""

import json
import re
from functools import lru_cache
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from tercet.model_repo.backends.llm.checkpoint import read_text
from tercet.model_repo.backends.llm.request import (
    CALL_END,
    CALL_START,
    CallForm,
    Details,
    Grammar,
    Logprob,
    Schema,
)
from tercet.model_repo.backends.llm.sampling import Score
from tercet.scheduler.errors import InferenceError

_KEPT_GRAMMARS = 16
_BAD_PATTERN = re.compile(r"regex parse error:\n +(.*)\n.*\nerror: (.*)")
_LIMITS = LLParserLimits(verbose_errors=False)
# With free whitespace, a weak model writes blank lines until it runs out of tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Matcher:
    """One answer's place in its grammar. llguidance's fuel bounds the work for each token."""

    def __init__(self, matcher: LLMatcher, size: int) -> None:
        self._matcher = matcher
        self._size = size

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    @property
    def problem(self) -> str:
        """Why the answer cannot go on, if it cannot."""
        return self._matcher.get_error().partition("\n")[0]


class Vocabulary:
    """A model's tokens as bytes. It takes time and memory, so it is loaded only when needed."""

    def __init__(self, model: Details) -> None:
        """Raises `InferenceError`."""
        self._size, self._can_end = model.vocabulary, bool(model.end_tokens)
        text = read_text(Path(model.folder, "tokenizer.json"))
        try:
            self._tokenizer = LLTokenizer(text, self._size, sorted(model.end_tokens) or None)
        except ValueError as error:
            message = f"this model's tokenizer allows no logprobs, schemas or forced tools: {error}"
            raise InferenceError(message) from None
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)

    def bytes_of(self, token: int) -> bytes:
        # llguidance marks special tokens with this byte, and so loses the token that is just that.
        return self._tokenizer.decode_bytes([token]) or b"\xff"

    def describe(self, score: Score) -> Logprob:
        top = [(self.bytes_of(token), logprob) for token, logprob in score.top]
        return Logprob(self.bytes_of(score.token), score.logprob, top)

    def matcher(self, grammar: Grammar) -> Matcher:
        """Compile a grammar, unless it was used lately. Raises `InferenceError`."""
        return Matcher(self._compiled(grammar).deep_copy(), self._size)

    def _compile(self, grammar: Grammar) -> LLMatcher:
        if not self._can_end:
            raise InferenceError("this model's config has no 'eos_token_id' to end an answer with")
        lark = "\n".join(self._rules(grammar))
        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # Some grammars prove too complex only here.
        if matcher.is_error():
            raise InferenceError(f"the schema cannot be enforced: {_cause(matcher.get_error())}")
        return matcher

    def _rules(self, grammar: Grammar) -> list[str]:
        """Write the grammar in llguidance's dialect of Lark."""
        starts, rules = [], []
        if grammar.answer is not None:
            starts.append("answer")
            rules.append(f"answer: {_json_rule(grammar.answer)}")
        if grammar.functions:
            starts.append("calls")
            rules += self._call_rules(grammar)
            key, calls = "parameters" if grammar.form is CallForm.BARE else "arguments", []
            for number, (name, schema) in enumerate(grammar.functions):
                # The lexer never backtracks. With one literal, a JSON answer that began as a call
                # does would have to become one.
                parts = "{", '"name"', ": ", f'"{name}"', ", ", f'"{key}"', ": "
                head = " ".join(map(json.dumps, parts))
                calls.append(f'{head} arguments{number} "}}"')
                rules.append(f"arguments{number}: {_json_rule(schema)}")
            rules.append(f"call: {' | '.join(calls)}")
        if grammar.allows_text:
            # Text must hold nothing that would be read as a call, which the grammar has not seen.
            tagged, first = f"(?s:.*){CALL_START}", r"[\s\[\],;]*(\{|\[TOOL_CALLS\])"
            rules.append(f"TEXT: /(?s:.+)/ & ~/({tagged}|{first})(?s:.*)/")
            thoughts = [*self._special("<think>"), *self._special("</think>")]
            rules.append(f"text: ({' | '.join(['TEXT', *thoughts])})*")
            starts.append("text")
        return [f"start: {' | '.join(starts)}", *rules]

    def _call_rules(self, grammar: Grammar) -> list[str]:
        def marker(text: str) -> str:
            return "".join(self._special(text)) or json.dumps(text)

        if grammar.form is CallForm.BARE:
            tag = "".join(f"{token}? " for token in self._special("<|python_tag|>"))
            return [f"calls: {tag}call"]
        if grammar.form is CallForm.LISTED:
            more = ' (", " call)*' if grammar.parallel else ""
            return [f'calls: {marker("[TOOL_CALLS]")} " "? "[" call{more} "]"']
        start = first = marker(CALL_START)
        rules = [rf'tagged: "\n" call "\n" {marker(CALL_END)}']
        if grammar.allows_text and self._special(CALL_START):
            first = f"text {start}"
        elif grammar.allows_text:
            first = "preamble"
            rules.append(rf"preamble[lazy]: /([^\s\[\],;{{](?s:.*))?{CALL_START}/")
        more = rf' ("\n" {start} tagged)*' if grammar.parallel else ""
        return [*rules, f"calls: {first} tagged{more}"]

    def _special(self, text: str) -> list[str]:
        """Return the rule for the special token that is spelt so, if the model has one."""
        tokens = self._tokenizer.tokenize_str(text, parse_special=True)
        is_special = len(tokens) == 1 and self._tokenizer.is_special_token(tokens[0])
        return [f"<[{tokens[0]}]>"] if is_special else []


def _cause(error: str) -> str:
    """Take the cause out of llguidance's message, which goes on to quote the grammar."""
    if found := _BAD_PATTERN.search(error):
        return f"in the pattern '{found[1][:100]}', {found[2]}"
    cause = error.partition("\n")[0].rpartition("JSON schema: ")[2]
    return "no answer can match it" if cause == "NoExtensionBias" else cause


def _json_rule(schema: Schema) -> str:
    options = _LAYOUT | {"lenient": not schema.strict, "coerce_one_of": not schema.strict}
    return f"%json {json.dumps(json.loads(schema.text) | {'x-guidance': options})}"
