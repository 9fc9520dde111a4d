"""95% intervals for proportions, and for anything that is a function of sums."""

import math

import numpy as np
import scipy  # whose parts load at their first use

from logprobe.ragged import Floats, Ints, changes

_Z = 1.959964
_ENOUGH_UNITS, _MOST_UNITS = 10, 1000
_DRAWS = 4000


def wilson(successes: float, n: int) -> tuple[float, float]:
    """Wilson's interval, which stays honest near 0% and 100%."""
    if n == 0:
        return math.nan, math.nan
    centre = (successes + _Z**2 / 2) / (n + _Z**2)
    margin = _Z * math.sqrt(successes * (n - successes) / n + _Z**2 / 4) / (n + _Z**2)
    low, high = np.clip([centre - margin, centre + margin], 0, 1).tolist()
    return low * (successes > 0), max(high, float(successes == n))  # rounding must not leave out 0% or 100%


def has_enough_texts(text: Ints) -> bool:
    """Whether the spread between texts can be estimated: there are ten, and they are not one book and nine notes."""
    sizes = np.diff(np.flatnonzero(changes(text)), append=len(text)).astype(float)
    return len(sizes) >= _ENOUGH_UNITS and bool(sizes.sum() ** 2 / (sizes**2).sum() >= _ENOUGH_UNITS / 2)


def units_of(text: Ints) -> tuple[Ints, str]:
    """What to resample, for items in order: their texts if there are enough, and else about √n blocks of neighbours."""
    if has_enough_texts(text):
        opens = changes(text)
        n_texts = opens.sum()
        return (np.cumsum(opens) - 1) * min(n_texts, _MOST_UNITS) // n_texts, "texts"
    n = len(text)
    n_blocks = min(n, max(_ENOUGH_UNITS, math.isqrt(n)), _MOST_UNITS)
    return np.arange(n) * n_blocks // max(n, 1), "blocks"


def resampled(values: Floats, unit: Ints) -> tuple[Floats, int]:
    """The column sums of `values` [items, columns] in each bootstrap draw of units, and the number of units."""
    sums = np.add.reduceat(values, np.flatnonzero(changes(unit)))
    n_units = len(sums)
    counts = np.random.default_rng(0).multinomial(n_units, np.full(n_units, 1 / n_units), _DRAWS)
    return counts.astype(float) @ sums, n_units


def bootstrap_interval(draws: Floats, n_units: int) -> tuple[float, float]:
    """Percentiles of the draws, moved outward by as much as a t-interval is wider than a normal one with few units."""
    if n_units < _ENOUGH_UNITS:
        return math.nan, math.nan
    tail = scipy.special.ndtr(math.sqrt(n_units / (n_units - 1)) * scipy.special.stdtrit(n_units - 1, 0.025))
    low, high = np.quantile(draws, [tail, 1 - tail]).tolist()
    return low, high
