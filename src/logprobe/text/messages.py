"""One message as data sets store it, in the form that chat templates expect."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from logprobe.files.columns import listed

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # each template reads one of them
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")}
_ROLES |= {"environment": "environment", "human": "user", "prompter": "user"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai", "chatbot"), "assistant")
_ROLES |= dict.fromkeys(("function_call", "tool_call"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function_response", "tool_response"), "tool")
_TEXT_PARTS = {None: "text", "text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


class BadMessage(Exception):
    """Its message completes "The conversation has …", and says what to do."""


def messages_from(stored: Any) -> list[Message]:
    """Mostly one. A stored message may also hold the results of tools, each of which is a message to a template."""
    if not isinstance(stored, Mapping):
        raise BadMessage('a message that is no object with a "role" and a "content". Correct it.')
    fields = {key: value for key, value in stored.items() if value is not None}
    named = fields.pop("role", None) or fields.pop("from", None)
    content = fields.pop("content") if "content" in fields else fields.pop("value", None)
    if not isinstance(named, str):
        raise BadMessage('a message without a "role". Correct it.')
    named = named.strip().lower()
    if named not in _ROLES:
        raise BadMessage(f"the unknown role {named!r}. Call it system, user, assistant or tool.")
    if named in ("function_call", "tool_call"):  # ShareGPT writes the call as the message
        fields["tool_calls"] = content
        content = ""
    calls = _listed(fields.pop("tool_calls", [])) + _listed(fields.pop("function_call", []))
    thoughts = [fields.pop(key) for key in REASONING_KEYS if key in fields]
    if content is None and not (calls or thoughts) and not {"content", "value"} & stored.keys():
        raise BadMessage(f'a message without a "content", only {listed(stored)}. Correct it.')

    if _ROLES[named] in ("tool", "function", "ipython") and not _is_text(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    parts = _Parts(content)
    message = fields | {"role": _ROLES[named], "content": "".join(parts.texts)}
    if calls := calls + parts.calls:
        message["tool_calls"] = list(map(_call, calls))
    if reasoning := next(filter(None, thoughts), "") or "".join(parts.thoughts):
        message |= dict.fromkeys(REASONING_KEYS, _text(reasoning))
    if "weight" in message:
        message["weight"] = _weight(message["weight"])
    is_only_results = parts.results and not parts.texts
    return parts.results if is_only_results else [*parts.results, message]


def plain(value: Any, is_padded: bool = False) -> Any:
    """Lists for arrays. Arrow gives those, and pads each object in them with nulls for the keys of the others."""
    if isinstance(value, list | tuple | np.ndarray):
        return [plain(item, is_padded or isinstance(value, np.ndarray)) for item in value]
    if isinstance(value, Mapping):
        return {key: plain(item, is_padded) for key, item in value.items() if not (is_padded and item is None)}
    return value.item() if isinstance(value, np.generic) else value


class _Parts:
    """A message's content, which may be a list of parts, sorted by kind."""

    def __init__(self, content: Any) -> None:
        self.texts: list[str] = []
        self.thoughts: list[str] = []
        self.calls: list[Any] = []
        self.results: list[Message] = []
        if content is not None:
            for part in content if isinstance(content, list) else [content]:
                self._add(part)

    def _add(self, part: Any) -> None:
        if not isinstance(part, Mapping):
            self.texts.append(_text(part))
            return
        kind = part.get("type")
        if not isinstance(kind, str | None):
            kind = repr(kind)
        if kind in _TEXT_PARTS:
            self.texts.append(_text(part.get(_TEXT_PARTS[kind], part.get("content"))))
        elif kind in ("thinking", "reasoning"):
            self.thoughts.append(_text(part.get(kind, part.get("text"))))
        elif kind == "tool_use":
            self.calls.append({"id": part.get("id"), "name": part.get("name"), "arguments": part.get("input")})
        elif kind == "tool_result":
            result = "".join(_Parts(part.get("content")).texts)
            self.results.append({"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": result})
        else:
            raise BadMessage(f"a part of the type {kind!r}, and only text can be scored. Leave that conversation out.")


def _is_text(content: Any) -> bool:
    """Whether it is a string or parts of text, and not the data that a tool has returned."""
    if isinstance(content, list) and content:
        return all(isinstance(part, Mapping) and "text" in part and part.keys() <= {"type", "text"} for part in content)
    return isinstance(content, str | None)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise BadMessage('a message whose "content" is not text. Correct it.')
    return value


def _weight(value: Any) -> int:
    if value not in (0, 1, "0", "1"):
        raise BadMessage(f"a message of weight {value!r}. Use 0 for context, or 1 for a turn to score.")
    return int(value)


def _listed(calls: Any) -> list[Any]:
    calls = _from_json(calls) or []
    return calls if isinstance(calls, list) else [calls]


def _call(stored: Any) -> dict[str, Any]:
    """OpenAI stores the arguments as JSON, which a template would write as JSON once more."""
    function = (stored.get("function") or stored) if isinstance(stored, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BadMessage('a tool call without a "name". Correct it.')
    arguments = _from_json(function.get("arguments", function.get("parameters")))
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}
    return call if stored.get("id") is None else {"id": stored["id"]} | call


def _from_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
