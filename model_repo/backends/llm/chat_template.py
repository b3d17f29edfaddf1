"""Writes a conversation as text, with a model's chat template.

A template shows how its model writes a tool call, so one sample conversation tells which form the
model knows. A model that knows none of them is taught the tagged form, in its system message.
"""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import msgspec
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tercet.model_repo.backends.llm.checkpoint import read_json, read_text
from tercet.model_repo.backends.llm.request import CALL_END, CALL_START, CallForm
from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.scheduler.errors import InferenceError

Message = dict[str, Any]  # Messages and tools have the shapes that transformers gives a template.
Tool = dict[str, Any]

_SAMPLE = "tercet_sample"
_SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": _SAMPLE,
        "description": f"{_SAMPLE} description",
        "parameters": {"type": "object", "properties": {}},
    },
}
_SAMPLE_CALL = {"id": "a" * 9, "type": "function", "function": {"name": _SAMPLE, "arguments": {}}}
_QUESTION = {"role": "user", "content": "Hello"}
_FORMS = {
    CallForm.TAGGED: rf'{CALL_START}\s*\{{"name": "{_SAMPLE}", "arguments": ',
    CallForm.LISTED: rf'\[TOOL_CALLS\] ?\[\{{"name": "{_SAMPLE}", "arguments": ',
    CallForm.BARE: rf'\{{"name": "{_SAMPLE}", "parameters": ',
}
_INSTRUCTIONS = f"""\
You can call these functions:
<tools>
%s
</tools>

To call one, answer like this. Its result will come back between <tool_response> tags.
{CALL_START}
{{"name": <the function's name>, "arguments": <a JSON object>}}
{CALL_END}"""


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Templates(msgspec.Struct):
    chat_template: str | list[_NamedTemplate] | None = None


class ChatTemplate:
    def __init__(self, folder: Path) -> None:
        """Compile the folder's templates, if it has any. Raises `LoadError`."""
        file = folder / "tokenizer_config.json"
        config = read_json(file, dict[str, Any]) if file.exists() else {}
        self._special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self._default, self._for_tools = _read_templates(file)
        self._own_form = self._find_form()
        self.call_form = self._own_form or CallForm.TAGGED
        system = {"role": "system", "content": _SAMPLE}
        self._has_system_role = _SAMPLE in self._try(self._default, [system, _QUESTION])

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool], variables: Mapping[str, Any]
    ) -> str:
        """Write the prompt for the assistant's next message. Raises `InferenceError`."""
        template, shown = self._default, list(tools) or None
        if tools or any("tool_calls" in each or each.get("role") == "tool" for each in messages):
            if self._own_form is None:
                messages, shown = self._as_plain_chat(messages, tools), None
            elif self._for_tools is not None:
                template, shown = self._for_tools, list(tools)
            if self._own_form is CallForm.LISTED:
                messages = [_with_short_ids(each) for each in messages]
        return self._render(template, messages, {**variables, "tools": shown})

    def _render(
        self,
        template: jinja2.Template | None,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
    ) -> str:
        if template is None:
            raise InferenceError("this model has no chat template: send it a plain prompt")
        defaults = {"add_generation_prompt": True, "tools": None, **self._special_tokens}
        try:
            return template.render({**defaults, **variables, "messages": messages})
        except Exception as error:  # A template is code, and the caller chooses its values.
            raise InferenceError(f"the chat template refuses these messages: {error}") from None

    def _try(self, template: jinja2.Template | None, messages: list[Any], **variables: Any) -> str:
        with suppress(InferenceError):
            return self._render(template, messages, variables)
        return ""

    def _find_form(self) -> CallForm | None:
        messages = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_SAMPLE_CALL]}]
        text = self._try(self._for_tools or self._default, messages, tools=[_SAMPLE_TOOL])
        if f"{_SAMPLE} description" not in text:
            return None
        return next((form for form, pattern in _FORMS.items() if re.search(pattern, text)), None)

    def _as_plain_chat(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
        """Spell out the tools, the calls and their results in messages that any template takes."""
        turns: list[tuple[Message, list[str]]] = []
        for message in messages:
            parts = [message["content"]]
            for call in message.get("tool_calls", ()):
                parts.append(f"{CALL_START}\n{_to_json(call['function'])}\n{CALL_END}")
            if message["role"] == "tool":
                parts = [f"<tool_response>\n{message['content']}\n</tool_response>"]
                message = {"role": "user"}
            if turns and turns[-1][0]["role"] == message["role"] == "user":
                turns[-1][1].extend(parts)  # Many templates want the roles to alternate.
            else:
                turns.append(({k: v for k, v in message.items() if k != "tool_calls"}, parts))
        if tools:
            instructions = _INSTRUCTIONS % "\n".join(map(_to_json, tools))
            if turns[0][0]["role"] == "system":
                turns[0][1].append(f"\n{instructions}")
            elif self._has_system_role:
                turns.insert(0, ({"role": "system"}, [instructions]))
            else:
                turns[0][1].insert(0, f"{instructions}\n")
        return [head | {"content": "\n".join(filter(None, parts))} for head, parts in turns]


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates refuse a call's id unless it is nine letters or digits."""

    def short(name: str) -> str:
        return hashlib.sha256(name.encode()).hexdigest()[:9]

    if "tool_call_id" in message:
        return message | {"tool_call_id": short(message["tool_call_id"])}
    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in calls]}
    return message


def _read_templates(config: Path) -> list[jinja2.Template | None]:
    """Return the default template and the one for tools. Their own files win over the config."""
    listed = read_json(config, _Templates).chat_template if config.exists() else None
    named: dict[str, str | None] = {"default": listed} if isinstance(listed, str) else {}
    if isinstance(listed, list):
        named = {entry.name: entry.template for entry in listed}
    files = {
        "default": "chat_template.jinja",
        "tool_use": "additional_chat_templates/tool_use.jinja",
    }
    templates = []
    for name, path in files.items():
        file = config.parent / path
        file, source = (file, read_text(file)) if file.exists() else (config, named.get(name))
        templates.append(None if source is None else _compile(source, file))
    return templates


def _compile(source: str, file: Path) -> jinja2.Template:
    # Chat templates expect these settings and functions, which transformers gives them.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    functions = {"raise_exception": _refuse, "strftime_now": lambda f: datetime.now().strftime(f)}
    try:
        return environment.from_string(source, functions)
    except jinja2.TemplateSyntaxError as error:
        message = f"line {error.lineno} of the chat template: {error.message}"
        raise LoadError(Problem(message, file=str(file))) from None


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
