"""Measures that need one pass of one model. Most serve to tell a model's own or memorised text from other text."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

import numpy as np
import pandas as pd

from logprobe.core.errors import LogprobeError
from logprobe.scoring.job import Job, Measure, Tables, scored_rows

_LEAST_VARIANCE = 1e-12  # of a prediction that is certain


@dataclass(frozen=True)
class MinK(Measure):
    """The mean logprob of a text's least likely tokens (Shi et al. 2024)."""

    option = "min_k"
    share: float

    def add(self, job: Job, tables: Tables) -> None:
        tokens = scored_rows(tables, "logprob")
        tables["texts"]["min_k"] = _mean_of_lowest(tokens.logprob, tokens.text_id, self.share)


class _WithMoments(Measure):
    """A measure that needs the mean and variance of the logprob under each prediction."""

    needs = "distribution"

    def prepare(self, job: Job) -> Job:
        return super().prepare(job).with_objective(variance=True)


@dataclass(frozen=True)
class MinKPlus(_WithMoments):
    """Min-K on logprobs that are standardised under their own predictions (Zhang et al. 2024)."""

    option = "min_k_plus"
    share: float

    def add(self, job: Job, tables: Tables) -> None:
        tokens = scored_rows(tables, "logprob", "logprob_mean", "logprob_variance")
        standard = (tokens.logprob - tokens.logprob_mean) / np.sqrt(tokens.logprob_variance.clip(_LEAST_VARIANCE))
        tables["texts"]["min_k_plus"] = _mean_of_lowest(standard, tokens.text_id, self.share)


class FastDetect(_WithMoments):
    """A text's standardised logprob, which is the analytic form of Fast-DetectGPT (Bao et al. 2024)."""

    option = "fast_detect"

    def add(self, job: Job, tables: Tables) -> None:
        sums = scored_rows(tables, "logprob", "logprob_mean", "logprob_variance").groupby("text_id").sum()
        spread = np.sqrt(sums.logprob_variance.clip(_LEAST_VARIANCE))
        tables["texts"]["fast_detect"] = (sums.logprob - sums.logprob_mean) / spread


class Zlib(Measure):
    """A text's mean logprob over its compressed size (Carlini et al. 2021)."""

    option = "zlib"

    def add(self, job: Job, tables: Tables) -> None:
        texts = tables["texts"]
        sizes = np.array([len(zlib.compress(text.encode())) for text in job.texts])
        texts["zlib"] = texts.logprob / texts.n_scored / sizes


class Uid(Measure):
    """The variance of the words' surprisal, in bits squared (Meister et al. 2021)."""

    option = "uid"

    def add(self, job: Job, tables: Tables) -> None:
        words = tables["words"]
        surprisal = words.get("surprisal_corrected_bits", words.surprisal_bits)
        tables["texts"]["uid"] = surprisal.groupby(words.text_id).var(ddof=0)


@dataclass(frozen=True)
class UserMeasure(Measure):
    """A function that the user wrote, from a text's table of tokens to a number."""

    option = "measures"
    function: Callable[[pd.DataFrame], float]

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", type(self.function).__name__))

    def prepare(self, job: Job) -> Job:
        if not self.name.isidentifier() or job.settings.measures.count(self.name) > 1:
            raise self._misnamed()
        return super().prepare(job)

    def add(self, job: Job, tables: Tables) -> None:
        if self.name in tables["texts"]:
            raise self._misnamed()
        values = np.full(len(tables["texts"]), np.nan)
        for text_id, tokens in tables["tokens"].dropna(subset="logprob").groupby("text_id"):
            value = self.function(tokens)
            if not isinstance(value, Real | np.bool_ | None):
                wording = f"The measure {self.name!r} returned a {type(value).__name__}. Return one number."
                raise LogprobeError(wording, kind="bad measure", option="measures")
            values[text_id] = np.nan if value is None else value
        tables["texts"][self.name] = values

    def _misnamed(self) -> LogprobeError:
        wording = f"A measure's column is named after its function. Call {self.name!r} something else."
        return LogprobeError(wording, kind="bad measure", option="measures")


def _mean_of_lowest(values: pd.Series, text: pd.Series, share: float) -> pd.Series:
    by_text = values.groupby(text)
    k = np.floor(share * by_text.transform("size") + 1e-9).clip(lower=1)  # 0.29 × 100 is just under 29
    return values[by_text.rank(method="first") <= k].groupby(text).mean()
