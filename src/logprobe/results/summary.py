"""Figures pooled over all texts, and how far they can be trusted."""

import math
from dataclasses import dataclass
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


@dataclass(frozen=True)
class TokenCosts:
    """Each scored token's surprisal, and how much of its text it accounts for."""

    n_tokens: Ints  # in each text, scored or not
    text: Ints
    nats: Floats
    words: Ints
    bytes: Ints
    characters: Ints
    tokens: Ints | None = None  # if an entry is the sum over several


def summarise(texts: dict[str, Any], costs: TokenCosts, rank: pa.Array | None, sampling: Sampling) -> dict[str, Any]:
    """Sums are pooled before they are divided. A figure that can't be had is None."""
    summary: dict[str, Any] = {"n_texts": len(costs.n_tokens)} | {name: int(texts[name].sum()) for name in _COUNTS}
    if sampling == "none":
        unit, errors_over = independent_units(costs.text)
        mean, error = ratio_of_sums(costs.nats, np.ones_like(unit) if costs.tokens is None else costs.tokens, unit)
        t = margin(1.0, unit.max(initial=0))
        low = mean - t * error
        high = mean + t * error
        word = ratio_of_sums(costs.nats, costs.words, unit)
        byte = ratio_of_sums(costs.nats, costs.bytes, unit)
        character = ratio_of_sums(costs.nats, costs.characters, unit)
    else:
        errors_over = "sampled tokens"
        word = byte = character = (math.nan, math.nan)
        t = math.nan
        mean = float(costs.nats.mean()) if len(costs.nats) else math.nan
        one_group = np.zeros_like(costs.text)
        pooled = sample_intervals(one_group, costs.nats, np.array([summary["n_tokens"]]), sampling)
        error, low, high = np.concatenate(pooled).tolist()
        summary["analysed"] = f"{summary['n_scored']:,}/{summary['n_tokens']:,} tokens analysed"
        summary["representative"] = sampling != "uneven"

    perplexity = float(exp(mean))
    word_perplexity = float(exp(word[0]))
    figures = {
        "logprob": -costs.nats.sum() if len(costs.nats) else math.nan,
        "cross_entropy": mean,
        "cross_entropy_se": error,
        "perplexity": perplexity,
        "perplexity_se": perplexity * error,
        "perplexity_low": exp(np.maximum(low, 0)),
        "perplexity_high": exp(high),
        "word_perplexity": word_perplexity,
        "word_perplexity_se": word_perplexity * word[1],
        "word_perplexity_low": exp(np.maximum(word[0] - t * word[1], 0)),
        "word_perplexity_high": exp(word[0] + t * word[1]),
        "bits_per_byte": byte[0] / math.log(2),
        "bits_per_byte_se": byte[1] / math.log(2),
        "bits_per_character": character[0] / math.log(2),
        "bits_per_character_se": character[1] / math.log(2),
    }
    if rank is not None:
        ranks = rank.drop_null().to_numpy()
        for k in (1, 5):
            figures[f"top{k}_accuracy"] = (ranks <= k).mean() if len(ranks) else math.nan
    summary |= {name: None if math.isnan(value) else float(value) for name, value in figures.items()}
    return summary | {"errors_over": errors_over}


class Pool:
    """The summary of texts that come a table at a time, from a few numbers for each. Every token must be scored."""

    def __init__(self) -> None:
        self._parts: list[pd.DataFrame] = []

    def add(self, texts: pd.DataFrame, summary: dict[str, Any] | None = None) -> None:
        """The part's own `summary` tells how many characters its scored tokens hold."""
        nats = -texts.logprob
        scored_bytes = (nats / math.log(2) / texts.bits_per_byte).round().fillna(texts.n_bytes)
        is_whole = texts.n_scored == texts.n_tokens
        words = texts.n_words.where(is_whole, (nats / np.log(texts.word_perplexity.clip(lower=1 + 1e-12))).round())
        characters = (texts.text.str.len() * scored_bytes / texts.n_bytes).where(nats.notna(), 0).fillna(0)
        if summary and 0 < (summary["bits_per_character"] or 0) < math.inf:
            characters *= nats.sum() / math.log(2) / summary["bits_per_character"] / characters.sum()
        sums = {"nats": nats, "words": words.fillna(0), "bytes": scored_bytes, "characters": characters}
        self._parts.append(texts[list(_COUNTS)].astype(np.int32).assign(**sums))

    def summary(self) -> dict[str, Any]:
        texts = pd.concat(self._parts, ignore_index=True)
        scored = texts[texts.n_scored > 0]
        sums = (scored[name].to_numpy() for name in ("nats", "words", "bytes", "characters", "n_scored"))
        return summarise(texts, TokenCosts(texts.n_tokens.to_numpy(), scored.index.to_numpy(), *sums), None, "none")


def sample_intervals(group: Ints, nats: Floats, population: Ints, sampling: Sampling) -> tuple[Floats, Floats, Floats]:
    """For each group, the standard error and 95% interval of the mean surprisal that all its tokens would give.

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
