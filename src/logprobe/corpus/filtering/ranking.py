"""Each document's percentile in its group, and so its outcome."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from logprobe.analyses.calibration.length import FEWEST_TEXTS, LengthCurve, fit_by_length
from logprobe.core.arrays import Floats
from logprobe.core.errors import LogprobeError, warn
from logprobe.core.wording import plural
from logprobe.corpus.filtering.budget import first_over_budget, places_of
from logprobe.corpus.filtering.facts import Facts
from logprobe.corpus.filtering.rules import Rules, key_of, outcomes, passing

MOST_RANKED = 500_000  # of each group. A larger one is represented by a random sample of this size.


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


@dataclass(frozen=True)
class Judge:
    """All that decides a document's outcome, beside the document."""

    facts: Facts
    rules: Rules
    scales: dict[int, dict[str, Scale]]  # by measure and group
    over_budget: complex | None = None  # from this place in the queue on

    def blocks(self) -> Iterator[pd.DataFrame]:
        """The documents with `percentile`, and with `outcome`, an index into the rules' cuts."""
        for documents in self.with_percentiles():
            documents["place"] = 0.0
            documents["is_over_budget"] = False
            if self.over_budget is not None:
                places = places_of(documents, self.rules)
                documents["place"] = places.real
                documents["is_over_budget"] = places >= self.over_budget
            yield documents.assign(outcome=outcomes(documents, self.rules.cuts()))

    def shards(self) -> Iterator[pd.DataFrame]:
        """The same a shard at a time, but for a shard without documents."""
        for documents in self.blocks():
            for _, own in documents.groupby("shard"):
                yield own

    def with_percentiles(self) -> Iterator[pd.DataFrame]:
        for documents in self.facts.blocks():
            for index, scales in self.scales.items():
                percentile = np.full(len(documents), np.nan)
                for name, own in _ranked(documents, self.rules, index).groupby("group"):
                    percentile[own.index] = scales[name].percentile(own)
                documents[key_of("percentile", index)] = percentile
            yield documents


def judge_for(facts: Facts, rules: Rules) -> Judge:
    ranked = [i for i, measure in enumerate(rules.measures) if i == 0 or measure.has_band]
    judge = Judge(facts, rules, {index: _scales(facts, rules, index) for index in ranked})
    if rules.within and rules.uses_ranks:
        _note_small_groups(rules.within, judge.scales[0])
    if not rules.has_budget:
        return judge

    def candidates() -> Iterator[pd.DataFrame]:
        return (passing(documents, rules.unranked() + rules.banded()) for documents in judge.with_percentiles())

    return replace(judge, over_budget=first_over_budget(candidates, rules))


def _scales(facts: Facts, rules: Rules, index: int) -> dict[str, Scale]:
    sample = _sample(facts, rules, index)
    groups = dict(iter(sample.groupby("group")))
    if not rules.length_fair or not groups:
        return {name: Scale(None, np.sort(_keys(own, None))) for name, own in groups.items()}
    if len(sample) < FEWEST_TEXTS:
        raise LogprobeError(
            f"length_fair needs {FEWEST_TEXTS} documents to rank, and there are {len(sample)}. Leave it out."
        )
    small = any(len(own) < FEWEST_TEXTS for own in groups.values())
    pooled = _fitted(sample) if small else None
    curves = {name: pooled if len(own) < FEWEST_TEXTS else _fitted(own) for name, own in groups.items()}
    return {name: Scale(curves[name], np.sort(_keys(own, curves[name]))) for name, own in groups.items()}


def _note_small_groups(within: str, scales: dict[str, Scale]) -> None:
    sizes = {name: len(scale.ascending) for name, scale in scales.items() if len(scale.ascending) < FEWEST_TEXTS}
    if sizes:
        smallest = min(sizes, key=sizes.__getitem__)
        warn(
            f"{within!r} has {plural(len(sizes), 'group')} too small to rank, with fewer than {FEWEST_TEXTS} documents "
            f"(the smallest is {smallest[:60]!r}, with {sizes[smallest]}). Percentiles say little there: a lone "
            "document is at 50, however bad it is. Use a coarser column, or add min_value and max_value."
        )


def _ranked(documents: pd.DataFrame, rules: Rules, index: int) -> pd.DataFrame:
    passed = passing(documents, rules.unranked())
    # A perplexity's logarithm is what averages over tokens, and it stays finite.
    is_perplexity = rules.measures[index].name == "perplexity"
    mean = -passed.logprob / passed.n_scored if is_perplexity else passed[key_of("value", index)]
    return passed[["group", "draw", "n_scored"]].assign(mean=mean)


def _sample(facts: Facts, rules: Rules, index: int) -> pd.DataFrame:
    def thinned(frames: list[pd.DataFrame]) -> pd.DataFrame:
        return pd.concat(frames).sort_values("draw").groupby("group").head(MOST_RANKED)

    frames: list[pd.DataFrame] = []
    size = 0
    room = 2 * MOST_RANKED
    for documents in facts.blocks():
        frames.append(_ranked(documents, rules, index))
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
