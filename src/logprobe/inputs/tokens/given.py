"""Texts that were given as token ids, spelled out so that each token has its place."""

import numpy as np

from logprobe.core.arrays import Ints, bounds_of
from logprobe.core.errors import LogprobeError
from logprobe.inputs.characters import Characters
from logprobe.inputs.checks import check_padding
from logprobe.inputs.passages import Passages
from logprobe.inputs.pieces import surplus_bytes
from logprobe.inputs.tokens.encoding import Encoded
from logprobe.inputs.tokens.octets import count_bytes
from logprobe.inputs.tokens.vocabulary import Vocabulary

_MOST_BYTE_TOKENS = 8  # that wait for the end of a character


def spelled(vocabulary: Vocabulary, passages: Passages) -> tuple[Characters, list[str], Encoded]:
    """The ids may be cut inside a character, whose stray bytes count as they are."""
    rows = passages.ids or []
    contexts = passages.context_ids or [np.empty(0, np.int64)] * len(rows)
    if not passages.as_typed:
        rows = _without_padding(vocabulary, rows)
        contexts = _without_padding(vocabulary, contexts)
    every = np.unique(np.concatenate([np.empty(0, np.int64), *rows, *contexts]))
    if len(every) and every[-1] >= vocabulary.size:
        raise LogprobeError(
            f"The token id {every[-1]:,} is beyond the tokenizer's {vocabulary.size:,} tokens. "
            "Give ids from this model's own tokenizer."
        )
    labels = dict(zip(every.tolist(), vocabulary.decode(list(every[:, None])), strict=True))
    texts = []
    n_bytes = []
    blocks = []  # id, own, start, end
    for row, context in zip(rows, contexts, strict=True):
        first, stop = _inside_frame(vocabulary, row)
        text, spans, n_surplus = _text_of(vocabulary, row[first:stop], labels, opens=not len(context))
        spans = np.pad(spans, ((first, len(row) - stop), (0, 0)), constant_values=((0, len(text)), (0, 0)))
        texts.append(text)
        n_bytes.append(len(text.encode()) - n_surplus)
        before = np.zeros((len(context) * bool(len(row)), 4), np.int64)
        before[:, 0] = context[: len(before)]
        blocks.append(np.concatenate([before, np.column_stack([row, np.ones_like(row), spans])]))
    ids, own, start, end = np.concatenate([np.empty((0, 4), np.int64), *blocks]).T
    bounds = bounds_of(list(map(len, blocks)))
    begins = np.array([_is_inner(labels[number][:1]) for number in ids.tolist()], bool)
    ends = np.array([_is_inner(labels[number][-1:]) for number in ids.tolist()], bool)
    opens_word = ~(begins & np.roll(ends, 1))
    opens_word[bounds[:-1][np.diff(bounds) > 0]] = True
    encoded = Encoded(bounds, ids, own > 0, start, end, np.zeros(len(ids), bool), np.cumsum(opens_word))
    return Characters(texts, surplus=surplus_bytes(texts, n_bytes)), texts, encoded


def _without_padding(vocabulary: Vocabulary, rows: list[Ints]) -> list[Ints]:
    """Leave out the padding token at the edges. One that also starts or ends a text can't be told from that."""
    pad_id = vocabulary.tokenizer.pad_token_id
    if pad_id not in vocabulary.special_ids or pad_id in (
        vocabulary.eos_id,
        vocabulary.unknown_id,
        *vocabulary.start_ids,
    ):
        check_padding(rows, vocabulary.eos_id if pad_id is None else pad_id)
        return rows
    kept = (np.flatnonzero(row != pad_id) for row in rows)
    return [row[own[0] : own[-1] + 1] if len(own) else row[:0] for row, own in zip(rows, kept, strict=True)]


def _inside_frame(vocabulary: Vocabulary, row: Ints) -> tuple[int, int]:
    """The tokens that a tokenizer puts around a text spell none of it."""
    start = vocabulary.start_ids
    end = vocabulary.suffix
    first = len(start) if tuple(row[: len(start)]) == start else 0
    n_last = len(end) if tuple(row[first:][len(row) - first - len(end) :]) == end else 0
    return first, len(row) - n_last


def _is_inner(character: str) -> bool:
    """Whether a word may go on through it: a letter, a digit, or a byte of either."""
    return character.isalnum() or character in "\ufffd"


def _text_of(vocabulary: Vocabulary, row: Ints, labels: dict[int, str], opens: bool) -> tuple[str, Ints, int]:
    """Return the text, each token's span, and how many more bytes the text has than the tokens."""
    n_surplus = 0
    pieces = []
    spans = np.zeros((len(row), 2), np.int64)
    length = 0
    first = 0
    for stop, number in enumerate(row.tolist(), 1):
        piece = labels[number] if stop == first + 1 else vocabulary.decode([row[first:stop]])[0]
        is_unfinished = piece.endswith("\ufffd") or not piece
        if is_unfinished and stop < len(row) and stop - first < _MOST_BYTE_TOKENS:
            continue
        if "\ufffd" in piece:
            n_surplus += len(piece.encode()) - sum(map(count_bytes, vocabulary.labels(row[first:stop])))
        if opens and not first and not vocabulary.opening(row[:stop]).startswith(" "):
            piece = piece.removeprefix(" ")  # which the tokenizer itself puts before a text
        spans[first:stop] = length, length + len(piece)
        pieces.append(piece)
        length += len(piece)
        first = stop
    return "".join(pieces), spans, n_surplus
