"""The parts of a chat request: messages, tools and response formats."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tercet.model_repo.backends.llm.request import Grammar, Schema
from tercet.server.openai.errors import ApiError

Object = dict[str, Any]

_MAX_DEPTH = 64  # Templates, pickles and the grammar's compiler all recurse.
_MAX_SCHEMA_BYTES = 256 << 10
_NO_PARAMETERS: Object = {"type": "object", "properties": {}}
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


class TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class CalledFunction(msgspec.Struct):
    name: str
    arguments: str


class ToolCall(msgspec.Struct):
    id: str
    function: CalledFunction
    type: Literal["function"] = "function"

    def for_template(self) -> Object:
        """A template takes the arguments as an object, where OpenAI's API has them as text."""
        name, text = self.function.name, self.function.arguments
        try:
            arguments = msgspec.json.decode(text.strip() or "{}", type=Object)
        except (ValueError, RecursionError) as error:
            message = f"in 'messages', the arguments of a call of '{name[:100]}' are bad: {error}"
            raise ApiError(message, param="messages") from None
        check_depth(arguments, "messages")
        function = {"name": name, "arguments": arguments}
        return {"id": self.id, "type": self.type, "function": function}


class Message(msgspec.Struct, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None

    def __post_init__(self) -> None:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs 'content'")
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant message has 'tool_calls'")
        if self.tool_call_id is None and self.role == "tool":
            raise ValueError("a tool message needs 'tool_call_id'")

    def for_template(self) -> Object:
        """Templates test whether a key is there, so the result has no empty one."""
        role, content = "system" if self.role == "developer" else self.role, self.content or ""
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        calls = [call.for_template() for call in self.tool_calls or ()] or None
        rest = {"name": self.name, "tool_calls": calls, "tool_call_id": self.tool_call_id}
        return {"role": role, "content": text} | {k: v for k, v in rest.items() if v is not None}


class Function(msgspec.Struct):
    name: Annotated[str, Meta(pattern=r"^[a-zA-Z0-9_.:-]+$(?!\n)", max_length=128)]
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None

    def schema(self) -> Schema:
        """Unless its schema says otherwise, a function takes only the parameters that it lists."""
        schema = {"type": "object"} | (self.parameters or _NO_PARAMETERS)
        listed, required = schema.get("properties"), schema.get("required", [])
        is_plain = schema.keys() <= _PLAIN_KEYWORDS and isinstance(required, list)
        if is_plain and isinstance(listed, dict) and set(map(str, required)) <= listed.keys():
            schema["additionalProperties"] = False
        if schema["type"] != "object":
            message = f"in 'tools', the parameters of '{self.name}' must have the type 'object'"
            raise ApiError(message, param="tools")
        return _schema(schema, self.strict)


class Tool(msgspec.Struct):
    type: Literal["function"]
    function: Function

    def for_template(self) -> Object:
        function = self.function
        check_depth(parameters := function.parameters or _NO_PARAMETERS, "tools")
        shown = {"name": function.name, "description": function.description or ""}
        return {"type": self.type, "function": shown | {"parameters": parameters}}


class FunctionName(msgspec.Struct):
    name: str


class NamedTool(msgspec.Struct):
    type: Literal["function"]
    function: FunctionName


ToolChoice = Literal["none", "auto", "required"] | NamedTool


class JsonSchema(msgspec.Struct):
    schema: Object
    strict: bool | None = None


class ResponseFormat(msgspec.Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def __post_init__(self) -> None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("'json_schema' goes with the type 'json_schema', which needs it")

    def schema(self) -> Schema | None:
        if self.json_schema is None:
            return None if self.type == "text" else _schema({"type": "object"}, strict=True)
        check_depth(self.json_schema.schema, "response_format")
        return _schema(self.json_schema.schema, self.json_schema.strict)


class Conversation(msgspec.Struct):
    """What a chat template is given."""

    messages: list[Object]
    tools: list[Object]
    variables: Object

    @classmethod
    def of(cls, messages: list[Message], tools: list[Tool], variables: Object) -> "Conversation":
        check_depth(variables, name := "chat_template_kwargs")
        if taken := variables.keys() & {"messages", "tools"}:
            raise ApiError(f"'{name}' cannot set '{min(taken)}'", param=name)
        shown = [message.for_template() for message in _in_order_of_calls(messages)]
        return cls(shown, [tool.for_template() for tool in tools], variables)


def _in_order_of_calls(messages: list[Message]) -> list[Message]:
    """Sort each run of results. Most templates show no ids, so a model pairs them by position."""
    ordered: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            calls = ordered[-1].tool_calls if ordered else None
            ordered += _results_of(calls or [], run)
        else:
            ordered += run
    return ordered


def _results_of(calls: list[ToolCall], results: Iterable[Message]) -> list[Message]:
    places = defaultdict[str, deque[int]](deque)  # Some clients give every call the same id.
    for place, call in enumerate(calls):
        places[call.id].append(place)
    found: dict[int, Message] = {}
    for result in results:
        if not places[name := result.tool_call_id or ""]:
            problem = "answers no open call of the assistant message before it"
            message = f"in 'messages', the tool message for '{name[:100]}' {problem}"
            raise ApiError(message, param="messages")
        found[places[name].popleft()] = result
    for place, call in enumerate(calls):
        if place not in found:
            message = f"in 'messages', the call '{call.id[:100]}' has no tool message"
            raise ApiError(message, param="messages")
    return [found[place] for place in range(len(calls))]


def callable_functions(tools: list[Tool], choice: ToolChoice) -> list[Function]:
    """Return the functions that the answer may call. Raises `ApiError`."""
    functions = {tool.function.name: tool.function for tool in tools}
    if len(functions) < len(tools):
        raise ApiError("two of the 'tools' have the same name", param="tools")
    if isinstance(choice, NamedTool):
        if (name := choice.function.name) not in functions:
            message = f"'tool_choice' names '{name[:100]}', which is not among the 'tools'"
            raise ApiError(message, param="tool_choice")
        return [functions[name]]
    if choice == "required" and not tools:
        raise ApiError("'tool_choice' is 'required', but there are no 'tools'", param="tool_choice")
    return [] if choice == "none" else list(functions.values())


def grammar_of(
    answer: Schema | None, functions: list[Function], choice: ToolChoice, *, parallel: bool
) -> Grammar | None:
    """Return what the answer is held to, if anything. The model has yet to give its `form`."""
    is_forced = choice not in ("none", "auto")
    if not (is_forced or answer or any(function.strict for function in functions)):
        return None
    grammar = Grammar(
        None if is_forced else answer,
        tuple((function.name, function.schema()) for function in functions),
        allows_text=not (is_forced or answer),
        parallel=parallel,
    )
    if len(msgspec.msgpack.encode(grammar)) > _MAX_SCHEMA_BYTES:
        name = parameter_of(grammar)
        raise ApiError(f"the schemas in '{name}' exceed {_MAX_SCHEMA_BYTES} bytes", param=name)
    return grammar


def parameter_of(grammar: Grammar) -> str:
    """Name the parameter to blame for a grammar."""
    return "tools" if grammar.answer is None else "response_format"


def check_depth(value: Object, parameter: str) -> None:
    def inside(each: Object | list[Any]) -> Iterable[Any]:
        return each.values() if isinstance(each, dict) else each

    level: list[Any] = [value]
    for _ in range(_MAX_DEPTH):
        level = [item for each in level for item in inside(each) if isinstance(item, dict | list)]
        if not level:
            return
    raise ApiError(f"'{parameter}' is nested more than {_MAX_DEPTH} deep", param=parameter)


def _schema(schema: Object, strict: bool | None) -> Schema:
    return Schema(msgspec.json.encode(schema).decode(), bool(strict))
