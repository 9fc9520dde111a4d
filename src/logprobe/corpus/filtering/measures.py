"""The columns that a filtering goes by, each with its own bounds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from logprobe.core.errors import LogprobeError
from logprobe.corpus.scored import Column, Scored

BOUNDS = ("min_value", "max_value", "min_percentile", "max_percentile")
COSTS = ("perplexity", "word_perplexity", "bits_per_byte")  # never negative
_YOURS = "input."
_MOST_BITS_PER_BYTE = 5  # a bound from here on can only be meant for perplexity


@dataclass(frozen=True)
class Measure:
    name: str  # one of ours goes by its usual name, whatever it is stored as
    column: Column
    min_value: float | None = None
    max_value: float | None = None
    min_percentile: float | None = None
    max_percentile: float | None = None

    @property
    def has_band(self) -> bool:
        return self.min_percentile is not None or self.max_percentile is not None

    @property
    def has_bounds(self) -> bool:
        return any(getattr(self, name) is not None for name in BOUNDS)


def measures_of(scored: Scored, names: Any, bounds: Mapping[str, Any], orders: bool) -> tuple[Measure, ...]:
    """Return the measures with their bounds. If a budget or thirds `orders` the documents, it goes by the first."""
    if names is None:
        return _usual(scored, {name: _one_each(name, value, 1)[0] for name, value in bounds.items()}, orders)
    given = list(names) if isinstance(names, list | tuple) else [names]
    if not given or not all(isinstance(name, str) for name in given):
        raise LogprobeError(f"measure must be the name of a column, or a list of names, not {names!r}.")
    lists = {name: _one_each(name, value, len(given)) for name, value in bounds.items()}
    measures = [
        _checked(Measure(*_find(scored, name), **{bound: values[i] for bound, values in lists.items()}))
        for i, name in enumerate(given)
    ]
    measures.sort(key=lambda measure: measure.has_bounds)
    if len(measures) > 1 and not measures[orders].has_bounds:
        raise LogprobeError(
            f"The measure {measures[orders].name!r} has no bounds of its own, so it would have no effect. Give it "
            "some. Only the one that orders a budget or thirds needs none."
        )
    return tuple(map(_without_mismatches, measures))


def check_number(name: str, value: Any, low: float = 0, high: float = math.inf) -> None:
    if value is not None and not (isinstance(value, Real) and low <= float(value) <= high):
        allowed = "a number" if low < 0 else "0 or more" if high == math.inf else f"from 0 to {high}"
        raise LogprobeError(f"{name} must be {allowed}, not {value!r}.")


def _usual(scored: Scored, bounds: dict[str, Any], orders: bool) -> tuple[Measure, ...]:
    """Rank by bits per byte, which a sampled run lacks. A value such as 500 is a perplexity."""
    settings = scored.manifest.settings
    ours = scored.manifest.columns
    perplexity = _checked(Measure("perplexity", (ours["perplexity"],), **bounds))
    if settings["method"] == "random" or settings["mask_probability"] not in (None, 1):
        return (perplexity,)
    ranked = replace(perplexity, name="bits_per_byte", column=(ours["bits_per_byte"],), min_value=None, max_value=None)
    values = [value for value in (perplexity.min_value, perplexity.max_value) if value is not None]
    if not values:
        return (ranked,)
    if max(values) < _MOST_BITS_PER_BYTE:
        raise LogprobeError(
            f"A bound of {max(values):g} could be a perplexity or bits per byte. Say which, with measure=perplexity "
            "or measure=bits_per_byte."
        )
    bounded = replace(perplexity, min_percentile=None, max_percentile=None)
    return (ranked, bounded) if orders or ranked.has_band else (bounded,)


def _one_each(name: str, value: Any, n_measures: int) -> list[Any]:
    if value is None:
        return [None] * n_measures
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) != n_measures:
        raise LogprobeError(
            f"{name} must have an entry for each measure, which may be None: a list of {n_measures}, not {value!r}."
        )
    return values


def _find(scored: Scored, name: str) -> tuple[str, Column]:
    """Return the measure's usual name and its column."""
    ours = scored.manifest.columns
    theirs = scored.manifest.schema.names
    if name.startswith(_YOURS) and name.removeprefix(_YOURS) in theirs and "input" not in theirs:
        return name, scored.column(name.removeprefix(_YOURS), "measure")
    if name in ours and name in theirs:
        raise LogprobeError(
            f"Both the input and this run have a column {name!r}. To say which you mean, "
            f"measure must be {ours[name]!r} for the run's, or {_YOURS + name!r}."
        )
    column = scored.column(ours.get(name, name), "measure")
    return next((usual for usual, stored in ours.items() if (stored,) == column), name), column


def _checked(measure: Measure) -> Measure:
    for kind, limits in {"value": (0 if measure.name in COSTS else -math.inf,), "percentile": (0, 100)}.items():
        low = getattr(measure, f"min_{kind}")
        high = getattr(measure, f"max_{kind}")
        check_number(f"min_{kind}", low, *limits)
        check_number(f"max_{kind}", high, *limits)
        if low is not None and high is not None and low > high:
            raise LogprobeError(f"min_{kind} {low:g} is above max_{kind} {high:g}. Swap them.")
    return measure


def _without_mismatches(measure: Measure) -> Measure:
    """An IFD above 1 says that the answer doesn't fit its instruction. Such pairs are kept only by a bound."""
    is_asked_for = measure.max_value is not None or (measure.min_value or 0) >= 1
    return replace(measure, max_value=1) if measure.name == "ifd" and not is_asked_for else measure
