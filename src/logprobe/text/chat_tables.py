"""The conversations that the rows of a table hold."""

from logprobe.files.columns import folded
from logprobe.files.table import Table
from logprobe.text.chat import Conversation
from logprobe.text.chat_columns import REPLY_NAMES, Companions, conversation_of, holds_conversations
from logprobe.text.roles import Roles


def are_conversations(table: Table, roles: Roles) -> bool:
    """They are if a text or its prompt is a list of messages."""
    names = [*roles.column, *roles.context_column]
    if folded(roles.column[0]) in REPLY_NAMES:
        names += [name for name in table.frame.columns if folded(name) == "prompt"]
    return any(holds_conversations(table.frame[name]) for name in names)


def conversations_in(table: Table, roles: Roles) -> list[Conversation]:
    roles.check_whole("A conversation")
    roles.check_no_template("A conversation")
    companions = Companions.among(table.frame.columns, roles.column, roles.context_column)
    names = [*roles.column, *companions.names]
    conversations = []
    for number, cells in enumerate(zip(*(table.frame[name] for name in names), strict=True)):
        row = dict(zip(names, cells, strict=True))
        place = str(table.place(number))
        conversations += [conversation_of(row[name], row, companions, place) for name in roles.column]
    return conversations
