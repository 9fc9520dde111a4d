"""Token counts from a corpus, and the sentence scores that allow for frequency and length (Lau et al. 2020)."""

import hashlib
from dataclasses import dataclass

import numpy as np
import pandas as pd

from logprobe.core.arrays import Floats, Ints
from logprobe.core.errors import LogprobeError
from logprobe.engine.protocol import Backend
from logprobe.scoring.job import Job, Measure, Tables

_FEWEST_TOKENS = 200
_PENALTY_POWER = 0.8


@dataclass(frozen=True, eq=False, repr=False)
class Unigrams:
    """What `logprobe.unigrams` returns.

    Attributes:
        counts: How often each token id occurs.
    """

    counts: Ints
    _vocabulary: str  # its fingerprint

    @property
    def logprobs(self) -> Floats:
        """The logprob of each token id. Every count is raised by one, so that an unseen token is not impossible."""
        return np.log((self.counts + 1) / (self.counts.sum() + len(self.counts)))

    def __repr__(self) -> str:
        return f"Unigrams({self.counts.sum():,} tokens, {np.count_nonzero(self.counts):,} different)"


def count_unigrams(backend: Backend, ids: Ints) -> Unigrams:
    if len(ids) < _FEWEST_TOKENS:
        raise LogprobeError(
            "The corpus has {count:,} tokens, which is too few for frequencies. "
            "Give at least {fewest}, and better 50,000 or more.",
            kind="too few tokens",
            count=len(ids),
            fewest=_FEWEST_TOKENS,
        )
    return Unigrams(np.bincount(ids, minlength=backend.vocabulary.size), backend.vocabulary.fingerprint)


def describe_corpus(unigrams: Unigrams) -> str:
    """Return the words by which settings name the corpus that was counted."""
    digest = hashlib.blake2b(unigrams.counts.tobytes(), digest_size=4).hexdigest()
    return f"a corpus of {unigrams.counts.sum():,} tokens ({digest})"


def check_unigrams(unigrams: object, backend: Backend) -> Unigrams:
    """Return the argument, if it holds counts of this model's tokens."""
    if not isinstance(unigrams, Unigrams):
        wording = "unigrams takes counts, not a corpus. Pass logprobe.unigrams(model, corpus)."
        raise LogprobeError(wording, kind="bad value", option="unigrams")
    if unigrams._vocabulary != backend.vocabulary.fingerprint:
        wording = f"The unigrams were counted with another tokenizer. Count them again with {backend.name}."
        raise LogprobeError(wording, kind="wrong tokenizer", option="unigrams")
    return unigrams


@dataclass(frozen=True)
class Frequency(Measure):
    """SLOR, NormLP and PenLP over each text's scored tokens. Higher is more acceptable."""

    option = "unigrams"
    unigrams: Unigrams

    def prepare(self, job: Job) -> Job:
        check_unigrams(self.unigrams, job.backend)
        return super().prepare(job)

    def add(self, job: Job, tables: Tables) -> None:
        texts = tables["texts"]
        tokens = tables["tokens"].dropna(subset="logprob")
        if job.settings.eos:  # an end token, or the marker that ends a turn, is no word and has no unigram cost
            vocabulary = job.backend.vocabulary
            markers = (vocabulary.special_ids - {vocabulary.unknown_id}) | {vocabulary.eos_id}
            tokens = tokens[~(tokens.token_id.isin(markers) & (tokens.start == tokens.end))]
        totals = np.bincount(tokens.text_id, self.unigrams.logprobs[tokens.token_id], len(texts))
        unigram = pd.Series(totals, dtype=float).where(totals < 0)
        tables["texts"] = texts.assign(
            logprob_unigram=unigram,
            slor=(texts.logprob - unigram) / texts.n_scored,
            norm_lp=-texts.logprob / unigram,
            pen_lp=pen_lp(texts),
        )


def pen_lp(texts: pd.DataFrame) -> pd.Series:
    """Return each text's logprob with the length penalty of Wu et al. (2016)."""
    return texts.logprob / ((5 + texts.n_scored) / 6) ** _PENALTY_POWER
