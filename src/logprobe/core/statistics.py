"""Standard errors and 95% intervals. Every interval in the package is made here."""

import math
from typing import Any

import numpy as np
import scipy  # whose parts load at their first use

from logprobe.core.arrays import Floats, Ints, bounds_of, changes

_ENOUGH_UNITS, _MOST_UNITS = 10, 1000
_DRAWS = 4000


def exp(values: Floats | float) -> Any:
    """Return the exponential, which is infinite past about 709 nats. The logarithm is always reported beside it."""
    with np.errstate(over="ignore"):
        return np.exp(values)


def margin(error: Any, freedom: Any = math.inf) -> Any:
    """Return the half-width of the t-interval for a standard error. Without degrees of freedom it is the normal one."""
    return error * scipy.special.stdtrit(np.maximum(freedom, 1), 0.975)


def jackknife_margin(without_each: Floats) -> Floats:
    """Return the half-width of the interval from the estimates [units, figures] that leave out one unit each."""
    freedom = len(without_each) - 1
    return margin(np.sqrt(freedom * without_each.var(axis=0)), freedom)


def wilson(successes: float, n: int) -> tuple[float, float]:
    """Return Wilson's interval for a proportion. scipy's takes only whole successes, and a tie counts as a fraction."""
    if n == 0:
        return math.nan, math.nan
    z = margin(1.0)
    centre = (successes + z**2 / 2) / (n + z**2)
    half = z * math.sqrt(successes * (n - successes) / n + z**2 / 4) / (n + z**2)
    low, high = np.clip([centre - half, centre + half], 0, 1).tolist()
    return low * (successes > 0), max(high, float(successes == n))  # rounding must not leave out 0% or 100%


def paired_interval(differences: Floats) -> tuple[float, float]:
    """Return the interval of Agresti & Min (2005) for the mean of differences between -1 and 1, such as in accuracy.

    It adds two made-up items, so that models which agree on every item don't get an interval without width.
    """
    n = len(differences) + 2
    centre = differences.sum() / n
    half = margin(math.sqrt((((differences**2).sum() + 1) / n - centre**2) / n))
    low, high = np.clip([centre - half, centre + half], -1, 1).tolist()
    return low, high


def mean_of_estimates(values: Floats, lows: Floats, highs: Floats) -> tuple[float, float, float]:
    """Return the mean of independent estimates and its interval, in which their intervals add up as variances do."""
    mean = float(values.mean())
    below, above = (math.sqrt((gaps**2).sum()) / len(values) for gaps in (values - lows, highs - values))
    return mean, mean - below, mean + above


def independent_units(text: Ints, fewest: int = 1, counts: Ints | None = None) -> tuple[Ints, str]:
    """Number the units that count as independent, for items in the order of their texts, and say what they are.

    Neighbouring tokens are correlated, so the units are texts. That takes ten texts that are not one book and nine
    notes. Otherwise they are √n blocks of neighbours, and at least `fewest`. If each entry is a sum over a short run
    of items, `counts` says of how many.
    """
    opens = changes(text)
    bounds = np.arange(len(text) + 1) if counts is None else bounds_of(counts)
    starts, n = bounds[:-1], int(bounds[-1])
    sizes = np.diff(starts[opens], append=n).astype(float)
    if len(sizes) >= _ENOUGH_UNITS and sizes.sum() ** 2 / (sizes**2).sum() >= _ENOUGH_UNITS / 2:
        return np.cumsum(opens) - 1, "texts"
    n_blocks = min(n, max(fewest, round(math.sqrt(n))))
    return starts * n_blocks // max(n, 1), "blocks"


def resampling_units(text: Ints) -> tuple[Ints, str]:
    """Return the independent units for a bootstrap or a jackknife, which needs ten and can afford 1,000."""
    unit, name = independent_units(text, _ENOUGH_UNITS)
    n_units = unit.max(initial=0) + 1
    return unit * min(n_units, _MOST_UNITS) // n_units, name


def ratio_of_sums(values: Floats, per: Ints, unit: Ints) -> tuple[float, float]:
    """Return Σ values / Σ per, and its standard error by the delta method with the units as clusters."""
    total = per.sum()
    if total == 0:
        return math.nan, math.nan
    ratio = float(values.sum() / total)
    if unit[-1] == 0 or math.isinf(ratio):
        return ratio, math.nan
    residuals = np.bincount(unit, values - ratio * per)
    return ratio, float(math.sqrt((residuals**2).sum() * len(residuals) / (len(residuals) - 1)) / total)


def resampled(values: Floats, unit: Ints) -> tuple[Floats, int]:
    """Return the column sums of `values` [items, columns] in each bootstrap draw of units, and the number of units."""
    sums = np.add.reduceat(values, np.flatnonzero(changes(unit)))
    n_units = len(sums)
    counts = np.random.default_rng(0).multinomial(n_units, np.full(n_units, 1 / n_units), _DRAWS)
    return counts.astype(float) @ sums, n_units


def bootstrap_interval(draws: Floats, n_units: int) -> tuple[float, float]:
    """Return percentiles of the draws, moved outward by as much as a t-interval is wider than a normal one."""
    if n_units < _ENOUGH_UNITS:
        return math.nan, math.nan
    tail = scipy.special.ndtr(-margin(math.sqrt(n_units / (n_units - 1)), n_units - 1))
    low, high = np.quantile(draws, [tail, 1 - tail]).tolist()
    return low, high
