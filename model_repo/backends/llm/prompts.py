"""Turns text and conversations into token ids."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tercet.model_repo.backends.llm.chat_template import ChatTemplate, Message, Tool
from tercet.model_repo.backends.llm.checkpoint import read_text
from tercet.model_repo.backends.llm.request import TooLong
from tercet.model_repo.backends.tokenizer import parse_tokenizer
from tercet.model_repo.ipc.problems import LoadError, Problem


class Prompts:
    """A model's tokenizer and chat template. Any thread may use it. Raises `InferenceError`."""

    def __init__(self, folder: Path, longest: int) -> None:
        """Read the tokenizer's files. Raises `LoadError`."""
        file = folder / "tokenizer.json"
        try:
            self.tokenizer = parse_tokenizer(read_text(file))
        except ValueError as error:
            raise LoadError(Problem(str(error), file=str(file))) from None
        self.template = ChatTemplate(folder)
        self._longest = longest
        # Text that is longer than this cannot fit, so it is refused without being tokenized.
        self._most_characters = longest * max(map(len, self.tokenizer.get_vocab()))

    def of_text(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if len(text) > self._most_characters:
            raise TooLong(self._longest, f"the prompt has {len(text)} characters")
        return self.tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids

    def of_chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
        *,
        add_special_tokens: bool = False,  # The template writes them.
    ) -> list[int]:
        if len(messages) > self._longest:
            raise TooLong(self._longest, f"there are {len(messages)} messages")
        text = self.template.render(messages, tools, variables or {})
        return self.of_text(text, add_special_tokens=add_special_tokens)
