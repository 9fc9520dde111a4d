"""What the user wants kept, as a row of cuts that each document meets in turn."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Literal, get_args

import numpy as np
import pandas as pd

from logprobe.checks import one_of, whole_number
from logprobe.errors import LogprobeError
from logprobe.ragged import Bools, Ints

Prefer = Literal["lowest", "highest", "random"]

COSTS = ("perplexity", "word_perplexity", "bits_per_byte")  # never negative
_USUALLY_PREFERRED = dict.fromkeys(COSTS, "lowest") | dict.fromkeys(
    ("ifd", "log_ratio", "log_ratio_per_byte"), "highest"
)
_HIGHEST = {"max_repetition": 1, "max_padding": 1, "max_unknown": 1, "min_percentile": 100, "max_percentile": 100}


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
        return values >= self.threshold if self.key == "percentile" else values > self.threshold


@dataclass(frozen=True)
class Rules:
    measure: str = "perplexity"
    drop_duplicates: bool = False
    min_words: int | None = None
    max_repetition: float | None = None
    max_padding: float | None = None
    max_unknown: float | None = None
    min_value: float | None = None
    max_value: float | None = None
    min_percentile: float | None = None
    max_percentile: float | None = None
    thirds: bool = False
    length_fair: bool = False
    within: str | None = None
    max_documents: int | None = None
    max_tokens: int | None = None
    prefer: Prefer | None = None

    @property
    def has_budget(self) -> bool:
        return self.max_documents is not None or self.max_tokens is not None

    @property
    def preferred(self) -> str | None:
        return self.prefer or _USUALLY_PREFERRED.get(self.measure)

    @property
    def uses_ranks(self) -> bool:
        return bool(self.banded() or self.thirds or self.has_budget)

    def check(self) -> None:
        for name in ("measure", "within"):
            value = getattr(self, name)
            if not isinstance(value, str) and (name == "measure" or value is not None):
                raise LogprobeError(f"{name} must be the name of one column, not {value!r}.")
        for name in ("min_words", "min_value", "max_value", *_HIGHEST):
            self._check_number(name)
        for kind in ("value", "percentile"):
            low = getattr(self, f"min_{kind}")
            high = getattr(self, f"max_{kind}")
            if low is not None and high is not None and low > high:
                raise LogprobeError(f"min_{kind} {low:g} is above max_{kind} {high:g}. Swap them.")
        self._check_budget()
        if self.length_fair and not self.uses_ranks:
            raise LogprobeError(
                "length_fair changes how documents are ranked. Give min_percentile, max_percentile, thirds=True or "
                "a budget."
            )

    def unranked(self) -> list[Cut]:
        """The cuts that need no rank. Percentiles are taken among the documents that pass them."""
        cuts = [Cut("empty or unscored", "has_value", 1, "below")]
        if self.drop_duplicates:
            cuts.append(Cut("--drop-duplicates", "is_duplicate", 0, "above"))
        cuts += self._cuts(min_words="n_words", max_repetition="repetition")
        cuts += self._cuts(max_padding="padding", max_unknown="unknown")
        return cuts + self._cuts(min_value="value", max_value="value")

    def banded(self) -> list[Cut]:
        return self._cuts(min_percentile="percentile", max_percentile="percentile")

    def cuts(self) -> list[Cut]:
        """All of them. The last takes whatever is left."""
        cuts = self.unranked() + self.banded()
        if self.has_budget:
            budgets = {name: getattr(self, name) for name in ("max_documents", "max_tokens")}
            name = " ".join(f"{_flag(name)} {value}" for name, value in budgets.items() if value is not None)
            cuts.append(Cut(name, "is_over_budget", 0, "above"))
        if not self.thirds:
            return [*cuts, Cut("kept", "has_value", 0, "above", "kept")]
        low = self.min_percentile or 0
        high = 100 if self.max_percentile is None else self.max_percentile
        for band, share in (("head", 1 / 3), ("middle", 2 / 3)):
            cuts.append(Cut(band, "percentile", low + (high - low) * share, "below", band))
        return [*cuts, Cut("tail", "has_value", 0, "above", "tail")]

    def _cuts(self, **keys: str) -> list[Cut]:
        return [
            Cut(f"{_flag(name)} {value:g}", key, value, "below" if name.startswith("min") else "above")
            for name, key in keys.items()
            if (value := getattr(self, name)) is not None
        ]

    def _check_number(self, name: str) -> None:
        value = getattr(self, name)
        low = 0.0
        allowed = "0 or more"
        if name in _HIGHEST:
            allowed = f"from 0 to {_HIGHEST[name]}"
        elif name.endswith("value") and self.measure not in COSTS:
            low = -math.inf
            allowed = "a number"
        is_allowed = isinstance(value, Real) and low <= float(value) <= _HIGHEST.get(name, math.inf)
        if value is not None and not is_allowed:
            raise LogprobeError(f"{name} must be {allowed}, not {value!r}.")

    def _check_budget(self) -> None:
        one_of("prefer", self.prefer, (None, *get_args(Prefer)))
        for name in ("max_documents", "max_tokens"):
            if (value := getattr(self, name)) is not None:
                whole_number(name, value, 1)
        if self.prefer and not self.has_budget:
            raise LogprobeError("prefer is for a budget. Give max_documents or max_tokens.")
        if self.has_budget and self.thirds:
            raise LogprobeError("A budget can't be split into thirds. Leave out thirds=True, or the budget.")
        if self.has_budget and not self.preferred:
            raise LogprobeError(
                f"Say which end of {self.measure!r} fills the budget: give prefer=highest or prefer=lowest."
            )


def outcomes(documents: pd.DataFrame, cuts: list[Cut]) -> Ints:
    """For each document the first cut that takes it, or len(cuts)."""
    return np.select([cut.taken(documents) for cut in cuts], range(len(cuts)), len(cuts))


def passing(documents: pd.DataFrame, cuts: list[Cut]) -> pd.DataFrame:
    return documents[outcomes(documents, cuts) == len(cuts)]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
