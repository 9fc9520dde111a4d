"""What the user wants kept, as a row of cuts that each document meets in turn."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd

from logprobe.core.arrays import Bools, Ints
from logprobe.core.errors import LogprobeError
from logprobe.core.options import one_of, whole_number
from logprobe.corpus.filtering.measures import BOUNDS, COSTS, Measure, check_number, measures_of
from logprobe.corpus.scored import Scored

Prefer = Literal["lowest", "highest", "random"]

JUNK = {"repetition": 0.5, "padding": 0.1, "unknown": 0.05}  # the shares above which a document is junk
_USUALLY_PREFERRED = dict.fromkeys(COSTS, "lowest") | dict.fromkeys(
    ("ifd", "log_ratio", "log_ratio_per_byte"), "highest"
)


@dataclass(frozen=True)
class Cut:
    """It takes the documents whose `key` is on its side of the threshold, and the others go on to the next."""

    name: str
    key: str
    threshold: float
    takes: Literal["below", "above"]
    band: str | None = None  # where they are written. Without one they are removed.

    @property
    def has_sides(self) -> bool:
        """Whether a document can lie near it."""
        return self.key not in ("has_value", "is_duplicate")

    def taken(self, documents: pd.DataFrame) -> Bools:
        values = documents[self.key].to_numpy(float)
        if self.takes == "below":
            return values < self.threshold
        # A document exactly between two percentiles goes to the upper, so that adjoining bands share none.
        return values >= self.threshold if self.key.startswith("percentile") else values > self.threshold


@dataclass(frozen=True)
class Rules:
    measures: tuple[Measure, ...]  # the first orders a budget and thirds, and is the one that is shown
    drop_duplicates: bool | None = None
    min_words: int | None = None
    max_repetition: float | None = None
    max_padding: float | None = None
    max_unknown: float | None = None
    thirds: bool = False
    length_fair: bool = False
    within: str | None = None
    max_documents: int | None = None
    max_tokens: int | None = None
    prefer: Prefer | None = None

    @property
    def measure(self) -> str:
        return self.measures[0].name

    @property
    def has_budget(self) -> bool:
        return self.max_documents is not None or self.max_tokens is not None

    @property
    def preferred(self) -> str | None:
        return self.prefer or _USUALLY_PREFERRED.get(self.measure)

    @property
    def uses_ranks(self) -> bool:
        return bool(self.banded() or self.thirds or self.has_budget)

    def unranked(self) -> list[Cut]:
        """The cuts that need no rank. Percentiles are taken among the documents that pass them."""
        cuts = [Cut("empty or unscored", "has_value", 1, "below")]
        if self.drop_duplicates:
            cuts.append(Cut("--drop-duplicates", "is_duplicate", 0, "above"))
        cuts += _cuts(self, min_words="n_words", **{f"max_{kind}": kind for kind in JUNK})
        return cuts + self._bounds("value")

    def banded(self) -> list[Cut]:
        return self._bounds("percentile")

    def cuts(self) -> list[Cut]:
        """All of them. The last takes whatever is left."""
        cuts = self.unranked() + self.banded()
        if self.has_budget:
            budgets = {name: getattr(self, name) for name in ("max_documents", "max_tokens")}
            name = " ".join(f"{_flag(name)} {value}" for name, value in budgets.items() if value is not None)
            cuts.append(Cut(name, "is_over_budget", 0, "above"))
        if not self.thirds:
            return [*cuts, Cut("kept", "has_value", 0, "above", "kept")]
        first = self.measures[0]
        start = first.min_percentile or 0
        stop = 100 if first.max_percentile is None else first.max_percentile
        if self.preferred == "highest":
            start, stop = stop, start
        for band, share in (("head", 1 / 3), ("middle", 2 / 3)):
            threshold = start + (stop - start) * share
            cuts.append(Cut(band, "percentile", threshold, "above" if start > stop else "below", band))
        return [*cuts, Cut("tail", "has_value", 0, "above", "tail")]

    def _bounds(self, kind: str) -> list[Cut]:
        cuts = []
        for i, measure in enumerate(self.measures):
            prefix = f"--measure {measure.name} " if len(self.measures) > 1 else ""
            cuts += _cuts(measure, prefix, **dict.fromkeys((f"min_{kind}", f"max_{kind}"), key_of(kind, i)))
        return cuts


def rules_of(scored: Scored, arguments: Mapping[str, Any]) -> Rules:
    """Check the arguments of `filter_corpus`, and fill in the defaults.

    Junk is what a model finds easiest, so rules that rank remove it first, unless they say otherwise.
    """
    rules = Rules((), **{each.name: arguments[each.name] for each in fields(Rules)[1:]})
    bounds = {name: arguments[name] for name in BOUNDS}
    orders = bool(rules.thirds or rules.has_budget)
    rules = replace(rules, measures=measures_of(scored, arguments["measure"], bounds, orders))
    _check(rules)
    if not rules.uses_ranks:
        return rules
    usual: dict[str, Any] = {"drop_duplicates": True} | {f"max_{kind}": most for kind, most in JUNK.items()}
    return replace(rules, **{name: value for name, value in usual.items() if getattr(rules, name) is None})


def key_of(kind: str, index: int) -> str:
    """Return the name under which documents hold the "value" or the "percentile" of that measure."""
    return f"{kind}_{index}" if index else kind


def outcomes(documents: pd.DataFrame, cuts: list[Cut]) -> Ints:
    """For each document the first cut that takes it, or len(cuts)."""
    return np.select([cut.taken(documents) for cut in cuts], range(len(cuts)), len(cuts))


def passing(documents: pd.DataFrame, cuts: list[Cut]) -> pd.DataFrame:
    return documents[outcomes(documents, cuts) == len(cuts)]


def _cuts(owner: Rules | Measure, prefix: str = "", **keys: str) -> list[Cut]:
    return [
        Cut(f"{prefix}{_flag(name)} {value:g}", key, value, "below" if name.startswith("min") else "above")
        for name, key in keys.items()
        if (value := getattr(owner, name)) is not None
    ]


def _check(rules: Rules) -> None:
    if not isinstance(rules.within, str | None):
        raise LogprobeError(f"within must be the name of one column, not {rules.within!r}.")
    check_number("min_words", rules.min_words)
    for name in (f"max_{kind}" for kind in JUNK):
        check_number(name, getattr(rules, name), 0, 1)
    one_of("prefer", rules.prefer, (None, *get_args(Prefer)))
    for name in ("max_documents", "max_tokens"):
        if (value := getattr(rules, name)) is not None:
            whole_number(name, value, 1)
    if rules.prefer and not rules.has_budget:
        raise LogprobeError("prefer is for a budget. Give max_documents or max_tokens.")
    if rules.has_budget and rules.thirds:
        raise LogprobeError("A budget can't be split into thirds. Leave out thirds=True, or the budget.")
    if rules.has_budget and not rules.preferred:
        raise LogprobeError(
            f"Say which end of {rules.measure!r} fills the budget: give prefer=highest or prefer=lowest."
        )
    if rules.length_fair and not rules.uses_ranks:
        raise LogprobeError(
            "length_fair changes how documents are ranked. Give min_percentile, max_percentile, thirds=True or "
            "a budget."
        )


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
