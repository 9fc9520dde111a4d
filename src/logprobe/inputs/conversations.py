"""Conversations as data sets store them."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from logprobe.core.errors import LogprobeError
from logprobe.inputs.cells import is_blank
from logprobe.inputs.messages import BadMessage, Message, messages_from, plain, without_padding
from logprobe.inputs.names import ANSWER, is_called
from logprobe.inputs.roles import Roles
from logprobe.io.columns import fold_name
from logprobe.io.formats.json import are_messages
from logprobe.io.table import Table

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


def parse_messages(cell: Any, place: str) -> list[Message]:
    """An empty cell has none."""
    stored = _parsed(cell)
    if stored is None and not is_blank(cell):
        raise LogprobeError(f'{place} is not a list of messages. Write it as [{{"role": "user", "content": "…"}}, …].')
    try:
        return messages_from(without_padding(plain(cell if isinstance(cell, np.ndarray) else stored or [])))
    except BadMessage as error:
        raise LogprobeError(f"{place} has {error}") from None


def parse_reply(cell: Any, place: str) -> list[Message]:
    """What follows a prompt: messages, or the assistant's answer as a string."""
    if isinstance(cell, str) and not is_conversation(cell):
        return [{"role": "assistant", "content": cell}]
    return parse_messages(cell, place)


def parse_prompt(cell: Any, place: str) -> list[Message]:
    """Messages, or the user's as a string. An assistant's turn among them is context."""
    if isinstance(cell, str) and cell.strip() and not is_conversation(cell):
        return [{"role": "user", "content": cell}]
    return list(map(as_context, parse_messages(cell, place)))


def as_context(message: Message) -> Message:
    return message | {"weight": 0} if message["role"] == "assistant" else message


def prepend_prompt(prompt: list[Message], reply: list[Message]) -> list[Message]:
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
    return str(parse_messages([{"role": "system", "content": parts}], place)[0]["content"])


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


REPLY_NAMES = ("completion", "chosen", "rejected", "response", "answer", "output")
_PROMPT_NAMES = ("prompt", "messages", "conversations", "input", "question", "instruction", "query", "context")
_SYSTEM_NAMES = ("system", "system prompt", "instructions")


@dataclass(frozen=True)
class ChatColumns:
    """The true names of such columns as a table has."""

    prompt: Any
    system: Any
    tools: Any
    options: Any  # for the chat template
    is_prompt_named: bool  # by the user, as the context column

    @classmethod
    def among(cls, columns: Iterable[Any], texts: list[Any], contexts: list[Any], infers: bool = True) -> "ChatColumns":
        """Unless it `infers`, a column is the prompt only if it is among the contexts."""
        others = {fold_name(name): name for name in columns if name not in texts}
        system = next((others[name] for name in _SYSTEM_NAMES if name in others), None)
        prompts = [name for name in contexts if name != system]
        if len(prompts) > 1:
            raise LogprobeError("A conversation takes one context column, its prompt, beside one called system.")
        usual = _PROMPT_NAMES if is_called(ANSWER, texts[0]) else _PROMPT_NAMES[:1]
        prompt = next(iter(prompts or [others[name] for name in usual if infers and name in others]), None)
        return cls(prompt, system, others.get("tools"), others.get("chat template kwargs"), bool(prompts))

    @property
    def names(self) -> list[Any]:
        return [name for name in (self.prompt, self.system, self.tools, self.options) if name is not None]


def holds_conversations(cells: Any) -> bool:
    """Judged by a column's first filled cells."""
    return any(map(is_conversation, cells.dropna().iloc[:20]))


def is_prompt(name: Any, cells: Any) -> bool:
    """Whether a column of conversations comes before a reply: it is called so, or its conversations await one."""
    if fold_name(name) not in _PROMPT_NAMES or not holds_conversations(cells):
        return False
    first = next(filter(is_conversation, cells.dropna()))
    return fold_name(name) in ("prompt", "input") or parse_messages(first, str(name))[-1]["role"] == "user"


def are_conversations(frame: pd.DataFrame, roles: Roles) -> bool:
    """They are if a text or its prompt is a list of messages."""
    names = [*roles.column, *roles.context_column]
    if is_called(ANSWER, roles.column[0]):
        names += [name for name in frame.columns if is_prompt(name, frame[name])]
    return any(holds_conversations(frame[name]) for name in names)


def read_conversations(table: Table, roles: Roles) -> list[Conversation]:
    roles.check_whole("A conversation")
    roles.check_no_template("A conversation")
    infers = "context_column" in roles.inferred or bool(roles.context_column)
    companions = ChatColumns.among(table.frame.columns, roles.column, roles.context_column, infers)
    names = [*roles.column, *companions.names]
    conversations = []
    for number, cells in enumerate(zip(*(table.frame[name] for name in names), strict=True)):
        row = dict(zip(names, cells, strict=True))
        place = str(table.place(number))
        conversations += [parse_conversation(row[name], row, companions, place) for name in roles.column]
    return conversations


def parse_conversation(cell: Any, row: Mapping[Any, Any], companions: ChatColumns, place: str) -> Conversation:
    beside = row.get(companions.prompt)
    read = parse_reply if is_conversation(beside) else parse_messages
    messages = read(cell, place)
    # A whole conversation often has its first question beside it, as a column called prompt.
    is_whole = bool(messages) and messages[0]["role"] not in ("assistant", "tool")
    if companions.is_prompt_named or not is_whole:
        messages = prepend_prompt(parse_prompt(beside, place), messages)
    elif is_conversation(beside):
        prompted = prepend_prompt(parse_prompt(beside, place), messages)
        if len(prompted) == len(messages):  # it repeats the prompt, whose turns are then context
            messages = prompted
    messages = _with_system(messages, row.get(companions.system), place)
    options = template_options_in(row.get(companions.options), place)
    return Conversation(messages, tools_in(row.get(companions.tools), place), options)


def _with_system(messages: list[Message], cell: Any, place: str) -> list[Message]:
    if is_blank(cell) or not messages or not (system := system_in(cell, place)):
        return messages
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    if messages[0]["content"].strip() != system.strip():
        raise LogprobeError(f"{place} has a system message, and another in the column 'system'. Keep one of them.")
    return messages
