"""How varied a set of continuations is, in tokens, so that it means the same in every script."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from logprobe.core.arrays import Ints

FREQUENT = 100  # a corpus's commonest tokens


def diversity(rows: list[Ints], frequent: Ints | None = None) -> dict[str, float]:
    """`distinct_n` is the share of different n-grams among all, `repetition` the share of 4-grams that occurred earlier
    in their own row, and `zipf_slope` that of log count on log rank. A figure that can't be had is NaN."""
    grams = {n: [sliding_window_view(row, n) for row in rows if len(row) >= n] for n in range(1, 5)}
    figures = {}
    for n, own in grams.items():
        figures[f"distinct_{n}"] = _distinct([np.concatenate(own)]) if own else math.nan
    tokens = np.concatenate([np.empty(0, np.int64), *rows])
    figures["repetition"] = 1 - _distinct(grams[4])
    figures["zipf_slope"] = _zipf_slope(tokens)
    if frequent is not None:
        figures["frequent_share"] = float(np.isin(tokens, frequent).mean())
    return figures


def _zipf_slope(tokens: Ints) -> float:
    _, counts = np.unique(tokens, return_counts=True)
    if len(counts) < 2:
        return math.nan
    ranks = np.arange(len(counts)) + 1
    return float(np.polyfit(np.log(ranks), np.log(np.sort(counts)[::-1]), 1)[0])


def _distinct(groups: list[Ints]) -> float:
    total = sum(map(len, groups))
    return sum(len(np.unique(grams, axis=0)) for grams in groups) / total if total else math.nan
