"""Whether the predictions of a SyntaxGym suite hold, item by item."""

from functools import partial

import numpy as np
import pandas as pd

from logprobe.core.arrays import Floats
from logprobe.core.errors import warn
from logprobe.inputs.arrangement import Arrangement
from logprobe.io.formulas import Region, Suite


def prediction_table(source: Arrangement, parts: pd.DataFrame) -> pd.DataFrame | None:
    """None unless the texts are a suite's sentences. `parts` has the scores of their regions."""
    presets = source.table.presets
    if presets is None or not presets.suites or source.parts is None or source.roles.column != [presets.column]:
        return None
    if not all(suite.formulas for suite in presets.suites):
        return None
    keys = ["item_number", "condition_name", "region_number"]
    regions = source.table.frame[keys].iloc[source.parts.row].reset_index(drop=True)
    bits = parts.get("surprisal_corrected_bits", parts.surprisal_bits)
    is_empty = np.array([not string for string in source.parts.strings], bool)
    regions = regions.assign(bits=bits.mask(is_empty, 0.0), n_tokens=parts.n_tokens)
    file = np.searchsorted([origin.first for origin in source.table.origins], source.parts.row, "right") - 1
    tables = [_judged(suite, regions[file == number]) for number, suite in enumerate(presets.suites)]
    table = pd.concat(tables, ignore_index=True)
    if n_unknown := int(table.holds.isna().sum()):
        warn(
            f"For {n_unknown:,} of the {len(table):,} items a prediction needs a region that has no score, such as the "
            "first with bos=False, so 'holds' is null there."
        )
    return table


def _judged(suite: Suite, regions: pd.DataFrame) -> pd.DataFrame:
    items = pd.Index(regions.item_number.unique())
    surprisal = partial(_surprisal, regions, items, suite.metric)
    verdicts = {}
    holds = pd.array(np.ones(len(items), bool), "boolean")
    for number, formula in enumerate(suite.formulas, 1):
        values = {region: surprisal(region) for region in formula.regions}
        verdict = pd.array(np.broadcast_to(formula.holds(values.__getitem__), len(items)), "boolean", copy=True)
        for own in values.values():
            verdict[np.isnan(own)] = pd.NA
        verdicts[f"prediction_{number}"] = verdict
        holds &= verdict
    return pd.DataFrame({"suite": suite.name, "item_number": items, "holds": holds, **verdicts})


def _surprisal(regions: pd.DataFrame, items: pd.Index, metric: str, region: Region) -> Floats:
    """For each item, in bits. An empty region has none."""
    chosen = regions[regions.condition_name == region.condition]
    if region.number is not None:
        chosen = chosen[chosen.region_number == region.number]
    totals = chosen.groupby("item_number")[["bits", "n_tokens"]].sum(skipna=False).reindex(items)
    if metric == "mean":
        return (totals.bits / totals.n_tokens.clip(lower=1)).to_numpy(float)
    return totals.bits.to_numpy(float)
