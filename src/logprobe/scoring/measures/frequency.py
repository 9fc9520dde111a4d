"""Sentence scores that allow for word frequency and length (Lau et al. 2020)."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from logprobe.scoring.job import Job, Measure, Summary, Tables
from logprobe.scoring.measures.unigrams import Unigrams, checked_unigrams

_PENALTY_POWER = 0.8


@dataclass(frozen=True)
class Frequency(Measure):
    """Over each text's scored tokens. Higher is more acceptable. An end token has no unigram cost."""

    option = "unigrams"
    unigrams: Unigrams

    def check(self, job: Job) -> None:
        super().check(job)
        checked_unigrams(self.unigrams, job.backend)

    def add(self, job: Job, tables: Tables, summary: Summary, progress: bool | None) -> None:
        texts = tables["texts"]
        tokens = tables["tokens"].dropna(subset="logprob")
        if job.settings["eos"]:  # an end token, or the marker that ends a turn, is no word
            vocabulary = job.backend.vocabulary
            markers = (vocabulary.special_ids - {vocabulary.unknown_id}) | {vocabulary.eos_id}
            tokens = tokens[~(tokens.token_id.isin(markers) & (tokens.start == tokens.end))]
        totals = np.bincount(tokens.text_id, self.unigrams.logprobs[tokens.token_id], len(texts))
        unigram = pd.Series(totals, dtype=float).where(totals < 0)
        tables["texts"] = texts.assign(
            logprob_unigram=unigram,
            slor=(texts.logprob - unigram) / texts.n_scored,
            norm_lp=-texts.logprob / unigram,
            pen_lp=penalised(texts),
        )


def penalised(texts: pd.DataFrame) -> pd.Series:
    return texts.logprob / ((5 + texts.n_scored) / 6) ** _PENALTY_POWER
