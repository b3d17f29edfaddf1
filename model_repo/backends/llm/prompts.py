"""Turns text and conversations into token ids."""

import json
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import msgspec
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tercet.model_repo.backends.llm.checkpoint import read_json, read_text
from tercet.model_repo.backends.llm.request import TooLong
from tercet.model_repo.backends.tokenizer import parse_tokenizer
from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.scheduler.errors import InferenceError


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Templates(msgspec.Struct):
    chat_template: str | list[_NamedTemplate] | None = None


class Prompts:
    """A model's tokenizer and chat template. Any thread may use it. Raises `InferenceError`."""

    def __init__(self, folder: Path, longest: int) -> None:
        """Read the tokenizer's files. Raises `LoadError`."""
        file = folder / "tokenizer.json"
        try:
            self.tokenizer = parse_tokenizer(read_text(file))
        except ValueError as error:
            raise LoadError(Problem(str(error), file=str(file))) from None
        file = folder / "tokenizer_config.json"
        config = read_json(file, dict[str, Any]) if file.exists() else {}
        self._template = _chat_template(file)
        self._special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self._longest = longest
        # Text that is longer than this cannot fit, so it is refused without being tokenized.
        self._most_characters = longest * max(map(len, self.tokenizer.get_vocab()))

    def of_text(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if len(text) > self._most_characters:
            raise TooLong(self._longest, f"the prompt has {len(text)} characters")
        return self.tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids

    def of_chat(self, messages: Sequence[dict[str, str]]) -> list[int]:
        if self._template is None:
            raise InferenceError("this model has no chat template: send it a plain prompt")
        if len(messages) > self._longest:
            raise TooLong(self._longest, f"there are {len(messages)} messages")
        try:
            text = self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, **self._special_tokens
            )
        except jinja2.TemplateError as error:
            raise InferenceError(f"the chat template refuses these messages: {error}") from None
        return self.of_text(text, add_special_tokens=False)  # The template has written them.


def _chat_template(file: Path) -> jinja2.Template | None:
    """Compile chat_template.jinja, or else the template in the tokenizer's config `file`."""
    source: str | list[_NamedTemplate] | None = None
    if (own_file := file.with_name("chat_template.jinja")).exists():
        file, source = own_file, read_text(own_file)
    elif file.exists():
        source = read_json(file, _Templates).chat_template
    if isinstance(source, list):
        source = {entry.name: entry.template for entry in source}.get("default")
    if source is None:
        return None
    # Chat templates expect these settings and functions, which transformers gives them.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False} | options
    )
    functions = {"raise_exception": _refuse, "strftime_now": lambda f: datetime.now().strftime(f)}
    try:
        return environment.from_string(source, functions)
    except jinja2.TemplateSyntaxError as error:
        message = f"line {error.lineno} of the chat template: {error.message}"
        raise LoadError(Problem(message, file=str(file))) from None


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
