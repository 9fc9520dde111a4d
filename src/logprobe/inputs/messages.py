"""One message as data sets store it, in the form that chat templates expect."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from logprobe.io.columns import listed

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # each template reads one of them
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")}
_ROLES |= {"environment": "environment", "human": "user", "prompter": "user"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai", "chatbot"), "assistant")
_ROLES |= dict.fromkeys(("function_call", "tool_call"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function_response", "tool_response"), "tool")
_TEXT_PARTS = (None, "text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")


class BadMessage(Exception):
    """Its message completes "The conversation has …", and says what to do."""


def messages_from(entries: list[Any]) -> list[Message]:
    """The Responses API stores the reasoning, the words and each call of one turn as items of their own."""
    messages: list[Message] = []
    is_open = False  # the last message is a turn that such an item has begun or continued
    for entry in entries:
        item = _from_item(entry)
        for message in _messages_in(item or entry):
            is_same_turn = bool(messages) and messages[-1]["role"] == message["role"] == "assistant"
            if is_same_turn and (is_open or item):
                message = _merged(messages.pop(), message)
            messages.append(message)
        is_open = bool(item) or (is_open and bool(messages) and messages[-1]["role"] == "assistant")
    return messages


def _from_item(item: Any) -> Message | None:
    """Return an item of the Responses API that has no role, as a stored message. None for anything else."""
    if not isinstance(item, Mapping) or item.get("role"):
        return None
    match item.get("type"):
        case "function_call":
            return {"role": "assistant", "content": "", "tool_calls": [{**item, "id": item.get("call_id")}]}
        case "function_call_output":
            return {"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")}
        case "reasoning":
            parts = item.get("content") or item.get("summary") or []
            return {"role": "assistant", "content": "", "reasoning": "\n\n".join(_Parts(parts).texts)}
    return None


def _merged(first: Message, second: Message) -> Message:
    added = ("content", "tool_calls", *REASONING_KEYS)
    return first | second | {key: first[key] + second[key] for key in added if key in first and key in second}


def _messages_in(stored: Any) -> list[Message]:
    """Mostly one. A stored message may also hold the results of tools, each of which is a message to a template."""
    if not isinstance(stored, Mapping):
        raise BadMessage('a message that is no object with a "role" and a "content". Correct it.')
    fields = {key: value for key, value in stored.items() if value is not None}
    named = fields.pop("role", None) or fields.pop("from", None)
    content = next((fields.pop(key) for key in ("content", "value", "parts") if key in fields), None)
    content = content or fields.pop("refusal", content)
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


def without_padding(messages: list[Any]) -> list[Any]:
    """A data set that is exported as JSON gives each object nulls for the keys of the others, even a user's message."""
    users = (each for each in messages if isinstance(each, Mapping) and each.get("role") in ("user", "system"))
    return plain(messages, any(each.get("tool_calls", ()) is None for each in users))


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
            self.texts.append(_text_of_part(part))
        elif kind in ("thinking", "reasoning"):
            self.thoughts.append(_text_of_part(part))
        elif kind == "redacted_thinking":  # it is encrypted, and no model but its writer could read it
            return
        elif kind == "tool_call":
            self.calls += _listed(part.get("value", part))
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
        return all(isinstance(part, Mapping) and _is_text_part(part) for part in content)
    return isinstance(content, str | None)


def _is_text_part(part: Mapping[str, Any]) -> bool:
    return part.keys() in ({"text"}, {"type", "text"}) or (part.keys() == {"type", "value"} and part["type"] == "text")


def _text_of_part(part: Mapping[str, Any]) -> str:
    keys = ("text", "content", "value", str(part.get("type")))
    text = next((part[key] for key in keys if part.get(key) is not None), None)
    return _text(text.get("value") if isinstance(text, Mapping) else text)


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
