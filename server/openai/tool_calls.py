"""Finds the calls of tools in an answer, as its text arrives.

A call is a JSON object that names one of the request's functions. It comes after `<tool_call>`, or
first in the answer, or right after another call, which covers every `CallForm`. Whatever turns out
not to be a call stays in the content. The result does not depend on how the text is cut up.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

import msgspec

from tercet.model_repo.backends.llm.request import CALL_END, CALL_START

_LONGEST_LEAD = 64
_PART_OF_TAG = "|".join(tag[:end] for tag in (CALL_START, CALL_END) for end in range(len(tag)))
_SEPARATORS = rf"(?:[\s\[\],;]|{CALL_START}|{CALL_END}|\[TOOL_CALLS\])*"
_PART_OF_MARK = "|".join(re.escape("[TOOL_CALLS]"[:end]) for end in range(2, 12))
# These match the text before a call, in whole or in part: first in the answer, and later in it.
_FIRST_LEAD = re.compile(_SEPARATORS)
_PART_OF_FIRST_LEAD = re.compile(rf"{_SEPARATORS}(?:{_PART_OF_TAG}|{_PART_OF_MARK})")
_LEAD = re.compile(rf"\s*{CALL_START}\s*")
_PART_OF_LEAD = re.compile(rf"\s*(?:{_PART_OF_TAG}|{CALL_START}\s*)")
_FIRST_KEY = re.compile(r'\{\s*"(?:name|type|arguments|parameters)"\s*:')
_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"]*)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)


@dataclass(slots=True)
class CallPart:
    index: int
    name: str | None  # Only a call's first part has it.
    arguments: str = ""


class _Call(msgspec.Struct):
    name: str
    arguments: dict[str, msgspec.Raw] | None = None
    parameters: dict[str, msgspec.Raw] | None = None


class CallParser:
    def __init__(self, names: Collection[str], *, parallel: bool) -> None:
        """Unless `parallel`, the calls after the first are dropped."""
        self.count = 0  # This many calls have begun.
        self._names = names
        self._parallel = parallel
        self._lead = ""  # This text is dropped if a call follows it.
        self._is_first = True  # There has been no content since the start, or since the last call.
        self._object: list[str] = []  # This may be a call. It is empty once that is known.
        self._depth = 0
        self._in_string = self._is_escaped = self._in_arguments = self._has_key = False
        self._content: list[str] = []
        self._parts: list[CallPart] = []

    @property
    def has_whole_calls(self) -> bool:
        """Whether there is a call, and none was cut off in its arguments."""
        is_cut_off = self._in_arguments and (self._parallel or self.count == 1)
        return self.count > 0 and not is_cut_off

    def feed(self, text: str, *, is_last: bool) -> tuple[str, list[CallPart]]:
        """Return the content that is now certain, and what each call has gained."""
        for character in text:
            if self._depth:
                self._read_object(character)
            else:
                self._read_text(character)
        if is_last and (self._object or not (self.count and self._is_first)):
            self._give_up()
        content, parts = "".join(self._content), self._parts
        self._content, self._parts = [], []
        return content, [part for part in parts if self._parallel or part.index == 0]

    def _read_text(self, character: str) -> None:
        if character == "{" and (_FIRST_LEAD if self._is_first else _LEAD).fullmatch(self._lead):
            self._object, self._depth, self._has_key = ["{"], 1, False
            return
        self._lead += character
        if self.count and self._is_first and self._lead.endswith(CALL_END):
            self._lead = ""
        while len(self._lead) > _LONGEST_LEAD or not self._may_lead():
            self._content.append(self._lead[0])
            self._lead, self._is_first = self._lead[1:], False

    def _may_lead(self) -> bool:
        return bool(
            (_PART_OF_FIRST_LEAD if self._is_first else _PART_OF_LEAD).fullmatch(self._lead)
        )

    def _read_object(self, character: str) -> None:
        is_syntax = not self._in_string
        if self._is_escaped:
            self._is_escaped = False
        elif character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._is_escaped = character == "\\"
        else:
            self._depth += (character == "{") - (character == "}")
        if self._in_arguments:
            if not self._parts:
                self._parts.append(CallPart(self.count - 1, None))
            self._parts[-1].arguments += character
            self._in_arguments = self._depth > 1
        elif self._object:
            self._object.append(character)
            if is_syntax:
                self._judge_object(character)

    def _judge_object(self, character: str) -> None:
        """Decide as early as possible, so that neither arguments nor a JSON answer are held up."""
        if character == ":" and not self._has_key:
            self._has_key = True
            if not _FIRST_KEY.fullmatch("".join(self._object)):
                self._give_up()
        elif character == "{" and self._depth == 2 and len(self._object) < 512:
            if (head := _HEAD.fullmatch("".join(self._object))) and head[1] in self._names:
                self._begin_call(head[1], "{")
                self._in_arguments = True
        elif not self._depth:  # Some models write the name last.
            try:
                call = msgspec.json.decode("".join(self._object), type=_Call)
            except (ValueError, RecursionError):
                return self._give_up()
            arguments = call.parameters if call.arguments is None else call.arguments
            if call.name not in self._names or (arguments is None and CALL_START not in self._lead):
                return self._give_up()
            self._begin_call(call.name, msgspec.json.encode(arguments or {}).decode())
        return None

    def _begin_call(self, name: str, arguments: str) -> None:
        self._parts.append(CallPart(self.count, name, arguments))
        self.count += 1
        self._lead, self._object, self._is_first = "", [], True

    def _give_up(self) -> None:
        self._content += self._lead, *self._object
        self._lead, self._object, self._depth, self._is_first = "", [], 0, False
