"""Conversations as tokens, of which the assistant's turns are the text."""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from os.path import commonprefix

import numpy as np

from logprobe.core.arrays import Ints, bounds_of
from logprobe.core.errors import LogprobeWarning, Place
from logprobe.inputs.characters import Characters
from logprobe.inputs.conversations import Conversation
from logprobe.inputs.documents import Documents
from logprobe.inputs.messages import REASONING_KEYS
from logprobe.inputs.tokens.chat_template import Dialogue, Turn
from logprobe.inputs.tokens.encoding import Encoded, Tokenized, Turns
from logprobe.inputs.tokens.vocabulary import Vocabulary

_DISGUISE = 0x100000  # added to a typed marker's first character, which makes it one for private use
_REASONING_MARKERS = ("<think>", "</think>")  # the model writes these itself


class _Disguise:
    """A way to carry a marker that was typed in a message through the template, and tell it from the template's."""

    def __init__(self, markers: list[str]) -> None:
        markers = [name for name in markers if name not in _REASONING_MARKERS and ord(name[0]) < 0xFFFE]
        self._plain = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        self._disguised = re.compile("|".join(re.escape(_shifted(name, _DISGUISE)) for name in markers) or "(?!)")

    def put_on(self, conversation: Conversation) -> Conversation:
        messages = []
        for message in conversation.messages:
            typed = {key: message[key] for key in ("content", *REASONING_KEYS) if key in message}
            messages.append(message | {key: self._hide(text) for key, text in typed.items()})
        return replace(conversation, messages=messages)

    def _hide(self, text: str) -> str:
        return self._plain.sub(lambda found: _shifted(found[0], _DISGUISE), text)

    def take_off(self, string: str) -> tuple[str, list[int]]:
        """Return the true string, and where each typed marker begins in it."""
        starts = [found.start() for found in self._disguised.finditer(string)]
        return self._disguised.sub(lambda found: _shifted(found[0], -_DISGUISE), string), starts


def render_turns(
    vocabulary: Vocabulary,
    documents: Documents,
    name: str,
    end_of_turn: bool,
    markers: bool = False,
    render: Callable[[Conversation, Place], tuple[list[Dialogue], set[str]]] | None = None,
) -> Tokenized:
    """Tokenize conversations through the chat template. With `end_of_turn`, a turn includes the marker that ends it.

    A conversation's text is its turns, trimmed, with a line break between them that counts as no character.
    `render` takes the place of the template's `dialogues`.
    """
    render = render or vocabulary.chat_template(name).dialogues
    disguise = _Disguise([] if markers else vocabulary.marker_names)
    texts: list[str] = []
    spacers: list[int] = []
    sequences: list[Ints] = []
    n_sequences = []
    rows = []
    contexts = []
    left_out = []
    base = 0
    for number, conversation in enumerate(documents.conversations or []):
        dialogues, lost = render(disguise.put_on(conversation), documents.place(number, "conversation"))
        if end_of_turn and any(turn.end == turn.stop for each in dialogues for turn in each.turns):
            lost.add("a marker that ends a turn")
        text = ""
        shown = ""  # the dialogue before, up to the end of its last turn's words
        for dialogue in dialogues:
            string, typed = disguise.take_off(dialogue.string)
            tokens = _tokenize(vocabulary, string, typed)
            placed = np.zeros((len(tokens), 4), np.int64)  # id, whether it is in a turn, start and end in the text
            placed[:, 0] = tokens[:, 0]
            n_shown = len(commonprefix([shown, string]))  # noqa: RUF071
            for turn in dialogue.turns:
                written = string[turn.start : turn.end].lstrip()
                origin = turn.end - len(written)
                written = written.rstrip()
                if text and written:
                    spacers.append(base + len(text))
                    text += "\n"
                inside = _tokens_of(turn, tokens, end_of_turn)
                placed[inside, 1] = 1
                placed[inside, 2:] = (tokens[inside, 1:3] - origin).clip(0, len(written)) + len(text)
                rows.append((number, turn.message, len(text), len(text) + len(written), len(inside)))
                text += written
                contexts.append(string[n_shown:origin])
                n_shown = origin + len(written)
            shown = string[:n_shown]
            sequences.append(placed[: np.flatnonzero(placed[:, 1]).max(initial=-1) + 1])
        n_sequences.append(len(dialogues))
        texts.append(text)
        left_out.append(lost)
        base += len(text) + 1
    encoded, bos = _join_sequences(sequences, n_sequences, vocabulary.start_ids)
    text_id, message, start, end, n_tokens = np.array(rows, np.int64).reshape(-1, 5).T
    turns = Turns(text_id, message, start, end, n_tokens, contexts)
    characters = Characters(texts, np.array(spacers, np.int64))
    return Tokenized(texts, characters, encoded, left_out_notes(left_out, documents, name), turns, bos)


def left_out_notes(left_out: list[set[str]], documents: Documents, name: str) -> list[LogprobeWarning]:
    wording = (
        "The chat template of {model} leaves out {what} in {count:conversation}, so that is neither seen nor scored. "
        "If the model was trained with another template, give that tokenizer."
    )
    notes = []
    for what in sorted(set().union(*left_out)):
        texts = [number for number, own in enumerate(left_out) if what in own]
        notes.append(documents.note(f"template leaves out {what}", wording, texts, model=name, what=what))
    return notes


def _shifted(marker: str, by: int) -> str:
    return chr(ord(marker[0]) + by) + marker[1:]


def _tokenize(vocabulary: Vocabulary, string: str, typed: list[int]) -> Ints:
    """Return each token's id, start, end and core [tokens, 4]. The markers at the places `typed` are read as text.

    A marker's core is its first character, past any space that it has swallowed. That of any other token is -1.
    """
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
    """Return the indices of a turn's tokens. A token that reaches from the prompt into the turn is one of them."""
    stop = turn.stop if end_of_turn else turn.end
    near = np.arange(np.searchsorted(tokens[:, 2], turn.start, "right"), np.searchsorted(tokens[:, 1], stop))
    core = tokens[near, 3]
    return near[(core < 0) | ((core >= turn.start) & (core < stop))] if stop > turn.start else near[:0]


def _join_sequences(sequences: list[Ints], n_sequences: list[int], start: tuple[int, ...]) -> tuple[Encoded, bool]:
    """Lay the sequences end to end. If all begin with the start tokens, leave those to the engine, and say so."""
    bos = bool(start) and all(tuple(each[: len(start), 0]) == start for each in sequences if len(each))
    if bos:
        sequences = [each[len(start) :] for each in sequences]
    ids, own, first, end = np.concatenate([np.empty((0, 4), np.int64), *sequences]).T
    edges = bounds_of([len(each) for each in sequences])
    bounds = edges[bounds_of(n_sequences)]
    breaks = np.delete(edges, bounds_of(n_sequences))
    return Encoded(bounds, ids, own > 0, first, end, np.zeros(len(ids), bool), np.arange(len(ids)), breaks), bos
