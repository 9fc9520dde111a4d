"""A row's conversation, from its text column and from the columns beside it: prompt, system, tools and options."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from logprobe.core.errors import LogprobeError
from logprobe.inputs.chat import (
    Conversation,
    after_prompt,
    is_blank,
    is_conversation,
    messages_in,
    prompt_in,
    reply_in,
    system_in,
    template_options_in,
    tools_in,
)
from logprobe.inputs.messages import Message
from logprobe.inputs.names import ANSWER, is_called
from logprobe.inputs.roles import Roles
from logprobe.io.columns import folded
from logprobe.io.table import Table

REPLY_NAMES = ("completion", "chosen", "rejected", "response", "answer", "output")
_PROMPT_NAMES = ("prompt", "messages", "conversations", "input", "question", "instruction", "query", "context")
_SYSTEM_NAMES = ("system", "system prompt", "instructions")


@dataclass(frozen=True)
class Companions:
    """The true names of such columns as a table has."""

    prompt: Any
    system: Any
    tools: Any
    options: Any  # for the chat template
    is_prompt_named: bool  # by the user, as the context column

    @classmethod
    def among(cls, columns: Iterable[Any], texts: list[Any], contexts: list[Any], infers: bool = True) -> "Companions":
        """Unless it `infers`, a column is the prompt only if it is among the contexts."""
        others = {folded(name): name for name in columns if name not in texts}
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
    if folded(name) not in _PROMPT_NAMES or not holds_conversations(cells):
        return False
    first = next(filter(is_conversation, cells.dropna()))
    return folded(name) in ("prompt", "input") or messages_in(first, str(name))[-1]["role"] == "user"


def are_conversations(frame: pd.DataFrame, roles: Roles) -> bool:
    """They are if a text or its prompt is a list of messages."""
    names = [*roles.column, *roles.context_column]
    if is_called(ANSWER, roles.column[0]):
        names += [name for name in frame.columns if is_prompt(name, frame[name])]
    return any(holds_conversations(frame[name]) for name in names)


def conversations_in(table: Table, roles: Roles) -> list[Conversation]:
    roles.check_whole("A conversation")
    roles.check_no_template("A conversation")
    infers = "context_column" in roles.inferred or bool(roles.context_column)
    companions = Companions.among(table.frame.columns, roles.column, roles.context_column, infers)
    names = [*roles.column, *companions.names]
    conversations = []
    for number, cells in enumerate(zip(*(table.frame[name] for name in names), strict=True)):
        row = dict(zip(names, cells, strict=True))
        place = str(table.place(number))
        conversations += [conversation_of(row[name], row, companions, place) for name in roles.column]
    return conversations


def conversation_of(cell: Any, row: Mapping[Any, Any], companions: Companions, place: str) -> Conversation:
    beside = row.get(companions.prompt)
    read = reply_in if is_conversation(beside) else messages_in
    messages = read(cell, place)
    # A whole conversation often has its first question beside it, as a column called prompt.
    is_whole = bool(messages) and messages[0]["role"] not in ("assistant", "tool")
    if companions.is_prompt_named or not is_whole:
        messages = after_prompt(prompt_in(beside, place), messages)
    elif is_conversation(beside):
        prompted = after_prompt(prompt_in(beside, place), messages)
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
