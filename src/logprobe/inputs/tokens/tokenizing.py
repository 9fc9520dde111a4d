"""Documents as a model's tokens: strings after their contexts, conversations, or token ids."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from logprobe.core.arrays import Ints, bounds_of
from logprobe.core.errors import LogprobeError, LogprobeWarning, Place
from logprobe.inputs.characters import Characters, surplus_bytes
from logprobe.inputs.checks import check_padding, check_rendered_chat
from logprobe.inputs.conversations import Conversation
from logprobe.inputs.documents import Documents
from logprobe.inputs.tokens.encoding import Encoded, SourceTokens, Tokenized, count_unknown, encode
from logprobe.inputs.tokens.turns import left_out_notes, render_turns
from logprobe.inputs.tokens.vocabulary import Vocabulary, count_bytes

_MOST_BYTE_TOKENS = 8  # that wait for the end of a character
_TEXTS = "{count:text} (the first is {place})"


def tokenize_documents(
    vocabulary: Vocabulary, documents: Documents, name: str, *, end_of_turn: bool, markers: bool = False
) -> Tokenized:
    """Tokenize for the model `name`. With `end_of_turn`, the marker that ends a conversation's turn is part of it."""
    if documents.ids is not None:
        characters, texts, encoded = decode_ids(vocabulary, documents)
        return Tokenized(texts, characters, encoded, [])
    notes = [] if markers else typed_marker_notes(vocabulary, documents)
    if documents.conversations is not None:
        chat = render_turns(vocabulary, documents, name, end_of_turn, markers)
        return replace(chat, notes=notes + chat.notes)
    encoded = encode(vocabulary, documents.texts, documents.leads, markers)
    return Tokenized(documents.texts, Characters(documents.texts), encoded, notes)


def check_markers(vocabulary: Vocabulary, documents: Documents, name: str, markers: bool | None) -> None:
    """Refuse text that the model's chat template seems to have rendered, unless the user has said how to read it."""
    is_open = markers is None and not documents.as_typed and documents.conversations is None
    if is_open and vocabulary.tokenizer.chat_template and (marked := _find_typed_markers(vocabulary, documents)):
        leads = documents.leads or [""] * len(documents.texts)
        typed = {number: leads[number] + documents.texts[number] for number in marked}
        if vocabulary.turn_markers:
            check_rendered_chat(typed, vocabulary.turn_markers, name, documents.place)


def choose_start_ids(vocabulary: Vocabulary, documents: Documents, markers: bool | None) -> tuple[int, ...]:
    """Return the start tokens. Chats that come rendered start with their own first marker, as a conversation does."""
    if (markers or documents.ids is not None) and not vocabulary.prefix and documents.conversations is None:
        for marker in vocabulary.turn_markers[:1]:
            number = vocabulary.tokenizer.convert_tokens_to_ids(marker)
            if documents.ids is not None:
                opens = [number in row[:1] for row in documents.context_ids or documents.ids]
            else:
                opens = [each.startswith(marker) for each in documents.leads or documents.texts]
            if marker in vocabulary.marker_names and opens and all(opens):
                return (number,)
    return vocabulary.start_ids


def strip_last_space(vocabulary: Vocabulary, prompt: str) -> str:
    """Remove a prompt's last space, if tokens bring their own. Other indentation stays."""
    words = prompt.rstrip(" \xa0")
    if words == prompt or not words or not vocabulary.attaches_spaces:
        return prompt
    return prompt[:-1] if words[-1].isspace() else words


def render_prompts(
    vocabulary: Vocabulary, documents: Documents, name: str, markers: bool | None
) -> tuple[Documents, list[LogprobeWarning]]:
    """Return conversations as the strings that the model would go on from, with their markers, and any notes."""
    template = vocabulary.chat_template(name)
    conversations = enumerate(documents.conversations or [])
    prompts = [template.prompt(each, documents.place(number, "conversation")) for number, each in conversations]
    for number, marker in {} if markers else _find_typed_markers(vocabulary, documents).items():
        raise LogprobeError(
            "A message of {place} holds {marker!r}, which in a prompt would be read as that special token. Remove it, "
            "or if that is meant, give markers=True.",
            kind="typed markers",
            place=documents.place(number, "conversation"),
            option="markers",
            marker=marker,
        )
    notes = left_out_notes([lost for _, lost in prompts], documents, name)
    return replace(documents, texts=[text for text, _ in prompts]), notes


def typed_marker_notes(vocabulary: Vocabulary, documents: Documents) -> list[LogprobeWarning]:
    """Return a note if special tokens are typed in the documents."""
    if not (found := _find_typed_markers(vocabulary, documents)):
        return []
    wording = (
        "A special token is typed in {count:text} (the first is {marker!r}, in {place}), and is read as ordinary "
        "characters. If a template put it there, read it as the token with markers=True."
    )
    return [documents.note("typed markers", wording, list(found), option="markers", marker=found[min(found)])]


def _find_typed_markers(vocabulary: Vocabulary, documents: Documents) -> dict[int, str]:
    """Return the first special token in each text that has one."""
    strings = documents.texts
    if documents.conversations is not None:
        strings = list(map(_typed_contents, documents.conversations))
    elif documents.leads is not None:
        strings = list(map(str.__add__, documents.leads, strings))
    if not vocabulary.typed_marker.search("\n".join(strings)):
        return {}
    return {i: marker[0] for i, marker in enumerate(map(vocabulary.typed_marker.search, strings)) if marker}


def _typed_contents(conversation: Conversation) -> str:
    contents = "\n".join(message["content"] for message in conversation.messages)
    return contents.replace("<think>", "").replace("</think>", "")


# Texts that were given as token ids


def decode_ids(vocabulary: Vocabulary, documents: Documents, n_ids: int = 0) -> tuple[Characters, list[str], Encoded]:
    """Spell out the texts that were given as ids. Those may end inside a character, whose bytes count as they are.

    Ids below `n_ids` are taken even if the tokenizer lacks them, since a model with a wider head may write them.
    """
    rows = documents.ids or []
    contexts = documents.context_ids or [np.empty(0, np.int64)] * len(rows)
    if not documents.as_typed:
        rows = _without_padding(vocabulary, rows, documents)
        contexts = _without_padding(vocabulary, contexts, documents)
    every = np.unique(np.concatenate([np.empty(0, np.int64), *rows, *contexts]))
    if len(every) and every[-1] >= max(vocabulary.size, n_ids):
        wording = (
            "The token id {id:,} is beyond the tokenizer's {size:,} tokens. Give ids from this model's own tokenizer."
        )
        raise LogprobeError(wording, kind="unknown id", id=every[-1], size=vocabulary.size)
    labels = dict(zip(every.tolist(), vocabulary.decode(list(every[:, None])), strict=True))
    texts = []
    n_bytes = []
    blocks = []  # id, own, start, end
    for row, context in zip(rows, contexts, strict=True):
        first, stop = _text_range(vocabulary, row)
        text, spans, n_surplus = _spell(vocabulary, row[first:stop], labels, opens=not len(context))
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


def _without_padding(vocabulary: Vocabulary, rows: list[Ints], documents: Documents) -> list[Ints]:
    """Leave out the padding token at the edges. One that also starts or ends a text can't be told from that."""
    pad_id = vocabulary.tokenizer.pad_token_id
    has_other_use = pad_id in (vocabulary.eos_id, vocabulary.unknown_id, *vocabulary.start_ids)
    if pad_id not in vocabulary.special_ids or has_other_use:
        check_padding(rows, vocabulary.eos_id if pad_id is None else pad_id, documents.place)
        return rows
    kept = (np.flatnonzero(row != pad_id) for row in rows)
    return [row[own[0] : own[-1] + 1] if len(own) else row[:0] for row, own in zip(rows, kept, strict=True)]


def _text_range(vocabulary: Vocabulary, row: Ints) -> tuple[int, int]:
    """Return where the ids begin and stop, without the tokens that a tokenizer puts around a text."""
    start = vocabulary.start_ids
    end = vocabulary.suffix
    first = len(start) if tuple(row[: len(start)]) == start else 0
    n_last = len(end) if tuple(row[first:][len(row) - first - len(end) :]) == end else 0
    return first, len(row) - n_last


def _is_inner(character: str) -> bool:
    """Tell whether a word may go on through a character: a letter, a digit, or a byte of either."""
    return character.isalnum() or character in "\ufffd"


def _spell(vocabulary: Vocabulary, row: Ints, labels: dict[int, str], opens: bool) -> tuple[str, Ints, int]:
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


# Contexts as the sources of an encoder-decoder


def encode_sources(
    vocabulary: Vocabulary, documents: Documents, name: str, markers: bool, n_embeddings: int | None
) -> tuple[SourceTokens, list[LogprobeWarning]]:
    """Return the distinct contexts, each between the tokens that the tokenizer adds, and any notes."""
    notes = []
    if documents.context_ids is not None:
        of_text, distinct = pd.factorize(np.array([row.tobytes() for row in documents.context_ids], object))
        rows = [np.frombuffer(row, np.int64) for row in distinct]
    else:
        contexts = documents.contexts or [""] * documents.n_texts
        of_text, distinct = pd.factorize(np.array(contexts, object))
        encoded = encode(vocabulary, list(distinct), None, markers)
        rows = np.split(encoded.ids, encoded.bounds[1:])[:-1]
        notes += [] if markers else typed_marker_notes(vocabulary, replace(documents, texts=contexts, leads=None))
        unknown = count_unknown(encoded, vocabulary, Characters(list(distinct)))[of_text]
        if len(texts := np.flatnonzero(unknown)):
            wording = "The tokenizer of {model} has no token for parts of the source of " + _TEXTS + "."
            notes.append(documents.note("unknown tokens in source", wording, texts, model=name))
    if len(texts := np.flatnonzero(np.array(list(map(len, rows)), np.int64)[of_text] == 0)):
        wording = "{model} scores the answer to a source, and there is none for " + _TEXTS + ". Give it as context=."
        notes.append(documents.note("no source", wording, texts, option="context", model=name))
    sources = _source_tokens([_add_special_tokens(vocabulary, row) for row in rows], of_text)
    if sources.ids.max(initial=0) >= (n_embeddings or vocabulary.size):
        wording = "A source has the id {id:,}, which {model} lacks. Use its own tokenizer."
        raise LogprobeError(wording, kind="unknown id", id=sources.ids.max(), model=name)
    return sources, notes


def fit_sources(
    sources: SourceTokens, vocabulary: Vocabulary, window: int, may_cut: bool, keeps_end: bool, first_id: int
) -> tuple[SourceTokens, list[LogprobeWarning]]:
    """Cut the sources that are longer than the window, or refuse them unless the user has chosen the window."""
    lengths = np.diff(sources.bounds)[sources.of_text]
    if not len(texts := np.flatnonzero(lengths > window)):
        return sources, []
    problem = "The source of " + _TEXTS + " has up to {longest:,} tokens, and the model takes {window:,}."
    fields: dict[str, Any] = {"place": Place("text", first_id + int(texts[0])), "count": len(texts), "option": "window"}
    fields |= {"longest": lengths.max(), "window": window}
    if not may_cut:
        raise LogprobeError(
            problem + " To cut it there, give window={window}. A model with relative positions, such as T5, also "
            "runs on more if you raise context_length.",
            kind="long source",
            **fields,
        )
    before = window - len(vocabulary.suffix) if not keeps_end else len(vocabulary.prefix)
    rows = np.split(sources.ids, sources.bounds[1:])[:-1]
    rows = [np.delete(row, slice(before, before + max(0, len(row) - window))) for row in rows]
    wording = problem + (" Its start is cut off." if keeps_end else " Its end is cut off.")
    return _source_tokens(rows, sources.of_text), [LogprobeWarning(wording, kind="cut source", **fields)]


def _add_special_tokens(vocabulary: Vocabulary, row: Ints) -> Ints:
    """Put the tokenizer's tokens around a source, unless given ids or typed markers have them already."""
    ids = tuple(row.tolist())
    prefix = () if ids[: len(vocabulary.prefix)] == vocabulary.prefix else vocabulary.prefix
    suffix = () if ids[len(ids) - len(vocabulary.suffix) :] == vocabulary.suffix else vocabulary.suffix
    return np.array(prefix + ids + suffix or vocabulary.bos_else_eos, np.int64)


def _source_tokens(rows: list[Ints], of_text: Ints) -> SourceTokens:
    return SourceTokens(np.concatenate([np.empty(0, np.int64), *rows]), bounds_of(list(map(len, rows))), of_text)
