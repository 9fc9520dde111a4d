"""Conversations as data sets store them."""

import ast
import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from logprobe.errors import LogprobeError
from logprobe.files.formats.json import are_messages
from logprobe.text.messages import BadMessage, Message, messages_from, plain


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None  # that the model may call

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
        stored = plain(cell if isinstance(cell, np.ndarray) else stored or [])
        return [message for each in stored for message in messages_from(each)]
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
