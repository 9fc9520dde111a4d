"""The input as a run of format 1 has it. That learns every example whole, as one string, and goes on doing so."""

from dataclasses import replace
from typing import Any

from logprobe.inputs.arrangement import Texts, arrange, arrangement_of
from logprobe.inputs.conversations import holds_conversations, is_conversation, parse_messages
from logprobe.inputs.documents import as_items, make_documents
from logprobe.inputs.joining import separator
from logprobe.inputs.messages import to_python
from logprobe.io.table import Table


def strings_as_in_version_1(given: Any) -> list[str]:
    if isinstance(given, Texts):
        source = arrangement_of(given)
        if source.conversations is not None:  # without the system message and the prompt from other columns
            given = Texts(arrange(with_turns_as_lines(source.table), source.roles))
    elif (cells := as_items(given)) and not isinstance(cells[0], str):
        given = list(map(_as_lines, cells))
    passages = make_documents(given, None, None, as_typed=True)
    if passages.leads is None:
        return passages.texts
    pairs = zip(map(str.strip, passages.leads), map(str.strip, passages.texts), strict=True)
    return [prompt + separator(prompt, answer, None) + answer for prompt, answer in pairs]


def with_turns_as_lines(table: Table) -> Table:
    frame = table.frame.copy(deep=False)
    for name in frame.columns:
        if holds_conversations(frame[name]):
            frame[name] = frame[name].map(_as_lines)
    return replace(table, frame=frame)


def _as_lines(cell: Any) -> Any:
    """A conversation's contents, a line each, whatever their roles."""
    if isinstance(cell, str) and is_conversation(cell):
        cell = parse_messages(cell, "A cell")
    if isinstance(cell, str) or not hasattr(cell, "__iter__"):
        return cell
    contents = (message.get("content") or message.get("value") or "" for message in to_python(cell))
    return "\n".join(map(_joined_parts, contents))


def _joined_parts(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part["text"] for part in content)
