"""Tokenize examples as scoring does, into arrays that are mapped from temporary files."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from logprobe.core.arrays import Bools, Ints, bounds_of, owners
from logprobe.core.errors import LogprobeError, LogprobeWarning, Place, merge_notes, warn
from logprobe.inputs.conversations import Conversation
from logprobe.inputs.documents import Documents
from logprobe.inputs.tokens.encoding import Tokenized
from logprobe.inputs.tokens.tokenizing import tokenize_documents
from logprobe.inputs.tokens.vocabulary import Vocabulary
from logprobe.lab.training.examples import Example, Prompted, in_batches, length_of, open_temporary

_PIECE = 1 << 16  # characters of a long text that are tokenized as one string
_MARGIN = 256  # more on either side, so that the tokens at a cut are those of the whole text
_TOKENS_AT_ONCE = 1 << 22
_QUOTED = 60  # characters, by which a user can find a conversation


@dataclass(frozen=True)
class Tokens:
    """Sequence s is `ids[bounds[s]:bounds[s + 1]]`, without start tokens. An end token is there only after answers."""

    ids: NDArray[Any]
    bounds: Ints
    answers: Ints | None = None  # where each begins and stops in `ids`, by turns. Without them every token is learned
    starts: Bools | None = None  # with answers: whether the start tokens go before each sequence

    @property
    def n_learned(self) -> int:
        if self.answers is None:
            return len(self.ids)
        return int(np.diff(self.answers)[::2].sum())

    @property
    def has_prompt(self) -> Bools:
        """Return whether each sequence has more before its first answer than a token to predict from."""
        starts = self.bounds[:-1]
        if self.answers is None:
            return np.zeros(len(starts), bool)
        begins = self.answers[::2]
        return np.asarray(begins[np.searchsorted(begins, starts)] > starts + 1)

    def is_learned(self, places: Ints) -> Bools:
        if self.answers is None:
            return np.ones(len(places), bool)
        return np.asarray(np.searchsorted(self.answers, places, "right") % 2 == 1)

    def places_of(self, numbers: Ints) -> Ints:
        """Return where in `ids` the learned tokens with these numbers are."""
        if self.answers is None:
            return numbers
        before = bounds_of(np.diff(self.answers)[::2])
        answer = np.searchsorted(before, numbers, "right") - 1
        return self.answers[2 * answer] + numbers - before[answer]

    def counts(self, size: int) -> Ints:
        """Return how often each id is learned."""
        counts = np.zeros(size, np.int64)
        for start in range(0, len(self.ids), _TOKENS_AT_ONCE):
            ids = self.ids[start : start + _TOKENS_AT_ONCE]
            if self.answers is not None:
                ids = ids[self.is_learned(start + np.arange(len(ids)))]
            counts += np.bincount(ids, minlength=size)
        return counts


@dataclass(frozen=True)
class Dataset:
    """The tokens of a run. They last as long as the process, and are made again when the run resumes."""

    training: Tokens
    held_out: Tokens
    note: str | None  # on the copies that were left out

    def digest(self) -> str:
        hasher = hashlib.sha256()
        for tokens in (self.training, self.held_out):
            for array in (tokens.ids, tokens.bounds, tokens.answers, tokens.starts):
                hasher.update(b"" if array is None else array.data)
        return hasher.hexdigest()


def write_tokens(texts: Iterable[str], vocabulary: Vocabulary, folder: Path, markers: bool = False) -> Tokens:
    """Tokenize plain texts onto the folder's disk."""
    if markers:
        texts = (_without_start(text, vocabulary) for text in texts)
    written = 0
    with open_temporary(folder) as ids, open_temporary(folder) as bounds:
        bounds.write(np.zeros(1, "<i8").tobytes())
        for batch in in_batches(_pieces(texts), lambda piece: len(piece[0])):
            strings, first, stop, ends_text = zip(*batch, strict=True)
            pieces = vocabulary.tokenize(list(strings), markers)
            piece = owners(pieces.counts)
            last = np.array(ends_text)
            before_stop = (pieces.start < np.array(stop)[piece]) | last[piece]
            kept = (pieces.start >= np.array(first)[piece]) & before_stop
            ends = written + np.cumsum(np.bincount(piece[kept], minlength=len(batch)))
            ids.write(pieces.ids[kept].astype(_id_type(vocabulary)).tobytes())
            bounds.write(ends[last].astype("<i8").tobytes())
            written = int(ends[-1])
        return Tokens(_map_file(ids, _id_type(vocabulary)), _map_file(bounds, "<i8"))


def write_answers(
    examples: Iterable[Example], vocabulary: Vocabulary, name: str, masked: bool, folder: Path, markers: bool = False
) -> Tokens:
    """Tokenize prompts and conversations onto the folder's disk. A plain text among them is all answer."""
    written = 0
    notes: list[LogprobeWarning] = []
    with ExitStack() as stack:
        files = [stack.enter_context(open_temporary(folder)) for _ in range(4)]
        ids_file, bounds_file, answers_file, starts_file = files
        bounds_file.write(np.zeros(1, "<i8").tobytes())
        for batch in _uniform_batches(examples):
            found = _tokenize_batch(batch, vocabulary, name, markers)
            notes += found.notes
            for ids, is_answer, has_start in _sequences(found, vocabulary, masked):
                edges = np.flatnonzero(np.diff(is_answer, prepend=False, append=False))
                ids_file.write(ids.astype(_id_type(vocabulary)).tobytes())
                answers_file.write((written + edges).astype("<i8").tobytes())
                starts_file.write(bytes([has_start]))
                written += len(ids)
                bounds_file.write(written.to_bytes(8, "little"))
        for note in merge_notes(notes):
            warn(note)
        return Tokens(*map(_map_file, files, (_id_type(vocabulary), "<i8", "<i8", bool)))


def _sequences(found: Tokenized, vocabulary: Vocabulary, masked: bool) -> Iterator[tuple[Ints, Bools, bool]]:
    """Yield the ids of each sequence with an answer, which are learned, and whether start tokens go before them."""
    encoded = found.encoded
    is_chat = found.bos is not None
    has_start = found.bos if is_chat else bool(vocabulary.start_ids)
    needs_end = not (is_chat or masked) and vocabulary.eos_id is not None
    for first, stop in pairwise(encoded.sequences.tolist()):
        ids = encoded.ids[first:stop]
        is_answer = encoded.own[first:stop].copy()
        if needs_end and is_answer.any():
            ids = np.append(ids, [vocabulary.eos_id])
            is_answer = np.append(is_answer, True)
        if not (has_start or masked):
            is_answer[:1] = False  # nothing is there to predict it from
        if is_answer.any():
            length = np.flatnonzero(is_answer)[-1] + 1  # what follows the last answer teaches nothing
            yield ids[:length], is_answer[:length], bool(has_start)


def _tokenize_batch(batch: list[Any], vocabulary: Vocabulary, name: str, markers: bool) -> Tokenized:
    if isinstance(batch[0], Conversation):
        documents = Documents([], conversations=batch)
    else:
        pairs = [Prompted("", each) if isinstance(each, str) else each for each in batch]
        prompts = [_without_start(pair.prompt, vocabulary) if markers else pair.prompt for pair in pairs]
        documents = Documents([pair.answer for pair in pairs], prompts)
    try:
        return tokenize_documents(vocabulary, documents, name, end_of_turn=True, markers=markers)
    except LogprobeError as error:
        if error.place is None or documents.conversations is None:
            raise
        # Its number counts from the batch's start, and the user can't know where that is.
        messages = batch[error.place.number].messages
        error.place = Place("conversation", 0)
        said = " / ".join(message["content"] for message in messages if message["role"] != "system")
        wording = "In the conversation that begins {said!r}: {cause}"
        raise LogprobeError(wording, kind=error.kind, said=said[:_QUOTED], cause=error) from error


def _uniform_batches(examples: Iterable[Example]) -> Iterator[list[Example]]:
    """Yield batches that hold only conversations, or none."""
    for _, alike in groupby(examples, lambda example: isinstance(example, Conversation)):
        yield from in_batches(alike, length_of)


def _without_start(text: str, vocabulary: Vocabulary) -> str:
    """Remove the start tokens that a template has typed before a text, since each sequence gets them anyway."""
    return text.removeprefix("".join(vocabulary.tokenizer.convert_ids_to_tokens(list(vocabulary.start_ids))))


def _id_type(vocabulary: Vocabulary) -> str:
    return "<u2" if vocabulary.size <= 1 << 16 else "<u4"


def _pieces(texts: Iterable[str]) -> Iterator[tuple[str, int, int, bool]]:
    """Yield each piece with its margins, where the piece itself starts and stops, and whether its text ends there."""
    for text in texts:
        for start in range(0, len(text), _PIECE):
            lead = min(start, _MARGIN)
            stop = start + _PIECE
            yield text[start - lead : stop + _MARGIN], lead, lead + _PIECE, stop >= len(text)


def _map_file(file: IO[bytes], dtype: Any) -> NDArray[Any]:
    """Return what was written as an array, which outlives the file's closing."""
    file.flush()
    return np.memmap(file, dtype, "r") if file.tell() else np.zeros(0, dtype)
