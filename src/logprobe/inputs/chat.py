"""Conversations as data sets store them."""

import ast
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from logprobe.core.errors import LogprobeError
from logprobe.inputs.messages import BadMessage, Message, messages_from, plain, without_padding
from logprobe.io.formats.json import are_messages

# These are arguments of transformers' own function. One would even run a template that came with the data.
_NO_VARIABLES = re.compile(
    r"conversations?|messages|tools|chat_template|add_generation_prompt|continue_final_message|tokenize.*|return_.*"
)


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None  # that the model may call
    options: dict[str, Any] = field(default_factory=dict)  # variables of the chat template, such as enable_thinking

    @property
    def turns(self) -> list[int]:
        """The messages to score."""
        return [i for i, message in enumerate(self.messages) if is_turn(message)]


def is_turn(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def is_conversation(cell: Any) -> bool:
    """Whether a cell is a list of messages, or one as JSON or as pandas writes it to a CSV file."""
    return are_messages(_parsed(cell))


def is_blank(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else pd.isna(cell) is True


def messages_in(cell: Any, place: str) -> list[Message]:
    """An empty cell has none."""
    stored = _parsed(cell)
    if stored is None and not is_blank(cell):
        raise LogprobeError(f'{place} is not a list of messages. Write it as [{{"role": "user", "content": "…"}}, …].')
    try:
        return messages_from(without_padding(plain(cell if isinstance(cell, np.ndarray) else stored or [])))
    except BadMessage as error:
        raise LogprobeError(f"{place} has {error}") from None


def reply_in(cell: Any, place: str) -> list[Message]:
    """What follows a prompt: messages, or the assistant's answer as a string."""
    if isinstance(cell, str) and not is_conversation(cell):
        return [{"role": "assistant", "content": cell}]
    return messages_in(cell, place)


def prompt_in(cell: Any, place: str) -> list[Message]:
    """Messages, or the user's as a string. An assistant's turn among them is context."""
    if isinstance(cell, str) and cell.strip() and not is_conversation(cell):
        return [{"role": "user", "content": cell}]
    return list(map(as_context, messages_in(cell, place)))


def as_context(message: Message) -> Message:
    return message | {"weight": 0} if message["role"] == "assistant" else message


def after_prompt(prompt: list[Message], reply: list[Message]) -> list[Message]:
    """Some data sets repeat the prompt at the start of each reply, and may put a system message before it."""
    if not reply:
        return []
    questions = [message["content"].strip() for message in reply if message["role"] == "user"]
    if len(prompt) == 1 and prompt[0]["role"] == "user" and prompt[0]["content"].strip() in questions:
        return reply
    for start in (0, int(reply[0]["role"] == "system")):
        if list(map(as_context, reply[start : start + len(prompt)])) == prompt:
            return [*reply[:start], *prompt, *reply[start + len(prompt) :]]
    return prompt + reply


def tools_in(cell: Any, place: str) -> list[Any] | None:
    if "{" not in str(cell):  # it is empty, or only names them
        return None
    stored = _parsed(cell)
    if stored is not None:
        stored = plain(cell if isinstance(cell, np.ndarray) else stored)
    if stored is None or not all(isinstance(tool, dict) for tool in stored):
        raise LogprobeError(f"{place}: 'tools' is not a list of JSON schemas. Correct it, or rename the column.")
    return stored or None


def system_in(cell: Any, place: str) -> str:
    """Return a system message's text, which Anthropic's API also takes as a list of parts."""
    parts = _parsed(cell)
    if isinstance(cell, str) and not (parts and all(isinstance(part, Mapping) and "text" in part for part in parts)):
        return cell
    if parts is None:
        raise LogprobeError(f"{place}: 'system' is not text. Correct it, or rename the column.")
    return str(messages_in([{"role": "system", "content": parts}], place)[0]["content"])


def template_options_in(cell: Any, place: str) -> dict[str, Any]:
    if is_blank(cell):
        return {}
    options, *_ = (_parsed(f"[{cell}]") if isinstance(cell, str) else None) or [cell]
    if not isinstance(options, Mapping):
        raise LogprobeError(f"{place}: 'chat_template_kwargs' is not a JSON object. Correct it, or rename the column.")
    options = {str(key): plain(value) for key, value in options.items() if value is not None}
    for key in filter(_NO_VARIABLES.fullmatch, options):
        raise LogprobeError(
            f"{place}: 'chat_template_kwargs' sets {key!r}, which is no template's variable. Remove it."
        )
    return options


def _parsed(cell: Any) -> list[Any] | None:
    if isinstance(cell, dict) and are_messages([cell]):  # a reply may be stored as the one message
        return [cell]
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        try:
            is_python = re.match(r"\s*\[\{'", cell)  # NumPy also leaves out the commas between items
            cell = ast.literal_eval(cell.strip().replace("}\n {", "}, {")) if is_python else json.loads(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return None
    return list(cell) if isinstance(cell, list | tuple | np.ndarray) else None
