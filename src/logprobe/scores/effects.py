"""Surprisal by condition and region, over the items of an experiment."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from logprobe.files.columns import Names, as_names, find_column
from logprobe.scores.rows import our_column

# The column that is averaged and its name, with and without the word-boundary correction.
MEASURES = {True: ("surprisal_corrected_bits", "corrected surprisal"), False: ("surprisal_bits", "surprisal")}


def observations(regions: pd.DataFrame, settings: dict[str, Any], condition: Names, label: str | None) -> pd.DataFrame:
    """A row for each scored region: condition, level, reference, item, region, label and bits.

    The factors are the `condition` columns, and then the text column if there are several. `level` is the value of
    the last, `condition` that of the others, and `reference` the first level in that condition.
    """

    def joined(columns: list[Any]) -> pd.Series:
        if not columns:
            return pd.Series("", regions.index)
        first, *others = [regions[name].astype(str).str.strip().fillna("") for name in columns]
        return first.str.cat(others, sep=", ") if others else first

    roles = settings["input"]
    n_columns = len(roles["column"])
    factors = [find_column(regions.columns, name, "The table") for name in as_names(condition)]
    item = regions[our_column(regions, "text_id")]
    if n_columns > 1:
        factors.append(our_column(regions, "column"))
        item = item // n_columns
    elif roles["group"]:
        item = joined([name for name in roles["group"] if name not in factors])
    data = pd.DataFrame({"condition": joined(factors[:-1]), "level": joined(factors[-1:]), "item": item})
    if n_columns > 1:
        data["reference"] = str(roles["column"][0])
    else:
        data["reference"] = data.groupby("condition")["level"].transform("first")
    region = regions[our_column(regions, "region")]
    labels = region if label is None else regions[find_column(regions.columns, label, "The table")]
    column, _ = MEASURES[settings["word_boundary"]]
    data = data.assign(region=region, label=labels.astype(str), bits=regions[our_column(regions, column)])
    return data.dropna(subset=["bits", "region"])


def means(data: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """For each value of the keys and region: `n`, the mean of `bits`, and its 95% t-interval."""
    found = data.groupby([*keys, "region"], sort=False).bits.agg(["count", "mean", "sem"])
    group = found.groupby(keys, sort=False).ngroup()
    found = found.iloc[np.lexsort((found.index.get_level_values("region"), group))]
    margin = found["sem"] * stdtrit(np.maximum(found["count"] - 1, 1), 0.975)
    mean = found["mean"]
    columns = {"n": found["count"], "bits": mean, "ci_low": mean - margin, "ci_high": mean + margin}
    return pd.DataFrame(columns).reset_index()


def effects(data: pd.DataFrame) -> pd.DataFrame:
    """Each later level minus the reference, item by item. It is empty if the items can't be paired."""
    keys = ["condition", "item", "region"]
    if data.duplicated([*keys, "level"]).any():  # such as files whose items are numbered alike
        data = data[:0]
    is_reference = data["level"] == data.reference
    references = data.loc[is_reference, [*keys, "bits"]]
    pairs = data[~is_reference].merge(references, on=keys, suffixes=("", "_reference"))
    found = means(pairs.assign(bits=pairs.bits - pairs.bits_reference), ["condition", "level", "reference"])
    return found.rename(columns={"bits": "delta_bits"})
