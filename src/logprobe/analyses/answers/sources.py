"""An answer with its question and its sources, from Python's arguments or from a table, and the prompts they make."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import pandas as pd
import regex
from icu4py.breakers import SentenceBreaker

from logprobe.analyses.answers.options import AttributionOptions
from logprobe.core.arrays import Bools
from logprobe.core.errors import LogprobeError, Place, check_unicode
from logprobe.inputs.cells import BadCell, NotText, is_blank, parse_rows, text_of
from logprobe.inputs.conversations import (
    ChatColumns,
    Conversation,
    as_context,
    as_list,
    holds_conversations,
    parse_conversation,
    parse_reply,
)
from logprobe.inputs.messages import MEDIA, Message
from logprobe.inputs.names import ANSWER, called
from logprobe.io.columns import find_column, listed
from logprobe.io.options import ReadOptions
from logprobe.io.table import Table, renumber_rows
from logprobe.io.tables import read_table

_BETWEEN = "\n\n"
_SOURCES = re.compile(r"(?:retrieved )?(?:source|passage|context|document|doc|chunk|ctx|article|paragraph)s?|evidence")
_QUESTION = re.compile(r"(?:question|query|prompt|instruction)s?|(?:user )?input")
_MESSAGES = re.compile(r"messages|conversations?")
_TEXT_KEYS = ("text", "page_content", "content", "contents", "passage")  # of a retriever's document
_WRAPPED_LINE = regex.compile(r"(?<=\S)\r?\n(?=\p{Ll})")
# ICU ends a sentence after a title, an initial or the number of a list's item.
_FALSE_END = regex.compile(r"(?:\b(?:\p{Lu}|Mrs?|Ms|Dr|Prof|St|Mt|Gen|Lt|Capt|vs)|\A\s*\d+)\. +\Z")


@dataclass(frozen=True)
class Case:
    """One answer, and what it may rest on."""

    conversation: Conversation  # whose last message is the answer
    pieces: list[str]  # each source, with the whitespace that parts it from the next
    place: Place
    is_chat: bool  # it was given as more than a question and an answer, so it needs a chat template

    @property
    def answer(self) -> str:
        return str(self.conversation.messages[-1]["content"])

    @property
    def sources(self) -> list[str]:
        return [piece.strip() for piece in self.pieces]

    def prompt(self, kept: Bools) -> list[Message]:
        """Return the messages before the answer, with only some of the sources.

        Sources go before the user's last message, unless the messages already hold them all.
        """
        messages = [dict(each) for each in self.conversation.messages[:-1]]
        if self._spans:
            for number, start, end in sorted(compress(self._spans, ~kept), reverse=True):
                content = messages[number]["content"]
                messages[number]["content"] = content[:start] + content[end:]
            return messages
        if not any(each["role"] == "user" for each in messages):
            messages.append({"role": "user", "content": ""})
        turn = next(each for each in reversed(messages) if each["role"] == "user")
        shown = "".join(compress(self.pieces, kept)).rstrip()
        turn["content"] = _BETWEEN.join(filter(None, [shown, turn["content"]]))
        return messages

    @cached_property
    def _spans(self) -> list[tuple[int, int, int]]:
        """The message, start and end of each source, if all are in the messages. The longest claim theirs first."""
        contents = [each["content"] for each in self.conversation.messages[:-1]]
        spans = {}
        for i, source in sorted(enumerate(self.sources), key=lambda each: -len(each[1])):
            if (number := next((n for n, content in enumerate(contents) if source in content), None)) is None:
                return []
            start = contents[number].index(source)
            spans[i] = (number, start, start + len(source))
            contents[number] = contents[number].replace(source, "\0" * len(source), 1)
        return [spans[i] for i in range(len(spans))]


def split_sentences(text: str) -> list[str]:
    """Cut a text into sentences, which keep their whitespace and so join up to the text again."""
    unwrapped = _WRAPPED_LINE.sub(lambda found: " " * len(found[0]), text)
    sentences: list[str] = []
    start = 0
    for segment in SentenceBreaker(unwrapped, "en@ss=standard"):
        piece = text[start : start + len(segment)]
        start += len(segment)
        if sentences and (piece.isspace() or sentences[-1].isspace() or _FALSE_END.search(sentences[-1])):
            sentences[-1] += piece
        else:
            sentences.append(piece)
    return sentences


def one_case(answer: Any, sources: Any, question: Any) -> Case:
    """Return the case that a caller's arguments make."""
    try:
        return _case(answer, sources, {"question": question}, ChatColumns("question", None, None, None, True))
    except BadCell as error:
        error.details["subject"] = "The call"
        raise


def read_cases(source: Any, options: AttributionOptions, reading: ReadOptions) -> tuple[list[Case], Table]:
    """Return a case for each row of a table, and the table without its column of sources."""
    named = [options.answer_column, options.source_column, options.question_column]
    table = read_table(source, reading.replace(named=tuple(filter(None, named)), as_table=True))
    frame = renumber_rows(table.frame)
    free = [name for name in frame.columns if name not in named]
    chats = [name for name in called(_MESSAGES, free) if holds_conversations(frame[name])]
    answer = _column(table, "answer", options.answer_column, called(ANSWER, free) or chats)
    sources = _column(table, "source", options.source_column, called(_SOURCES, free))
    questions = [name for name in chats or called(_QUESTION, free) if name != answer]
    question = None
    if options.question_column or questions:
        question = _column(table, "question", options.question_column, questions)
    columns = ChatColumns.among(frame.columns, [answer], [] if question is None else [question], infers=False)
    cases = parse_rows(lambda row: _case(row[answer], row[sources], row, columns), frame.to_dict("records"), table)
    if not cases:
        raise LogprobeError("{table} has no rows. Give one for each answer.", kind="empty input", table=table.name)
    placed = [replace(case, place=table.place(row)) for row, case in enumerate(cases)]
    return placed, replace(table, frame=frame.drop(columns=sources))


def _column(table: Table, role: str, named: str | None, candidates: list[Any]) -> Any:
    if named is not None:
        return find_column(table.frame.columns, named, table.name)
    if len(candidates) == 1:
        return candidates[0]
    problem = f"could be any of {listed(candidates)}" if candidates else f"is none of {listed(table.frame.columns)}"
    wording = "The column of {role}s in {table} {problem}. Name it with " + role + "_column=."
    option = f"{role}_column"
    raise LogprobeError(wording, kind="unclear column", option=option, role=role, table=table.name, problem=problem)


def _case(answer: Any, sources: Any, row: Mapping[Any, Any], columns: ChatColumns) -> Case:
    if is_blank(answer):
        raise BadCell("{subject} has no answer. Give one, or leave it out.")
    reply = parse_reply(answer if pd.api.types.is_list_like(answer) else text_of(answer))
    conversation = parse_conversation(reply, row, columns)
    messages = conversation.messages
    if not messages or messages[-1]["role"] != "assistant" or not messages[-1]["content"].strip():
        raise BadCell("{subject} doesn't end in the assistant's answer. Add that as the last message.")
    check_text_only(conversation)
    pieces = _pieces(sources)
    check_unicode(pieces, "source")
    is_chat = not isinstance(answer, str) and len(reply) > 1
    is_chat |= pd.api.types.is_list_like(row.get(columns.prompt))
    is_chat |= [each["role"] for each in messages[:-1]] not in ([], ["user"])
    conversation = replace(conversation, messages=[*map(as_context, messages[:-1]), messages[-1] | {"weight": 1}])
    return Case(conversation, pieces, Place("answer", 0), is_chat)


def check_text_only(conversation: Conversation) -> None:
    if any(MEDIA in message for message in conversation.messages):
        raise BadCell("{subject} has an image or a recording, and only text can be used here. Leave it out.")


def _pieces(sources: Any) -> list[str]:
    """Return the passages of a list, which a csv file spells as a string, or the sentences of one text."""
    passages = as_list(sources)
    if passages is None and isinstance(sources, Iterable) and not isinstance(sources, str | bytes | Mapping | set):
        passages = list(sources)
    if passages is not None:
        pieces = [_passage(each) + _BETWEEN for each in passages]
    else:
        pieces = split_sentences(_passage(sources).strip())
    if not pieces or any(piece.isspace() for piece in pieces):
        raise BadCell("{subject} has no sources, or one that is empty. Give each a text.")
    return pieces


def _passage(cell: Any) -> str:
    if isinstance(cell, Mapping):
        cell = next((cell[key] for key in _TEXT_KEYS if key in cell), cell)
    try:
        return text_of(cell)
    except NotText as error:
        wording = '{subject} has a source that {what}. Give each as a string, or as an object with a "text".'
        raise BadCell(wording, what=str(error)) from None
