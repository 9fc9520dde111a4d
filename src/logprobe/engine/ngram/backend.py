"""An ARPA file or a KenLM binary behind the seam. It imports no torch."""

import math
import os
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from itertools import chain, pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from logprobe.core.arrays import Floats, Ints, bounds_of, ranges
from logprobe.core.errors import LogprobeError, first_line, optional_module
from logprobe.engine.files import digest_of_files, existing
from logprobe.engine.identity import Identity
from logprobe.engine.ngram.vocabulary import END, START, NgramVocabulary
from logprobe.engine.ngram.words import BINARY_MAGIC, words_in
from logprobe.engine.options import LoadOptions
from logprobe.engine.plans.plan import Plan
from logprobe.engine.protocol import Abilities, Backend, ModelOutput, OutputRequest, ProgressCallback

_SUFFIXES = (".arpa", ".arpa.gz", ".arpa.bz2", ".arpa.xz", ".arpa.bin", ".klm", ".binary")
_SENTENCES_AT_ONCE = 1024
_LONGEST_SUM = 2000  # words. KenLM adds in float32, which is good to a millionth of the sum up to here.


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class NgramBackend(Backend):
    vocabulary: NgramVocabulary
    weights: str  # the file's digest

    def run(self, plan: Plan, wanted: OutputRequest, report: ProgressCallback) -> ModelOutput:
        """Rows are whole windows, so each target follows its column. Only the words that a read rests on are scored."""
        reads = plan.reads
        slot = plan.starts[reads.row] + reads.column + 1
        first = np.full(len(plan.starts), len(plan.pool))
        np.minimum.at(first, reads.row, slot)
        first = np.maximum(first - self.module.order + 1, plan.starts)
        lengths = plan.starts + plan.lengths - first
        bounds = bounds_of(lengths)
        values = self._in_sequence(plan.pool[ranges(first, lengths)], bounds, report)
        return {"logprob": values[slot + (bounds[:-1] - first)[reads.row]] * math.log(10)}

    def _in_sequence(self, ids: Ints, bounds: Ints, report: ProgressCallback) -> Floats:
        """The log10 of each token after those before it in its row and sentence."""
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


def is_ngram(name: str) -> bool:
    path = Path(name).expanduser()
    if not os.path.isfile(path):
        return name.lower().endswith(_SUFFIXES) and not os.path.isdir(path)
    with path.open("rb") as file:
        head = file.read(4096)
    return name.lower().endswith(_SUFFIXES) or head.startswith(BINARY_MAGIC) or b"\\data\\" in head


def load_ngram(stored: LoadOptions) -> NgramBackend:
    stored.refuse("An n-gram model", "revision", "context_length")
    if stored.tokenizer is not None and not isinstance(stored.tokenizer, str | os.PathLike):
        raise LogprobeError("An n-gram model's tokenizer is a SentencePiece file. Give its path.")
    path = existing(stored.model)
    kenlm = optional_module("kenlm", "ngram", "An n-gram model")
    config = kenlm.Config()
    config.show_progress = False
    config.arpa_complain = kenlm.ARPALoadComplain.NONE
    try:
        model = kenlm.Model(str(path), config)
    except (OSError, ValueError) as error:
        reason = first_line(ValueError(str(error).rpartition("Exception")[2].strip(" .)")))
        raise LogprobeError(f"KenLM can't read {path} ({reason}). Check that the file is whole.") from error
    vocabulary = NgramVocabulary(words_in(path), os.fspath(stored.tokenizer or ""))
    return NgramBackend(
        name=stored.name or stored.model,
        source=stored.model,
        vocabulary=vocabulary,
        n_logits=vocabulary.size,
        module=model,
        weights=digest_of_files([path]),
    )
