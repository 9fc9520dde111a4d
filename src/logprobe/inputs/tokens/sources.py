"""Contexts as the sources of an encoder-decoder."""

from dataclasses import replace

import numpy as np
import pandas as pd

from logprobe.core.arrays import Ints, bounds_of
from logprobe.core.errors import LogprobeError
from logprobe.core.wording import plural
from logprobe.inputs.characters import Characters
from logprobe.inputs.documents import Documents
from logprobe.inputs.tokens.encoding import SourceTokens, count_unknown, encode
from logprobe.inputs.tokens.tokenizing import typed_marker_notes
from logprobe.inputs.tokens.vocabulary import Vocabulary


def encode_sources(
    vocabulary: Vocabulary, passages: Documents, name: str, markers: bool, n_embeddings: int | None
) -> tuple[SourceTokens, list[str]]:
    """Each between the tokens that its tokenizer adds. Also what the user should hear."""
    notes = []
    if passages.context_ids is not None:
        of_text, distinct = pd.factorize(np.array([row.tobytes() for row in passages.context_ids], object))
        rows = [np.frombuffer(row, np.int64) for row in distinct]
    else:
        contexts = passages.contexts or [""] * passages.n_texts
        of_text, distinct = pd.factorize(np.array(contexts, object))
        encoded = encode(vocabulary, list(distinct), None, markers)
        rows = np.split(encoded.ids, encoded.bounds[1:])[:-1]
        notes += [] if markers else typed_marker_notes(vocabulary, replace(passages, texts=contexts, leads=None))
        unknown = count_unknown(encoded, vocabulary, Characters(list(distinct)))[of_text]
        if len(texts := np.flatnonzero(unknown)):
            notes.append(f"The tokenizer of {name} has no token for parts of the source of {_named(texts)}.")
    if len(texts := np.flatnonzero(np.array(list(map(len, rows)), np.int64)[of_text] == 0)):
        notes.append(
            f"{name} scores the answer to a source, and there is none for {_named(texts)}. Give it as context=."
        )
    sources = _gathered([_framed(vocabulary, row) for row in rows], of_text)
    if sources.ids.max(initial=0) >= (n_embeddings or vocabulary.size):
        raise LogprobeError(f"A source has the id {sources.ids.max():,}, which {name} lacks. Use its own tokenizer.")
    return sources, notes


def fit_sources(
    sources: SourceTokens, vocabulary: Vocabulary, window: int, may_cut: bool, keeps_end: bool
) -> tuple[SourceTokens, list[str]]:
    """A source can't be read in windows, so one that is too long is refused, unless the user has chosen the window."""
    lengths = np.diff(sources.bounds)[sources.of_text]
    if not len(texts := np.flatnonzero(lengths > window)):
        return sources, []
    problem = f"The source of {_named(texts)} has up to {lengths.max():,} tokens, and the model takes {window:,}."
    if not may_cut:
        raise LogprobeError(
            f"{problem} To cut it there, give window={window}. A model with relative positions, such as T5, also "
            "runs on more if you raise context_length."
        )
    before = window - len(vocabulary.suffix) if not keeps_end else len(vocabulary.prefix)
    rows = np.split(sources.ids, sources.bounds[1:])[:-1]
    rows = [np.delete(row, slice(before, before + max(0, len(row) - window))) for row in rows]
    return _gathered(rows, sources.of_text), [f"{problem} Its {'start' if keeps_end else 'end'} is cut off."]


def _framed(vocabulary: Vocabulary, row: Ints) -> Ints:
    """Given ids, and typed markers, may hold those tokens already."""
    ids = tuple(row.tolist())
    prefix = () if ids[: len(vocabulary.prefix)] == vocabulary.prefix else vocabulary.prefix
    suffix = () if ids[len(ids) - len(vocabulary.suffix) :] == vocabulary.suffix else vocabulary.suffix
    return np.array(prefix + ids + suffix or vocabulary.bos_else_eos, np.int64)


def _gathered(rows: list[Ints], of_text: Ints) -> SourceTokens:
    return SourceTokens(np.concatenate([np.empty(0, np.int64), *rows]), bounds_of(list(map(len, rows))), of_text)


def _named(texts: Ints) -> str:
    return f"{plural(len(texts), 'text')} (the first is text {texts[0]})"
