"""Text as an n-gram model's words. Each line is a sentence, so `</s>` closes every line but a text's last."""

from functools import cached_property
from itertools import repeat

import numpy as np
import pyarrow as pa

from logprobe.core.arrays import Ints, changes
from logprobe.core.errors import LogprobeError
from logprobe.engine.files import existing
from logprobe.engine.ngram.ccnet import normalised
from logprobe.engine.ngram.pieces import PieceCutter
from logprobe.engine.ngram.words import MARKERS
from logprobe.inputs.characters import Characters
from logprobe.inputs.tokens.listed import ListedVocabulary, TokenList
from logprobe.inputs.tokens.vocabulary import Pieces

UNKNOWN, START, END = range(len(MARKERS))

_CCNET = "ccnet"
_SEPARATES = np.isin(np.arange(34), [9, 10, 11, 12, 13, 32])  # KenLM cuts at these alone


class NgramVocabulary(ListedVocabulary):
    def __init__(self, words: list[str], tokenizer: str) -> None:
        """`tokenizer` is a SentencePiece file, "ccnet", or both as in "ccnet:en.sp.model"."""
        tokens = TokenList(tokenizer or "spaces", words)
        super().__init__(
            tokens, bos_id=START, eos_id=END, unknown_id=UNKNOWN, special_ids=range(len(MARKERS)), adds_bos=True
        )
        file = tokenizer
        self._normalises = file.partition(":")[0] == _CCNET
        if self._normalises:
            file = file.partition(":")[2]
        self._sentencepiece = PieceCutter(existing(file), self._ids) if file else None
        self._check_pieces()

    def tokenize(self, strings: list[str], markers: bool = False) -> Pieces:
        characters = Characters(strings)
        if self._normalises:
            string, origin = normalised(characters.string)
            ids, start, end = self._cut(Characters([string]))
            origin = np.append(origin, len(characters.codes))
            end = np.where(end > start, origin[end - 1] + 1, origin[start])
            start = origin[start]
        else:
            ids, start, end = self._cut(characters)
        if not markers:
            ids[ids < len(MARKERS)] = UNKNOWN
        line = _among(np.flatnonzero(characters.codes == ord("\n")) + 1, start)
        text = _among(characters.base[1:], start)
        at = np.flatnonzero(changes(line) & ~changes(text))
        at = at[ids[at - 1] != END]
        text = np.insert(text, at, text[at])
        base = characters.base[text]
        return Pieces(
            counts=np.bincount(text, minlength=len(strings)),
            ids=np.insert(ids, at, END),
            start=np.insert(start, at, end[at - 1]) - base,
            end=np.insert(end, at, end[at - 1]) - base,
            word=np.arange(len(text)),
        )

    def decode(self, rows: list[Ints]) -> list[str]:
        words = (self.words[row[row < self.size]].tolist() for row in rows)
        if self._sentencepiece is None:
            return ["".join(f" {word}" for word in own) for own in words]
        return ["".join(own).replace("▁", " ") for own in words]

    @cached_property
    def words(self) -> np.ndarray:
        return np.array(self.tokenizer.tokens, object)

    @cached_property
    def spellings(self) -> pa.Array:
        return pa.array(self.tokenizer.tokens, pa.large_binary())

    def _cut(self, characters: Characters) -> tuple[Ints, Ints, Ints]:
        """Each token's id, start and end."""
        if self._sentencepiece is not None:
            return self._sentencepiece.cut(characters.string)
        is_solid = ~_SEPARATES.take(characters.codes, mode="clip")
        start, end = np.flatnonzero(np.diff(is_solid, prepend=False)).reshape(-1, 2).T
        coded = characters.slices(start, end).dictionary_encode()
        return self._ids(coded.dictionary.to_pylist())[coded.indices.to_numpy()], start, end

    def _ids(self, words: list[str]) -> Ints:
        return np.fromiter(map(self.tokenizer.get_vocab().get, words, repeat(UNKNOWN)), np.int64, len(words))

    def _check_pieces(self) -> None:
        """With the wrong cut nearly every token would be unknown."""
        words = self.tokenizer.tokens
        is_of_pieces = sum(word.startswith("▁") for word in words) > len(words) / 10
        if is_of_pieces and self._sentencepiece is None:
            raise LogprobeError(
                "The model's words are SentencePiece's pieces. Name that file with tokenizer=, and if the model is "
                "CCNet's, put ccnet: before it, as in ccnet:en.sp.model."
            )
        if self._sentencepiece is not None and not any(word.startswith("▁") for word in words):
            raise LogprobeError("The model has whole words, and no pieces of SentencePiece. Leave out tokenizer=.")


def _among(edges: Ints, places: Ints) -> Ints:
    """How many of the edges each place has reached. Both ascend, and the edges are few."""
    return np.repeat(np.arange(len(edges) + 1), np.diff(np.searchsorted(places, edges), prepend=0, append=len(places)))
