"""Conversations as data sets store them."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from logprobe.errors import LogprobeError
from logprobe.files.formats.json import are_messages

Conversation = list[dict[str, Any]]

_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "model", "bot", "ai"), "assistant")


def is_conversation(cell: Any) -> bool:
    """Whether a cell is a list of messages, or one as JSON or as pandas writes it to a CSV file."""
    return are_messages(_parsed(cell))


def conversation(cell: Any, place: str) -> Conversation:
    """Messages with a `role` and a string as `content`. An empty cell is an empty conversation."""
    messages = _parsed(cell)
    if messages is None and not (pd.isna(cell) is True or cell == ""):
        raise LogprobeError(f'{place} is not a list of messages. Write it as [{{"role": "user", "content": "…"}}, …].')
    return [_message(message, place) for message in messages or []]


def _parsed(cell: Any) -> list[Any] | None:
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        try:
            is_python = re.match(r"\s*\[\{'", cell)  # NumPy also leaves out the commas between items
            cell = ast.literal_eval(cell.strip().replace("}\n {", "}, {")) if is_python else json.loads(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return None
    return list(cell) if isinstance(cell, list | tuple | np.ndarray) else None


def _message(message: Any, place: str) -> dict[str, Any]:
    items = message.items() if isinstance(message, Mapping) else ()
    fields = {
        key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in items if value is not None
    }
    role = fields.pop("role", None) or fields.pop("from", None)
    content = fields.pop("content", None) or fields.pop("value", "") if role else None
    if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise LogprobeError(f'{place} has a message without a "role", or whose "content" is not text. Correct it.')
    return fields | {"role": _ROLES.get(role.lower(), role.lower()), "content": content}
