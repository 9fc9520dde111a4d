"""Messages as data sets and APIs store them, put into the one form that chat templates expect."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from logprobe.inputs.cells import BadCell
from logprobe.io.columns import listed

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # each template reads one of them
# A user's message with images or recordings has a mark in its content for each, and under this key their parts.
MEDIA = "_media"
MARKS = {"image": "\ufdd0", "audio": "\ufdd1"}  # Unicode keeps these from ever being characters
_MEDIA_PARTS = {form.format(kind): kind for kind in MARKS for form in ("{}", "{}_url", "input_{}")}
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")}
_ROLES |= {"environment": "environment", "human": "user", "prompter": "user"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai", "chatbot"), "assistant")
_ROLES |= dict.fromkeys(("function_call", "tool_call"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function_response", "tool_response"), "tool")
_TEXT_PARTS = (None, "text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")


def normalize_messages(entries: list[Any]) -> list[Message]:
    """Return the messages. The Responses API stores a turn's reasoning, words and calls apart, and they are merged."""
    messages: list[Message] = []
    is_open = False  # the last message is a turn that such an item has begun or continued
    for entry in entries:
        item = _from_item(entry)
        for message in _normalize(item or entry):
            is_same_turn = bool(messages) and messages[-1]["role"] == message["role"] == "assistant"
            if is_same_turn and (is_open or item):
                message = _merge(messages.pop(), message)
            messages.append(message)
        is_open = bool(item) or (is_open and bool(messages) and messages[-1]["role"] == "assistant")
    return messages


def _from_item(item: Any) -> Message | None:
    """Return an item of the Responses API that has no role, as a stored message. Return None otherwise."""
    if not isinstance(item, Mapping) or item.get("role"):
        return None
    match item.get("type"):
        case "function_call":
            return {"role": "assistant", "content": "", "tool_calls": [{**item, "id": item.get("call_id")}]}
        case "function_call_output":
            return {"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")}
        case "reasoning":
            parts = item.get("content") or item.get("summary") or []
            return {"role": "assistant", "content": "", "reasoning": "\n\n".join(_Content(parts).texts)}
    return None


def _merge(first: Message, second: Message) -> Message:
    added = ("content", "tool_calls", *REASONING_KEYS)
    return first | second | {key: first[key] + second[key] for key in added if key in first and key in second}


def _normalize(stored: Any) -> list[Message]:
    """Return a stored message, after any results of tools that it holds, each of which is a message to a template."""
    if not isinstance(stored, Mapping):
        raise BadCell('{subject} has a message that is no object with a "role" and a "content". Correct it.')
    fields = {key: value for key, value in stored.items() if value is not None}
    named = fields.pop("role", None) or fields.pop("from", None)
    content = next((fields.pop(key) for key in ("content", "value", "parts") if key in fields), None)
    content = content or fields.pop("refusal", content)
    if not isinstance(named, str):
        raise BadCell('{subject} has a message without a "role". Correct it.')
    named = named.strip().lower()
    if named not in _ROLES:
        raise BadCell("{subject} has the unknown role {role!r}. Call it system, user, assistant or tool.", role=named)
    if named in ("function_call", "tool_call"):  # ShareGPT writes the call as the message
        fields["tool_calls"] = content
        content = ""
    calls = _as_list(fields.pop("tool_calls", [])) + _as_list(fields.pop("function_call", []))
    thoughts = [fields.pop(key) for key in REASONING_KEYS if key in fields]
    if content is None and not (calls or thoughts) and not {"content", "value"} & stored.keys():
        raise BadCell('{subject} has a message without a "content", only {keys}. Correct it.', keys=listed(stored))

    if _ROLES[named] in ("tool", "function", "ipython") and not _is_text(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    parts = _Content(content, takes_media=_ROLES[named] == "user")
    message = fields | {"role": _ROLES[named], "content": "".join(parts.texts)}
    if parts.media:
        message[MEDIA] = parts.media
    if calls := calls + parts.calls:
        message["tool_calls"] = list(map(_normalize_call, calls))
    if reasoning := next(filter(None, thoughts), "") or "".join(parts.thoughts):
        message |= dict.fromkeys(REASONING_KEYS, _text(reasoning))
    if "weight" in message:
        message["weight"] = _weight(message["weight"])
    is_only_results = parts.results and not parts.texts
    return parts.results if is_only_results else [*parts.results, message]


def to_python(value: Any, is_padded: bool = False) -> Any:
    """Return a value with lists for Arrow's arrays, whose objects are padded with nulls for the keys of the others."""
    if isinstance(value, list | tuple | np.ndarray):
        return [to_python(item, is_padded or isinstance(value, np.ndarray)) for item in value]
    if isinstance(value, Mapping):
        return {key: to_python(item, is_padded) for key, item in value.items() if not (is_padded and item is None)}
    return value.item() if isinstance(value, np.generic) else value


def drop_null_padding(messages: list[Any]) -> list[Any]:
    """Remove the nulls that an export as JSON has padded messages with. A user's null `tool_calls` shows them."""
    users = (each for each in messages if isinstance(each, Mapping) and each.get("role") in ("user", "system"))
    return to_python(messages, any(each.get("tool_calls", ()) is None for each in users))


class _Content:
    """A message's content, which may be a list of parts, sorted by kind."""

    def __init__(self, content: Any, takes_media: bool = False) -> None:
        self._takes_media = takes_media
        self.media: list[tuple[str, Any]] = []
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
        elif kind in _MEDIA_PARTS and self._takes_media:
            self.texts.append(MARKS[_MEDIA_PARTS[kind]])
            self.media.append((_MEDIA_PARTS[kind], part))
        elif kind in ("thinking", "reasoning"):
            self.thoughts.append(_text_of_part(part))
        elif kind == "redacted_thinking":  # it is encrypted, and no model but its writer could read it
            return
        elif kind == "tool_call":
            self.calls += _as_list(part.get("value", part))
        elif kind == "tool_use":
            self.calls.append({"id": part.get("id"), "name": part.get("name"), "arguments": part.get("input")})
        elif kind == "tool_result":
            result = "".join(_Content(part.get("content")).texts)
            self.results.append({"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": result})
        else:
            raise BadCell(
                "{subject} has a part of the type {type!r}, and only text can be scored, after a user's text, images "
                "and recordings. Leave that conversation out.",
                type=kind,
            )


def _is_text(content: Any) -> bool:
    """Tell whether content is a string or parts of text, and not the data that a tool has returned."""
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
        raise BadCell('{subject} has a message whose "content" is not text. Correct it.')
    return value


def _weight(value: Any) -> int:
    if value not in (0, 1, "0", "1"):
        wording = "{subject} has a message of weight {weight!r}. Use 0 for context, or 1 for a turn to score."
        raise BadCell(wording, weight=value)
    return int(value)


def _as_list(calls: Any) -> list[Any]:
    calls = _from_json(calls) or []
    return calls if isinstance(calls, list) else [calls]


def _normalize_call(stored: Any) -> dict[str, Any]:
    """Return a tool call with its arguments parsed. OpenAI stores JSON, which a template would encode once more."""
    function = (stored.get("function") or stored) if isinstance(stored, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BadCell('{subject} has a tool call without a "name". Correct it.')
    arguments = _from_json(function.get("arguments", function.get("parameters")))
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}
    return call if stored.get("id") is None else {"id": stored["id"]} | call


def _from_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
