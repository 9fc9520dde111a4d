"""The back end for an ARPA file or a KenLM binary. It imports no torch."""

import bz2
import gzip
import lzma
import math
import mmap
import os
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from itertools import chain, pairwise, takewhile
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from logprobe.core.arrays import Floats, Ints, bounds_of, ranges
from logprobe.core.errors import LogprobeError, first_line, optional_module
from logprobe.engine.files import KENLM_MAGIC, find_file
from logprobe.engine.identity import Identity, digest_of_files
from logprobe.engine.ngram.vocabulary import END, MARKERS, START, NgramVocabulary
from logprobe.engine.options import LoadOptions
from logprobe.engine.plans.plan import Plan
from logprobe.engine.protocol import Abilities, Backend, ModelOutput, OutputRequest, ProgressCallback

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_N_UNIGRAMS_AT = 108  # in a binary's header: lm/binary_format.cc
_SENTENCES_AT_ONCE = 1024
_LONGEST_SUM = 2000  # words. KenLM adds in float32, which is good to a millionth of the sum up to here.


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
        return {"engine": f"KenLM, order {self.module.order}", "versions": {"kenlm": _kenlm_version()}}


@cache
def _kenlm_version() -> str:
    return version("kenlm")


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
