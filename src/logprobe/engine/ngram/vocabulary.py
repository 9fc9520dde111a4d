"""Cut text into an n-gram model's words or pieces. Each line is a sentence, so `</s>` closes all but a text's last."""

import unicodedata
from collections.abc import Callable
from functools import cache, cached_property
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from logprobe.core.arrays import Ints, bounds_of, changes, owners, ranges
from logprobe.core.errors import LogprobeError, first_line, optional_module
from logprobe.engine.files import find_file
from logprobe.inputs.characters import Characters
from logprobe.inputs.tokens.listed import ListedVocabulary, TokenList
from logprobe.inputs.tokens.vocabulary import Pieces

MARKERS = ("<unk>", "<s>", "</s>")
UNKNOWN, START, END = range(len(MARKERS))

_CCNET = "ccnet"
_SEPARATES = np.isin(np.arange(34), [9, 10, 11, 12, 13, 32])  # KenLM cuts at these alone


# What each mark becomes, by cc_net's text_normalizer.
_MARKS_FOR = {
    '"': "„“”«»「」《》",
    "'": "´’",
    ",": "，、",
    ":": "∶：",
    "-": "–━►",
    " - ": "—",
    ". ": "．",
    "...": "…",
} | dict(zip(".?!();~<>[]%", "。？！（）；～〈〉【】％", strict=True))
_PLAIN = {mark: plain for plain, marks in _MARKS_FOR.items() for mark in marks}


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
        self._sentencepiece = SentencePieceTokenizer(find_file(file), self._ids) if file else None
        self._check_pieces()

    def tokenize(self, strings: list[str], markers: bool = False) -> Pieces:
        characters = Characters(strings)
        if self._normalises:
            string, origin = normalise_ccnet(characters.string)
            ids, start, end = self._cut(Characters([string]))
            origin = np.append(origin, len(characters.codes))
            end = np.where(end > start, origin[end - 1] + 1, origin[start])
            start = origin[start]
        else:
            ids, start, end = self._cut(characters)
        if not markers:
            ids[ids < len(MARKERS)] = UNKNOWN
        line = _count_edges(np.flatnonzero(characters.codes == ord("\n")) + 1, start)
        text = _count_edges(characters.base[1:], start)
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
        """Return each token's id, start and end."""
        if self._sentencepiece is not None:
            return self._sentencepiece.cut(characters.string)
        is_solid = ~_SEPARATES.take(characters.codes, mode="clip")
        start, end = np.flatnonzero(np.diff(is_solid, prepend=False)).reshape(-1, 2).T
        coded = characters.slices(start, end).dictionary_encode()
        return self._ids(coded.dictionary.to_pylist())[coded.indices.to_numpy()], start, end

    def _ids(self, words: list[str]) -> Ints:
        return np.fromiter(map(self.tokenizer.get_vocab().get, words, repeat(UNKNOWN)), np.int64, len(words))

    def _check_pieces(self) -> None:
        """Refuse a tokenizer that doesn't suit the model's words. With it, nearly every token would be unknown."""
        words = self.tokenizer.tokens
        is_of_pieces = sum(word.startswith("▁") for word in words) > len(words) / 10
        if is_of_pieces and self._sentencepiece is None:
            raise LogprobeError(
                "The model's words are SentencePiece's pieces. Name that file with tokenizer=, and if the model is "
                "CCNet's, put ccnet: before it, as in ccnet:en.sp.model.",
                kind="no tokenizer",
                option="tokenizer",
            )
        if self._sentencepiece is not None and not any(word.startswith("▁") for word in words):
            wording = "The model has whole words, and no pieces of SentencePiece. Leave out tokenizer=."
            raise LogprobeError(wording, kind="wrong tokenizer", option="tokenizer")


def _count_edges(edges: Ints, places: Ints) -> Ints:
    """Return how many of the edges each place has reached. Both ascend, and the edges are few."""
    return np.repeat(np.arange(len(edges) + 1), np.diff(np.searchsorted(places, edges), prepend=0, append=len(places)))


class SentencePieceTokenizer:
    def __init__(self, path: Path, ids_of: Callable[[list[str]], Ints]) -> None:
        """`ids_of` gives the n-gram model's ids for some pieces."""
        sentencepiece = optional_module("sentencepiece", "ngram", "A SentencePiece tokenizer")
        try:
            self._processor = sentencepiece.SentencePieceProcessor(model_file=str(path))
        except (OSError, RuntimeError) as error:
            raise LogprobeError(
                f"{path} is no SentencePiece model ({first_line(error)}). Give its .model file.",
                kind="wrong tokenizer",
                option="tokenizer",
            ) from error
        pieces = self._processor.id_to_piece(list(range(len(self._processor))))
        self._ids_of = ids_of
        self._ids = ids_of(pieces)
        self._lengths = np.array(list(map(len, pieces)))
        self._spellings = pa.array([piece.replace("▁", " ") for piece in pieces])

    def cut(self, string: str) -> tuple[Ints, Ints, Ints]:
        """Return each piece's id, start and end.

        SentencePiece takes four times as long when it gives offsets. Where a line's pieces spell it, their lengths do.
        """
        lines = string.split("\n")
        base = bounds_of([len(line) + 1 for line in lines])[:-1]
        rows = self._processor.encode(lines, return_type="numpy")
        counts = np.array(list(map(len, rows)))
        bounds = bounds_of(counts)
        pieces = np.concatenate(rows)
        ids = self._ids[pieces]
        reached = bounds_of(self._lengths[pieces])
        before = np.repeat(reached[bounds[:-1]] + 1, counts)  # the 1 is the space that it puts before a line
        start = np.maximum(reached[:-1] - before, 0)
        end = reached[1:] - before

        spelled = pc.binary_join(pa.LargeListArray.from_arrays(bounds, self._spellings.take(pieces)), "").to_pylist()
        changed = [i for i, line in enumerate(lines) if counts[i] and spelled[i] != f" {line}"]
        slots = ranges(bounds[changed], counts[changed])
        ids[slots], start[slots], end[slots] = self._with_offsets([lines[i] for i in changed])
        shift = np.repeat(base, counts)
        return ids, start + shift, end + shift

    def _with_offsets(self, lines: list[str]) -> tuple[Ints, Ints, Ints]:
        cut = self._processor.encode(lines, return_type="offset_mapping")
        ids = self._ids_of(list(chain.from_iterable(line["pieces"] for line in cut)))
        spans = chain.from_iterable(line["offsets"] for line in cut)
        offsets = np.fromiter(chain.from_iterable(spans), np.int64, 2 * len(ids))
        return ids, offsets[0::2], offsets[1::2]


def normalise_ccnet(characters: str) -> tuple[str, Ints]:
    """Normalise text as CCNet does (Wenzek et al. 2020), but keep its line breaks.

    Also return, for each new character, the place of the one that it stands for.
    """
    lowered = characters.replace("İ", "I").lower()  # all others keep their length
    codes = np.frombuffer(lowered.encode("utf-32-le"), np.uint32)
    present = np.flatnonzero(np.bincount(codes))
    table = {code: _plain(chr(code)) for code in present.tolist()}
    lengths = np.zeros(present.max(initial=0) + 1, np.int64)
    lengths[present] = list(map(len, table.values()))
    return lowered.translate(table), owners(lengths[codes])


@cache
def _plain(character: str) -> str:
    if character == "\n":
        return character
    parts = [part for part in unicodedata.normalize("NFD", character) if unicodedata.category(part) not in ("Mn", "Cc")]
    return "".join("0" if part.isdecimal() else _PLAIN.get(part, part) for part in parts)
