"""Turns a whole answer into a stream's chunks, and back. Unknown fields are carried along."""

from typing import Any

import msgspec

from tercet.server.llm.proxy.completion import Completion, without
from tercet.server.openai.replies import DONE, event

_TEXTS = ("text", "content", "reasoning_content", "arguments")  # Each chunk has a part of these.
_INDEXED = ("choices", "tool_calls")  # A chunk adds to the item that has the same `index`.


def as_events(whole: dict[str, Any], completion: Completion) -> bytes:
    head, choices = without(whole, "usage"), whole["choices"]
    if completion.is_chat:
        head["object"] = "chat.completion.chunk"
        choices = [without(c, "message") | {"delta": _delta(c["message"])} for c in choices]
    chunks = [head | {"choices": choices}]
    if completion.wants_usage:
        usage = whole.get("usage")
        chunks[0]["usage"] = usage if completion.wants_usage_throughout else None
        chunks.append(head | {"choices": [], "usage": usage})
    return b"".join(event(msgspec.json.encode(chunk)) for chunk in chunks) + DONE


def _delta(message: dict[str, Any]) -> dict[str, Any]:
    calls = [call | {"index": at} for at, call in enumerate(message.get("tool_calls") or ())]
    return message | {"tool_calls": calls} if calls else message


class WholeAnswer:
    """Adds up the chunks of a stream."""

    def __init__(self) -> None:
        self._sum: dict[str, Any] = {"choices": []}

    def add(self, chunk: dict[str, Any]) -> None:
        _merge(self._sum, chunk)

    def finish(self, completion: Completion) -> dict[str, Any]:
        choices = sorted(self._sum["choices"], key=lambda choice: choice["index"])
        if not completion.is_chat:
            return self._sum | {"choices": choices}
        for choice in choices:
            message = choice["message"] = choice.pop("delta", {})
            for call in message.get("tool_calls") or ():
                del call["index"]
            message["content"] = message.get("content") or ""
        return self._sum | {"object": "chat.completion", "choices": choices}


def _merge(total: dict[str, Any], part: dict[str, Any]) -> None:
    for name, value in part.items():
        known = total.get(name)
        if known is None:
            total[name] = value
        elif isinstance(value, dict):
            _merge(known, value)
        elif isinstance(value, list) and name in _INDEXED:
            for item in value:
                same = next((old for old in known if old["index"] == item["index"]), None)
                if same is None:
                    known.append(item)
                else:
                    _merge(same, item)
        elif isinstance(value, list) or (isinstance(value, str) and name in _TEXTS):
            total[name] += value
        elif value is not None:
            total[name] = value
