"""Conversations as tokens, of which the assistant's turns are the text."""

import re
from dataclasses import dataclass, replace
from itertools import groupby
from os.path import commonprefix

import numpy as np

from logprobe.core.arrays import Ints, bounds_of
from logprobe.inputs.conversations import Conversation
from logprobe.inputs.messages import REASONING_KEYS
from logprobe.inputs.tokens.chat_template import ChatTemplate, Turn
from logprobe.inputs.tokens.encoding import Encoded
from logprobe.inputs.tokens.vocabulary import Vocabulary

_DISGUISE = 0x100000  # added to a typed marker's first character, which makes it one for private use
_REASONING_MARKERS = ("<think>", "</think>")  # the model writes these itself


@dataclass(frozen=True)
class Turns:
    """An entry for each turn, in order."""

    text: Ints
    message: Ints  # its place in the conversation
    start: Ints  # in the text
    end: Ints
    n_tokens: Ints
    context: list[str]  # what the template wrote since the turn before


@dataclass(frozen=True)
class Rendered:
    texts: list[str]  # each conversation's turns without the whitespace around them, and a line break between them
    spacers: Ints  # where those line breaks are, in the texts laid end to end as `Characters` lays them
    encoded: Encoded
    turns: Turns
    bos: bool  # the template begins with the start tokens, which have been left to the engine
    left_out: dict[str, int]  # what the template passes over, and in how many conversations


class Disguise:
    """Carries a marker that was typed in a message through the template, so that it can be told from the template's."""

    def __init__(self, markers: list[str]) -> None:
        markers = [name for name in markers if name not in _REASONING_MARKERS and ord(name[0]) < 0xFFFE]
        self._plain = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        self._disguised = re.compile("|".join(re.escape(_shifted(name, _DISGUISE)) for name in markers) or "(?!)")

    def put_on(self, conversation: Conversation) -> Conversation:
        messages = []
        for message in conversation.messages:
            typed = {key: message[key] for key in ("content", *REASONING_KEYS) if key in message}
            messages.append(message | {key: self._plain.sub(self._hide, text) for key, text in typed.items()})
        return replace(conversation, messages=messages)

    def take_off(self, string: str) -> tuple[str, list[int]]:
        """The true string, and where each typed marker begins in it."""
        starts = [found.start() for found in self._disguised.finditer(string)]
        return self._disguised.sub(lambda found: _shifted(found[0], -_DISGUISE), string), starts

    @staticmethod
    def _hide(found: re.Match[str]) -> str:
        return _shifted(found[0], _DISGUISE)


def render(
    vocabulary: Vocabulary, conversations: list[Conversation], name: str, end_of_turn: bool, markers: bool = False
) -> Rendered:
    """With `end_of_turn`, the marker that closes a turn belongs to it too."""
    template = ChatTemplate(vocabulary, name)
    disguise = Disguise([] if markers else vocabulary.marker_names)
    texts: list[str] = []
    spacers: list[int] = []
    sequences: list[Ints] = []
    n_sequences = []
    rows = []
    contexts = []
    base = 0
    for number, conversation in enumerate(conversations):
        turns = template.turns(disguise.put_on(conversation), number)
        if end_of_turn and any(turn.end == len(turn.string) for turn in turns):
            template.left_out["a marker that ends a turn"] += 1
        text = ""
        shown = ""
        runs = _unbroken(turns)
        for run in runs:
            string, typed = disguise.take_off(run[-1].string)
            tokens = _tokenize(vocabulary, string, typed)
            placed = np.zeros((len(tokens), 4), np.int64)  # id, whether it is in a turn, start and end in the text
            placed[:, 0] = tokens[:, 0]
            for turn in run:
                written = string[turn.start : turn.end]
                if text and written.strip():
                    spacers.append(base + len(text))
                    text += "\n"
                inside = _tokens_of(turn, tokens, end_of_turn)
                origin = turn.end - len(written.lstrip())
                placed[inside, 1] = 1
                placed[inside, 2:] = (tokens[inside, 1:3] - origin).clip(0, len(written.strip())) + len(text)
                rows.append((number, turn.message, len(text), len(text) + len(written.strip()), len(inside)))
                text += written.strip()
                contexts.append(string[len(commonprefix([shown, string[:origin]])) : origin])  # noqa: RUF071
                shown = string[: origin + len(written.strip())]
            sequences.append(placed[: np.flatnonzero(placed[:, 1]).max(initial=-1) + 1])
        n_sequences.append(len(runs))
        texts.append(text)
        base += len(text) + 1
    encoded, bos = _encoded(sequences, n_sequences, vocabulary.start_ids)
    text_id, message, start, end, n_tokens = np.array(rows, np.int64).reshape(-1, 5).T
    table = Turns(text_id, message, start, end, n_tokens, contexts)
    return Rendered(texts, np.array(spacers, np.int64), encoded, table, bos, dict(template.left_out))


def _shifted(marker: str, by: int) -> str:
    return chr(ord(marker[0]) + by) + marker[1:]


def _unbroken(turns: list[Turn]) -> list[list[Turn]]:
    """Turns share a sequence while the template keeps the earlier ones as they were written."""
    runs: list[list[Turn]] = []
    for turn in turns:
        if runs and turn.string.startswith(runs[-1][-1].string):
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return runs


def _tokenize(vocabulary: Vocabulary, string: str, typed: list[int]) -> Ints:
    """Rows of (id, start, end, core). A marker's core is its first character, past any space that it has swallowed.
    That of any other token is -1. A marker that was typed in a message is text."""
    pieces = vocabulary.tokenize([string], markers=True)
    core = np.full(len(pieces.ids), -1)
    for i in np.flatnonzero(np.isin(pieces.ids, list(vocabulary.special_ids - {vocabulary.unknown_id}))):
        core[i] = pieces.end[i] - len(string[pieces.start[i] : pieces.end[i]].lstrip())
    tokens = np.column_stack([pieces.ids, pieces.start, pieces.end, core])
    if not typed:
        return tokens
    rows = []
    for is_marker, run in groupby(tokens, lambda token: token[3] >= 0 and token[3] not in typed):
        stretch = np.array(list(run))
        first = stretch[0, 1]
        stop = stretch[-1, 2]
        if not is_marker and any(first <= place < stop for place in typed):
            again = vocabulary.tokenize([string[first:stop]])
            stretch = np.column_stack([again.ids, again.start + first, again.end + first, np.full(len(again.ids), -1)])
        rows.append(stretch)
    return np.concatenate(rows)


def _tokens_of(turn: Turn, tokens: Ints, end_of_turn: bool) -> Ints:
    """One that reaches from the prompt into the turn belongs to the turn."""
    stop = len(turn.string) if end_of_turn else turn.end
    near = np.arange(np.searchsorted(tokens[:, 2], turn.start, "right"), np.searchsorted(tokens[:, 1], stop))
    core = tokens[near, 3]
    return near[(core < 0) | ((core >= turn.start) & (core < stop))] if stop > turn.start else near[:0]


def _encoded(sequences: list[Ints], n_sequences: list[int], start: tuple[int, ...]) -> tuple[Encoded, bool]:
    bos = bool(start) and all(tuple(each[: len(start), 0]) == start for each in sequences if len(each))
    if bos:
        sequences = [each[len(start) :] for each in sequences]
    ids, own, first, end = np.concatenate([np.empty((0, 4), np.int64), *sequences]).T
    edges = bounds_of([len(each) for each in sequences])
    bounds = edges[bounds_of(n_sequences)]
    breaks = np.setdiff1d(edges, bounds)
    return Encoded(bounds, ids, own > 0, first, end, np.zeros(len(ids), bool), np.arange(len(ids)), breaks), bos
