"""What the user wants kept, as a row of cuts that each document meets in turn."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from logprobe.errors import LogprobeError
from logprobe.ragged import Bools, Ints

Ranked = Literal["perplexity", "bits_per_byte"]


@dataclass(frozen=True)
class Cut:
    """It takes the documents whose `key` is on its side of the threshold, and the others go on to the next."""

    name: str
    key: str
    threshold: float
    takes: Literal["below", "above"]
    band: str | None = None  # where they are written. Without one they are removed.

    def taken(self, documents: pd.DataFrame) -> Bools:
        values = documents[self.key].to_numpy(float)
        # A document exactly between two percentiles goes to the upper, so that adjoining bands share none.
        above = values >= self.threshold if self.key == "percentile" else values > self.threshold
        return values < self.threshold if self.takes == "below" else above


@dataclass(frozen=True)
class Rules:
    measure: Ranked = "perplexity"
    min_words: int | None = None
    max_repetition: float | None = None
    min_value: float | None = None
    max_value: float | None = None
    min_percentile: float | None = None
    max_percentile: float | None = None
    thirds: bool = False
    length_fair: bool = False
    within: str | None = None

    def check(self) -> None:
        highest = {"max_repetition": 1, "min_percentile": 100, "max_percentile": 100}
        for name in ("min_words", "min_value", "max_value", *highest):
            if (value := getattr(self, name)) is not None and not 0 <= value <= highest.get(name, math.inf):
                allowed = f"from 0 to {highest[name]}" if name in highest else "0 or more"
                raise LogprobeError(f"{_flag(name)} must be {allowed}, not {value:g}.")
        for kind in ("value", "percentile"):
            low = getattr(self, f"min_{kind}")
            high = getattr(self, f"max_{kind}")
            if low is not None and high is not None and low > high:
                raise LogprobeError(f"--min-{kind} {low:g} is above --max-{kind} {high:g}. Swap them.")
        if self.length_fair and not self.ranked():
            raise LogprobeError(
                "--length-fair changes how percentiles are taken. Give --min-percentile, --max-percentile or --thirds."
            )

    def unranked(self) -> list[Cut]:
        """The cuts that need no other document. Percentiles are taken among those that pass them."""
        return [
            Cut("empty or unscored", "has_value", 1, "below"),
            *self._cuts(min_words="n_words", max_repetition="repetition", min_value="value", max_value="value"),
        ]

    def ranked(self) -> list[Cut]:
        low = self.min_percentile or 0
        high = 100 if self.max_percentile is None else self.max_percentile
        thirds = [
            Cut(band, "percentile", low + (high - low) * share, "below", band)
            for band, share in (("head", 1 / 3), ("middle", 2 / 3))
        ]
        return self._cuts(min_percentile="percentile", max_percentile="percentile") + thirds * self.thirds

    def cuts(self) -> list[Cut]:
        """All of them. The last takes whatever is left."""
        last = "tail" if self.thirds else "kept"
        return [*self.unranked(), *self.ranked(), Cut(last, "has_value", 0, "above", last)]

    def _cuts(self, **keys: str) -> list[Cut]:
        return [
            Cut(f"{_flag(name)} {value:g}", key, value, "below" if name.startswith("min") else "above")
            for name, key in keys.items()
            if (value := getattr(self, name)) is not None
        ]


def outcomes(documents: pd.DataFrame, cuts: list[Cut]) -> Ints:
    """For each document the first cut that takes it, or len(cuts)."""
    return np.select([cut.taken(documents) for cut in cuts], range(len(cuts)), len(cuts))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
