"""Surprisal by condition and region, over the items of an experiment. Copies of an item count once."""

from typing import Any

import numpy as np
import pandas as pd
import scipy  # whose parts load at their first use

from logprobe.core.errors import LogprobeError
from logprobe.results.observations import Observations

_CONTRAST = ["condition", "level", "reference"]


def means(data: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """For each value of the keys and region: `n`, the mean of `bits`, and its 95% t-interval."""
    found = _moments(data, keys)
    return _with_interval(found, found["count"] - 1)


def effects(data: pd.DataFrame) -> pd.DataFrame:
    """Each later level minus the reference, item by item. It is empty if the items can't be paired."""
    return means(_differences(data), _CONTRAST).rename(columns={"bits": "delta_bits"})


def interactions(found: Observations) -> pd.DataFrame:
    """One effect minus another: paired by item if the two share items, and else by Welch's interval."""
    if found.n_factors not in (1, 2):
        raise LogprobeError("An interaction takes two factors, or one with four levels. Name them with condition=.")
    if found.n_factors == 1:
        later, first = _of_four_levels(found.data)
    else:
        later, first = _of_two_factors(found.data, found.first_condition)
    within = _minus(later, first, ["level", "item", "region"])
    table = means(within, _CONTRAST) if len(within) else _welch(later, first)
    return table.rename(columns={"bits": "delta_bits"})


def _differences(data: pd.DataFrame) -> pd.DataFrame:
    keys = ["condition", "item", "region"]
    data = data.drop_duplicates([*keys, "level", "wording"])
    if data.duplicated([*keys, "level"]).any():  # such as files whose items are numbered alike
        data = data[:0]
    is_reference = data["level"] == data.reference
    return _minus(data[~is_reference], data[is_reference], keys)


def _minus(data: pd.DataFrame, other: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    pairs = data.merge(other[[*keys, "bits", "wording"]], on=keys, suffixes=("", "_other"))
    wording = pd.util.hash_pandas_object(pairs[["wording", "wording_other"]], index=False)
    return pairs.assign(bits=pairs.bits - pairs.bits_other, wording=wording)[data.columns]


def _of_two_factors(data: pd.DataFrame, first_condition: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each item's effect in the later conditions, and in the first. All have the first's reference level."""
    references = data.reference[data.condition == first_condition]
    differences = _differences(data.assign(reference=next(iter(references), "")))
    is_first = differences.condition == first_condition
    later = differences[~is_first]
    return later.assign(condition=later.condition + f" - {first_condition}"), differences[is_first]


def _of_four_levels(data: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    levels = list(data["level"].unique())
    if len(levels) != 4:
        raise LogprobeError(
            f"An interaction in one column takes four levels, and there are {len(levels)}. Name a, b, c and d of "
            "(d - c) - (b - a) with levels=, or name a second factor."
        )
    a, b, c, d = levels
    names = {"level": f"{d} - {c}", "reference": f"{b} - {a}"}
    halves = [data[data["level"].isin(pair)].assign(reference=pair[0]) for pair in ([c, d], [a, b])]
    later, first = (_differences(half).assign(**names) for half in halves)
    return later, first


def _welch(later: pd.DataFrame, first: pd.DataFrame) -> pd.DataFrame:
    both = _moments(later, _CONTRAST).merge(_moments(first, ["level"]), on=["level", "region"], suffixes=("", "_first"))
    variance = both["sem"] ** 2 + both.sem_first**2
    freedom = variance**2 / (both["sem"] ** 4 / (both["count"] - 1) + both.sem_first**4 / (both.count_first - 1))
    figures = {"count": both["count"] + both.count_first, "mean": both["mean"] - both.mean_first, "sem": variance**0.5}
    return _with_interval(both[[*_CONTRAST, "region"]].assign(**figures), freedom)


def _moments(data: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    cell = [*keys, "region"]
    found = data.drop_duplicates([*cell, "wording"]).groupby(cell, sort=False).bits.agg(["count", "mean", "sem"])
    group = found.groupby(keys, sort=False).ngroup()
    return found.iloc[np.lexsort((found.index.get_level_values("region"), group))].reset_index()


def _with_interval(moments: pd.DataFrame, freedom: Any) -> pd.DataFrame:
    margin = moments["sem"] * scipy.special.stdtrit(np.maximum(freedom, 1), 0.975)
    mean = moments["mean"]
    keys = moments.drop(columns=["count", "mean", "sem"])
    return keys.assign(n=moments["count"], bits=mean, ci_low=mean - margin, ci_high=mean + margin)
