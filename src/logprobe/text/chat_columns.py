"""A row's conversation, from its text column and from the columns beside it: prompt, system and tools."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from logprobe.errors import LogprobeError
from logprobe.files.columns import folded
from logprobe.text.chat import (
    Conversation,
    after_prompt,
    is_blank,
    is_conversation,
    messages_in,
    prompt_in,
    reply_in,
    tools_in,
)
from logprobe.text.messages import Message

REPLY_NAMES = ("completion", "chosen", "rejected", "response", "answer", "output")
_PROMPT_NAMES = ("prompt", "messages", "conversations")


@dataclass(frozen=True)
class Companions:
    """The true names of such columns as a table has."""

    prompt: Any
    system: Any
    tools: Any
    is_prompt_named: bool  # by the user, as the context column

    @classmethod
    def among(cls, columns: Iterable[Any], texts: list[Any], contexts: list[Any]) -> "Companions":
        others = {folded(name): name for name in columns if name not in texts}
        system = others.get("system", others.get("system prompt"))
        prompts = [name for name in contexts if name != system]
        if len(prompts) > 1:
            raise LogprobeError("A conversation takes one context column, its prompt, beside one called system.")
        usual = _PROMPT_NAMES if folded(texts[0]) in REPLY_NAMES else _PROMPT_NAMES[:1]
        prompt = next(iter(prompts or [others[name] for name in usual if name in others]), None)
        return cls(prompt, system, others.get("tools"), bool(prompts))

    @property
    def names(self) -> list[Any]:
        return [name for name in (self.prompt, self.system, self.tools) if name is not None]


def holds_conversations(cells: Any) -> bool:
    """Judged by a column's first filled cells."""
    return any(map(is_conversation, cells.dropna().iloc[:20]))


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
    return Conversation(messages, tools_in(row.get(companions.tools), place))


def _with_system(messages: list[Message], cell: Any, place: str) -> list[Message]:
    if is_blank(cell) or not messages:
        return messages
    if not isinstance(cell, str):
        raise LogprobeError(f"{place}: 'system' is not text. Correct it, or rename the column.")
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": cell}, *messages]
    if messages[0]["content"].strip() != cell.strip():
        raise LogprobeError(f"{place} has a system message, and another in the column 'system'. Keep one of them.")
    return messages
