"""Measures of one model that people use to tell a model's own or memorised text from other text."""

import zlib
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from logprobe.scoring.job import Job, Measure, Summary, Tables

_LEAST_VARIANCE = 1e-12  # of a prediction that is certain


@dataclass(frozen=True)
class MinK(Measure):
    """Shi et al. (2024)."""

    option = "min_k"
    share: float

    def add(self, job: Job, tables: Tables, summary: Summary, progress: bool | None) -> None:
        tokens = scored(tables, "logprob")
        tables["texts"]["min_k"] = _mean_of_lowest(tokens.logprob, tokens.text_id, self.share)


class _WithMoments(Measure):
    needs = "distribution"

    def prepared(self, job: Job) -> Job:
        return replace(job, objective=replace(job.objective, variance=True))


@dataclass(frozen=True)
class MinKPlus(_WithMoments):
    """Zhang et al. (2024)."""

    option = "min_k_plus"
    share: float

    def add(self, job: Job, tables: Tables, summary: Summary, progress: bool | None) -> None:
        tokens = scored(tables, "logprob", "logprob_mean", "logprob_variance")
        standard = (tokens.logprob - tokens.logprob_mean) / np.sqrt(tokens.logprob_variance.clip(_LEAST_VARIANCE))
        tables["texts"]["min_k_plus"] = _mean_of_lowest(standard, tokens.text_id, self.share)


class FastDetect(_WithMoments):
    """Bao et al. (2024), in the analytic form."""

    option = "fast_detect"

    def add(self, job: Job, tables: Tables, summary: Summary, progress: bool | None) -> None:
        sums = scored(tables, "logprob", "logprob_mean", "logprob_variance").groupby("text_id").sum()
        spread = np.sqrt(sums.logprob_variance.clip(_LEAST_VARIANCE))
        tables["texts"]["fast_detect"] = (sums.logprob - sums.logprob_mean) / spread


class Zlib(Measure):
    """Carlini et al. (2021)."""

    option = "zlib"

    def add(self, job: Job, tables: Tables, summary: Summary, progress: bool | None) -> None:
        texts = tables["texts"]
        sizes = np.array([len(zlib.compress(text.encode())) for text in job.passages.texts])
        texts["zlib"] = texts.logprob / texts.n_scored / sizes


class Uid(Measure):
    """Meister et al. (2021), in bits squared."""

    option = "uid"

    def add(self, job: Job, tables: Tables, summary: Summary, progress: bool | None) -> None:
        words = tables["words"]
        surprisal = words.get("surprisal_corrected_bits", words.surprisal_bits)
        tables["texts"]["uid"] = surprisal.groupby(words.text_id).var(ddof=0)


def scored(tables: Tables, *columns: str) -> pd.DataFrame:
    """Those columns of the tokens that have a score."""
    return tables["tokens"][["text_id", *columns]].dropna(subset="logprob")


def _mean_of_lowest(values: pd.Series, text: pd.Series, share: float) -> pd.Series:
    by_text = values.groupby(text)
    k = np.floor(share * by_text.transform("size") + 1e-9).clip(lower=1)  # 0.29 × 100 is just under 29
    return values[by_text.rank(method="first") <= k].groupby(text).mean()
