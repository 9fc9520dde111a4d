"""The back end for an ARPA file or a KenLM binary, and the tokenizer for its words or pieces. It imports no torch."""

import bz2
import gzip
import lzma
import math
import mmap
import os
import struct
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import version
from itertools import chain, pairwise, repeat, takewhile
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from logprobe.core.arrays import Floats, Ints, bounds_of, changes, owners, ranges
from logprobe.core.errors import LogprobeError, first_line, optional_module
from logprobe.engine.files import KENLM_MAGIC, find_file
from logprobe.engine.identity import Identity, digest_of_files
from logprobe.engine.options import LoadOptions
from logprobe.engine.plans.plan import Plan
from logprobe.engine.protocol import Abilities, Backend, ModelOutput, OutputRequest, ProgressCallback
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

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_N_UNIGRAMS_AT = 108  # in a binary's header: lm/binary_format.cc
_SENTENCES_AT_ONCE = 1024
_LONGEST_SUM = 2000  # words. KenLM adds in float32, which is good to a millionth of the sum up to here.
_version = cache(version)  # each look-up searches the disk


class NgramVocabulary(ListedVocabulary):
    """An n-gram model's words. Each line is a sentence, so `</s>` closes every line but a text's last."""

    def __init__(self, words: list[str], tokenizer: str) -> None:
        """List the words. `tokenizer` is a SentencePiece file, "ccnet", or both as in "ccnet:en.sp.model"."""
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
        """Load a SentencePiece model. `ids_of` gives the n-gram model's ids for some pieces."""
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


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class NgramBackend(Backend):
    vocabulary: NgramVocabulary
    weights: str  # the file's digest

    def run(self, plan: Plan, request: OutputRequest, report: ProgressCallback) -> ModelOutput:
        """Score only the words that a read rests on. Rows are whole windows, so each target follows its column."""
        reads = plan.reads
        slot = plan.starts[reads.row] + reads.column + 1
        first = np.full(len(plan.starts), len(plan.pool))
        np.minimum.at(first, reads.row, slot)
        first = np.maximum(first - self.module.order + 1, plan.starts)
        lengths = plan.starts + plan.lengths - first
        bounds = bounds_of(lengths)
        values = self._score_tokens(plan.pool[ranges(first, lengths)], bounds, report)
        return {"logprob": values[slot + (bounds[:-1] - first)[reads.row]] * math.log(10)}

    def _score_tokens(self, ids: Ints, bounds: Ints, report: ProgressCallback) -> Floats:
        """Return the log10 probability of each token after those before it in its row and sentence."""
        is_marker = (ids == END) | (ids == START)  # after either, a sentence begins
        edges = np.union1d(bounds, np.flatnonzero(is_marker) + 1)
        has_start = ~np.isin(edges[:-1], bounds)
        sentences = list(zip(pairwise(edges.tolist()), has_start.tolist(), strict=True))
        words = self.vocabulary.words[ids].tolist()
        score = self.module.full_scores
        values = np.empty(len(ids))
        for at in range(0, len(sentences), _SENTENCES_AT_ONCE):
            part = sentences[at : at + _SENTENCES_AT_ONCE]
            scores = (score(" ".join(words[start:stop]), bos, False) for (start, stop), bos in part)
            own = slice(part[0][0][0], part[-1][0][1])
            values[own] = np.fromiter(map(itemgetter(0), chain.from_iterable(scores)), float, own.stop - own.start)
            report(own.stop, len(ids))
        return values

    def totals(self, ids: Ints, bounds: Ints) -> Floats:
        edges = np.union1d(bounds, np.flatnonzero((ids == END) | (ids == START)) + 1)
        sentences = pa.LargeListArray.from_arrays(edges, self.vocabulary.spellings.take(ids))
        spelled = pc.binary_join(sentences, pa.scalar(b" ", pa.large_binary())).to_pylist()
        sums = list(map(self._sum, spelled, np.diff(edges).tolist()))
        text = np.searchsorted(bounds, edges[:-1], "right") - 1
        return np.bincount(text, sums, len(bounds) - 1).astype(float) * math.log(10)

    def _sum(self, sentence: bytes, n_words: int) -> float:
        if n_words <= _LONGEST_SUM:
            return self.module.score(sentence, True, False)
        return math.fsum(map(itemgetter(0), self.module.full_scores(sentence, True, False)))

    def identity(self, afresh: bool = False) -> Identity:
        return Identity(self.weights, self.vocabulary.digest)

    @property
    def abilities(self) -> Abilities:
        return Abilities(batch_tokens=2**14, has_totals=True)

    def settings(self) -> dict[str, Any]:
        return {"engine": f"KenLM, order {self.module.order}", "versions": {"kenlm": _version("kenlm")}}


def load_ngram(options: LoadOptions) -> NgramBackend:
    options.refuse("An n-gram model", "revision", "context_length")
    if options.tokenizer is not None and not isinstance(options.tokenizer, str | os.PathLike):
        wording = "An n-gram model's tokenizer is a SentencePiece file. Give its path."
        raise LogprobeError(wording, kind="wrong tokenizer", option="tokenizer")
    path = find_file(options.model)
    kenlm = optional_module("kenlm", "ngram", "An n-gram model")
    config = kenlm.Config()
    config.show_progress = False
    config.arpa_complain = kenlm.ARPALoadComplain.NONE
    try:
        model = kenlm.Model(str(path), config)
    except (OSError, ValueError) as error:
        reason = first_line(ValueError(str(error).rpartition("Exception")[2].strip(" .)")))
        wording = f"KenLM can't read {path} ({reason}). Check that the file is whole."
        raise LogprobeError(wording, kind="damaged model") from error
    vocabulary = NgramVocabulary(read_words(path), os.fspath(options.tokenizer or ""))
    return NgramBackend(
        name=options.name or options.model,
        source=options.model,
        vocabulary=vocabulary,
        n_logits=vocabulary.size,
        module=model,
        weights=digest_of_files([path]),
    )


def read_words(path: Path) -> list[str]:
    """Return the model's words, which KenLM's Python module doesn't list.

    The markers come first and the others are sorted, so that an ARPA file and its binary give the same ids.
    """
    with path.open("rb") as file:
        is_binary = file.read(len(KENLM_MAGIC)) == KENLM_MAGIC
    spelled = _read_binary_words(path) if is_binary else _read_arpa_words(path)
    words = b"\n".join(spelled).decode(errors="replace").split("\n")
    return [*MARKERS, *sorted(set(words) - set(MARKERS))]


def _read_arpa_words(path: Path) -> list[bytes]:
    with _OPENERS.get(path.suffix, open)(path, "rb") as file:
        for line in file:
            if line.strip() == b"\\1-grams:":
                break
        entries = map(bytes.split, takewhile(lambda line: not line.startswith(b"\\"), file))
        return [fields[1] for fields in entries if fields]


def _read_binary_words(path: Path) -> list[bytes]:
    """Read the words from the file's end, where each is closed by a zero byte, from <unk> on."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        (n_words,) = struct.unpack_from("Q", data, _N_UNIGRAMS_AT)
        start = len(data)
        while (start := data.rfind(b"<unk>\0", 0, start)) >= 0:
            if len(words := data[start:].split(b"\0")[:-1]) >= n_words:
                return words
    wording = f"{path} doesn't list its words. Build it again with build_binary, without -v."
    raise LogprobeError(wording, kind="damaged model")
