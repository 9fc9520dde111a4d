"""Prompts and conversations as token sequences, cut as scoring cuts them, with the places of their answers."""

import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from logprobe.core.arrays import Bools, Ints
from logprobe.core.errors import LogprobeError, warn
from logprobe.inputs.conversations import Conversation
from logprobe.inputs.documents import Documents
from logprobe.inputs.tokens.tokenizing import Tokenized, tokenize_documents
from logprobe.inputs.tokens.vocabulary import Vocabulary
from logprobe.lab.training.examples import Example, Prompted, length_of
from logprobe.lab.training.tokens import Tokens, id_type, in_batches, without_start
from logprobe.lab.training.unnamed import mapped, unnamed_file

_QUOTED = 60  # characters, by which a user can find a conversation


def write_answers(
    examples: Iterable[Example], vocabulary: Vocabulary, name: str, masked: bool, folder: Path, markers: bool = False
) -> Tokens:
    """Tokenize the examples onto the folder's disk. A plain text is all answer."""
    written = 0
    notes: dict[str, str] = {}  # the first of each kind
    with ExitStack() as stack:
        files = [stack.enter_context(unnamed_file(folder)) for _ in range(4)]
        ids_file, bounds_file, answers_file, starts_file = files
        bounds_file.write(np.zeros(1, "<i8").tobytes())
        for batch in _batches(examples):
            found = _tokenized(batch, vocabulary, name, markers)
            for note in found.notes:
                notes.setdefault(re.split(r"\d", note)[0], note)
            for ids, is_answer, has_start in _sequences(found, vocabulary, masked):
                edges = np.flatnonzero(np.diff(is_answer, prepend=False, append=False))
                ids_file.write(ids.astype(id_type(vocabulary)).tobytes())
                answers_file.write((written + edges).astype("<i8").tobytes())
                starts_file.write(bytes([has_start]))
                written += len(ids)
                bounds_file.write(written.to_bytes(8, "little"))
        for note in notes.values():
            warn(note)
        return Tokens(*map(mapped, files, (id_type(vocabulary), "<i8", "<i8", bool)))


def _sequences(found: Tokenized, vocabulary: Vocabulary, masked: bool) -> Iterator[tuple[Ints, Bools, bool]]:
    """For each that has an answer: its ids, which of them are learned, and whether the start tokens go before it."""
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


def _tokenized(batch: list[Any], vocabulary: Vocabulary, name: str, markers: bool) -> Tokenized:
    if not isinstance(batch[0], Conversation):
        pairs = [Prompted("", each) if isinstance(each, str) else each for each in batch]
        prompts = [without_start(pair.prompt, vocabulary) if markers else pair.prompt for pair in pairs]
        passages = Documents([pair.answer for pair in pairs], prompts, {})
        return tokenize_documents(vocabulary, passages, name, end_of_turn=True, markers=markers)
    try:
        return tokenize_documents(
            vocabulary, Documents([], None, {}, conversations=batch), name, end_of_turn=True, markers=markers
        )
    except LogprobeError as error:
        # Its number counts from the batch's start, and the user can't know where that is.
        if len(batch) > 1:
            for conversation in batch:
                _tokenized([conversation], vocabulary, name, markers)
            raise
        said = " / ".join(message["content"] for message in batch[0].messages if message["role"] != "system")
        raise LogprobeError(f"In the conversation that begins {said[:_QUOTED]!r}: {error}") from error


def _batches(examples: Iterable[Example]) -> Iterator[list[Example]]:
    """Each holds conversations alone, or none."""
    for _, alike in groupby(examples, lambda example: isinstance(example, Conversation)):
        yield from in_batches(alike, length_of)
