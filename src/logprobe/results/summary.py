"""Figures pooled over all texts, and how far they can be trusted."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from logprobe.core.arrays import Floats, Ints
from logprobe.core.statistics import exp, independent_units, margin, ratio_of_sums

# "tokens": a sample of tokens, each scored exactly. "draws": random masking, in which each score is itself random.
# "uneven": tokens that were chosen for what they are, and so say nothing of the others.
Sampling = Literal["none", "tokens", "draws", "uneven"]
_COUNTS = ("n_tokens", "n_scored", "n_unknown", "n_words", "n_bytes")

_TOP = {"top1_accuracy": 1, "top5_accuracy": 5}
_ONLY_EXACT = (
    *("word_perplexity", "word_perplexity_se", "word_perplexity_low", "word_perplexity_high"),
    *("bits_per_byte", "bits_per_byte_se", "bits_per_character", "bits_per_character_se"),
)
# Totals of more tokens than this keep sums over runs of tokens. That changes no figure. If a few texts hold most of the
# tokens, an error is taken over blocks, whose edges then move by less than a run.
_MOST_KEPT, _RUN = 1_000_000, 256


@dataclass(frozen=True)
class TokenCosts:
    """Each scored token's surprisal, and how much of its text it accounts for."""

    text: Ints
    nats: Floats
    words: Ints
    bytes: Ints
    characters: Ints
    tokens: Ints | None = None  # if an entry is the sum over several

    @property
    def n_tokens(self) -> Ints:
        return np.ones_like(self.text) if self.tokens is None else self.tokens

    def in_runs(self) -> "TokenCosts":
        """Return the sums over runs of a text's neighbouring tokens, which take less memory."""
        position = np.arange(len(self.text)) - np.searchsorted(self.text, self.text)
        first = np.flatnonzero(position % _RUN == 0)
        columns = (self.nats, self.words, self.bytes, self.characters, self.n_tokens)
        return TokenCosts(self.text[first], *(np.add.reduceat(column, first) for column in columns))


@dataclass(frozen=True)
class Totals:
    """What a summary is made from. The totals of batches add up, with `+`, to those of all their texts."""

    counts: dict[str, int]  # n_texts and each of _COUNTS
    costs: tuple[TokenCosts, ...]  # one for each batch
    sampling: Sampling = "none"
    sums: dict[str, float] = field(default_factory=dict)  # whatever else adds up, such as a measure's gain_bits

    @classmethod
    def of(cls, texts: Any, costs: TokenCosts, sampling: Sampling = "none", rank: pa.Array | None = None) -> "Totals":
        """Return the totals of one batch, from the columns of its table of texts and its tokens' costs and ranks."""
        counts = {"n_texts": len(texts["n_tokens"])} | {name: int(texts[name].sum()) for name in _COUNTS}
        if rank is None:
            return cls(counts, (costs,), sampling)
        known = rank.drop_null().to_numpy()
        hits = {name: int((known <= k).sum()) for name, k in _TOP.items()}
        return cls(counts, (costs,), sampling, {"n_ranked": len(known), **hits})

    @classmethod
    def from_texts(cls, texts: pd.DataFrame) -> "Totals":
        """Return the totals that a table of texts implies, for a run that has kept no tokens."""
        scored = texts.reset_index(drop=True).query("n_scored > 0")
        nats = -scored.logprob
        n_bytes = (nats / math.log(2) / scored.bits_per_byte).round().fillna(scored.n_bytes)
        implied_words = (nats / np.log(scored.word_perplexity.clip(lower=1 + 1e-12))).round()
        n_words = scored.n_words.where(scored.n_scored == scored.n_tokens, implied_words).fillna(0)
        n_characters = (scored.text.str.len() * n_bytes / scored.n_bytes).fillna(0)
        columns = (scored.index, nats, n_words, n_bytes, n_characters, scored.n_scored)
        return cls.of(texts, TokenCosts(*(column.to_numpy() for column in columns)))

    def __add__(self, later: "Totals") -> "Totals":
        counts = {name: n + later.counts[name] for name, n in self.counts.items()}
        sums = {name: self.sums.get(name, 0) + later.sums.get(name, 0) for name in self.sums | later.sums}
        costs = self.costs + tuple(replace(each, text=each.text + self.counts["n_texts"]) for each in later.costs)
        if self.sampling == "none" and counts["n_scored"] > _MOST_KEPT:
            costs = tuple(each.in_runs() if each.tokens is None else each for each in costs)
        return Totals(counts, costs, self.sampling, sums)

    def summary(self) -> dict[str, Any]:
        """Return the figures. Sums are pooled before they are divided, and one that can't be had is None."""
        costs = _concatenate(self.costs)
        summary: dict[str, Any] = dict(self.counts)
        if self.sampling == "none":
            figures, errors_over = _exact_figures(costs, is_added=len(self.costs) > 1)
        else:
            figures, errors_over = _sampled_figures(costs, summary["n_tokens"], self.sampling), "sampled tokens"
            summary["analysed"] = f"{summary['n_scored']:,}/{summary['n_tokens']:,} tokens analysed"
            summary["representative"] = self.sampling != "uneven"
        figures = {"logprob": -costs.nats.sum() if len(costs.nats) else math.nan} | figures
        if "n_ranked" in self.sums:
            figures |= {name: self.sums[name] / (self.sums["n_ranked"] or math.nan) for name in _TOP}
        if "gain_bits" in self.sums:
            gain = self.sums["gain_bits"] if self.sums["gain_words"] else math.nan
            figures |= {"gain_bits": gain, "gain_bits_per_word": gain / (self.sums["gain_words"] or 1)}
        summary |= {name: None if math.isnan(value) else float(value) for name, value in figures.items()}
        return summary | {"errors_over": errors_over}


def _concatenate(batches: tuple[TokenCosts, ...]) -> TokenCosts:
    if len(batches) == 1:
        return batches[0]
    columns = ((each.text, each.nats, each.words, each.bytes, each.characters, each.n_tokens) for each in batches)
    return TokenCosts(*map(np.concatenate, zip(*columns, strict=True)))


def _exact_figures(costs: TokenCosts, is_added: bool) -> tuple[dict[str, float], str]:
    """Return the figures of a run in which every token was scored, and the units that its errors are taken over."""
    unit, errors_over = independent_units(costs.text, counts=costs.tokens if is_added else None)
    t = margin(1.0, unit.max(initial=0))
    mean, error = ratio_of_sums(costs.nats, costs.n_tokens, unit)
    word, word_error = ratio_of_sums(costs.nats, costs.words, unit)
    figures = {"cross_entropy": mean, "cross_entropy_se": error}
    figures |= _perplexity("perplexity", mean, error, mean - t * error, mean + t * error)
    figures |= _perplexity("word_perplexity", word, word_error, word - t * word_error, word + t * word_error)
    for name, per in (("bits_per_byte", costs.bytes), ("bits_per_character", costs.characters)):
        figures[name], figures[f"{name}_se"] = np.divide(ratio_of_sums(costs.nats, per, unit), math.log(2))
    return figures, errors_over


def _sampled_figures(costs: TokenCosts, n_tokens: int, sampling: Sampling) -> dict[str, float]:
    """Return the figures of a sample of tokens, which says nothing of words, bytes or characters."""
    mean = float(costs.nats.mean()) if len(costs.nats) else math.nan
    pooled = sample_intervals(np.zeros_like(costs.text), costs.nats, np.array([n_tokens]), sampling)
    error, low, high = np.concatenate(pooled).tolist()
    figures = {"cross_entropy": mean, "cross_entropy_se": error} | _perplexity("perplexity", mean, error, low, high)
    return figures | dict.fromkeys(_ONLY_EXACT, math.nan)


def _perplexity(name: str, nats: float, error: float, low: float, high: float) -> dict[str, float]:
    value = float(exp(nats))
    return {name: value, f"{name}_se": value * error, f"{name}_low": exp(np.maximum(low, 0)), f"{name}_high": exp(high)}


def sample_intervals(group: Ints, nats: Floats, population: Ints, sampling: Sampling) -> tuple[Floats, Floats, Floats]:
    """Return each group's standard error and 95% interval for the mean surprisal that all its tokens would give.

    Most tokens cost little and a few cost much, so a small sample's mean is usually too low. A t-interval for the
    mean's logarithm allows for that, where a symmetric one does not.
    """
    n = np.bincount(group, minlength=len(population))
    with np.errstate(invalid="ignore", divide="ignore"):  # one token has no spread: NaN, and so null
        mean = np.bincount(group, nats, len(n)) / n
        variance = np.bincount(group, (nats - mean[group]) ** 2, len(n)) / (n - 1) / n
        if sampling == "tokens":
            variance = np.where(n < population, variance * (1 - n / population), 0 * mean)
        error = np.sqrt(variance) if sampling != "uneven" else np.full(len(n), np.nan)
        factor = exp(margin(error / np.maximum(mean, 1e-12), n - 1))
        return error, mean / factor, mean * factor
