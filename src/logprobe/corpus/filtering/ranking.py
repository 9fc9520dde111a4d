"""Each document's percentile in its group, and so its outcome."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from logprobe.calibration.length import FEWEST_TEXTS, LengthCurve, fit_by_length
from logprobe.corpus.filtering.rules import Rules, outcomes
from logprobe.corpus.filtering.scored import Scored
from logprobe.errors import LogprobeError
from logprobe.ragged import Floats

MOST_RANKED = 500_000  # of each group. A larger one is represented by a random sample of this size.
_MOST_GROUPS = 10_000


@dataclass(frozen=True)
class Scale:
    """What a group's documents are ranked against."""

    curve: LengthCurve | None
    ascending: Floats

    def percentile(self, documents: pd.DataFrame) -> Floats:
        """The middle of its rank, so that equal documents share a percentile, and none has 0 or 100."""
        keys = _keys(documents, self.curve)
        ranks = (np.searchsorted(self.ascending, keys, "left") + np.searchsorted(self.ascending, keys, "right")) / 2
        return 100 * ranks.clip(0.5, len(self.ascending) - 0.5) / len(self.ascending)


def scales_of(scored: Scored, rules: Rules) -> dict[str, Scale]:
    sample = _sample(scored, rules)
    groups = dict(iter(sample.groupby("group")))
    if not rules.length_fair or not groups:
        return {name: Scale(None, np.sort(_keys(own, None))) for name, own in groups.items()}
    if len(sample) < FEWEST_TEXTS:
        raise LogprobeError(
            f"--length-fair needs {FEWEST_TEXTS} documents to rank, and there are {len(sample)}. Leave it out."
        )
    small = any(len(own) < FEWEST_TEXTS for own in groups.values())
    pooled = _fitted(sample) if small else None
    curves = {name: pooled if len(own) < FEWEST_TEXTS else _fitted(own) for name, own in groups.items()}
    return {name: Scale(curves[name], np.sort(_keys(own, curves[name]))) for name, own in groups.items()}


def judged(scored: Scored, rules: Rules, scales: dict[str, Scale]) -> Iterator[pd.DataFrame]:
    """Each shard's documents, with `percentile`, and with `outcome`, an index into the rules' cuts."""
    for documents in scored.documents(rules):
        percentile = np.full(len(documents), np.nan)
        for name, own in _ranked(documents, rules).groupby("group"):
            percentile[own.index] = scales[name].percentile(own)
        documents = documents.assign(percentile=percentile)
        yield documents.assign(outcome=outcomes(documents, rules.cuts()))


def _ranked(documents: pd.DataFrame, rules: Rules) -> pd.DataFrame:
    passed = documents[outcomes(documents, cuts := rules.unranked()) == len(cuts)]
    # A perplexity's logarithm is what averages over tokens, and it stays finite.
    mean = -passed.logprob / passed.n_scored if rules.measure == "perplexity" else passed.value
    return passed[["group", "draw", "n_scored"]].assign(mean=mean)


def _sample(scored: Scored, rules: Rules) -> pd.DataFrame:
    def thinned(frames: list[pd.DataFrame]) -> pd.DataFrame:
        return pd.concat(frames).sort_values("draw").groupby("group").head(MOST_RANKED)

    frames: list[pd.DataFrame] = []
    size = 0
    room = 2 * MOST_RANKED
    groups = set[str]()
    for documents in scored.documents(rules):
        groups.update(documents.group.unique())
        if len(groups) > _MOST_GROUPS:
            raise LogprobeError(f"{rules.within!r} has over {_MOST_GROUPS:,} values. Give --within a coarser column.")
        frames.append(_ranked(documents, rules))
        if (size := size + len(frames[-1])) > room:
            frames = [thinned(frames)]
            size = len(frames[0])
            room = 2 * max(len(frames[0]), MOST_RANKED)
    return thinned(frames)


def _fitted(documents: pd.DataFrame) -> LengthCurve:
    return fit_by_length(documents.n_scored.to_numpy(), documents["mean"].to_numpy())


def _keys(documents: pd.DataFrame, curve: LengthCurve | None) -> Floats:
    mean = documents["mean"].to_numpy(float)
    return mean if curve is None else curve.percentile(documents.n_scored.to_numpy(), mean)
