"""The curve of what a text of each length is expected to cost, and of how widely such texts spread."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls
from scipy.special import stdtr, stdtrit

from logprobe.core.arrays import Bools, Floats, Ints, bounds_of, owners, ranges
from logprobe.core.errors import LogprobeError

FEWEST_TEXTS = 20
_SUPPORT = 3  # a length is inside the fit if this many reference texts reach it
_FOLDS = 5
_KNOTS_AN_OCTAVE = 4
_TAIL = 4  # degrees of freedom. Unlike a normal's, a t-distribution's tails never round to 100, so no two texts tie.


@dataclass(frozen=True)
class LengthCurve:
    """Mean surprisal, in nats a token, against the number of scored tokens. Between `lengths` it is linear in log n."""

    lengths: Floats
    expected: Floats
    spread: Floats  # the standard deviation among texts of that length
    by_position: Floats | None  # the expected surprisal of the token at that position, if tokens were fitted
    quantiles: Floats  # of the reference's (mean − expected) / spread, at evenly spaced levels
    shortest: int
    longest: int
    level: float  # the reference's pooled cross-entropy, to which every length is brought

    def covers(self, n: Ints) -> Bools:
        return (n >= self.shortest) & (n <= self.longest)

    def adjusted(self, n: Ints, mean: Floats) -> Floats:
        """Return the cross-entropy with the effect of length taken out."""
        return mean - _interpolate(n, self.lengths, self.expected) + self.level

    def percentile(self, n: Ints, mean: Floats) -> Floats:
        """Return the percentile among texts of the same length, which rises strictly with `mean`. NaN stays NaN."""
        z = (mean - _interpolate(n, self.lengths, self.expected)) / _interpolate(n, self.lengths, self.spread)
        known, group = np.unique(self.quantiles, return_inverse=True)
        scores = stdtrit(_TAIL, np.bincount(group, _levels(len(group))) / np.bincount(group))
        return 100 * stdtr(_TAIL, np.interp(z, known, scores) + z - np.clip(z, known[0], known[-1]))


def fit_by_length(n: Ints, mean: Floats) -> LengthCurve:
    """Fit the curve to each text's number of scored tokens and mean surprisal, where that mean is finite."""
    usable = np.isfinite(mean) & (n > 0)
    n = n[usable]
    mean = mean[usable]
    check_enough_texts(len(n))
    lengths = _grid(n.min(), n.max())
    fold = np.arange(len(n)) % _FOLDS
    expected = _smooth(lengths, n, mean, np.ones(len(n)), fold)
    spread = _spread(lengths, n, mean - _interpolate(n, lengths, expected), fold)
    expected = _smooth(lengths, n, mean, _interpolate(n, lengths, spread) ** -2.0, fold)
    ends = np.sort(n)[[_SUPPORT - 1, -_SUPPORT]]
    return _with_spread(lengths, expected, None, (n, mean, fold), ends, np.average(mean, weights=n))


def fit_by_position(n: Ints, nats: Floats) -> LengthCurve:
    """Fit the curve to the surprisals of a causal model's scored tokens, `n[t]` of them for text t.

    Later text never changes a score, so every beginning of a reference text is a reference text too.
    """
    n = n[n > 0]
    check_enough_texts(len(n))
    lengths = _grid(1, n.max())
    every = np.arange(1, n.max() + 1)
    by_position = _smooth(lengths, ranges(1, n), nats, np.ones(len(nats)), owners(n) % _FOLDS)
    expected = _interpolate(lengths, every, np.cumsum(_interpolate(every, lengths, by_position)) / every)
    text, knot = np.nonzero(lengths <= n[:, None])
    cut = lengths[knot].astype(np.int64)
    first = bounds_of(n)[text]
    before = np.concatenate([[0], np.cumsum(nats)])
    mean = (before[first + cut] - before[first]) / cut
    ends = np.array([1, np.sort(n)[-_SUPPORT]])
    return _with_spread(lengths, expected, by_position, (cut, mean, text % _FOLDS), ends, nats.mean())


def _with_spread(
    lengths: Floats,
    expected: Floats,
    by_position: Floats | None,
    texts: tuple[Ints, Floats, Ints],
    ends: Ints,
    level: float,
) -> LengthCurve:
    """Complete the curve with the spread and the quantiles of `texts`: their lengths, means and folds."""
    n, mean, fold = texts
    residual = mean - _interpolate(n, lengths, expected)
    spread = _spread(lengths, n, residual, fold)
    # The first few tokens take few distinct values, so their distribution is no guide to that of longer texts.
    z = (residual / _interpolate(n, lengths, spread))[n >= min(4, np.sort(n)[-FEWEST_TEXTS])]
    quantiles = np.quantile(z, _levels(min(200, len(z) // 4)), method="hazen")
    return LengthCurve(lengths, expected, spread, by_position, quantiles, int(ends[0]), int(ends[1]), float(level))


def check_enough_texts(n_texts: int) -> None:
    if n_texts < FEWEST_TEXTS:
        wording = (
            "A length calibration needs at least {fewest} scored texts, and there are {count}. "
            "Give more, or cut a long file into texts with split=."
        )
        raise LogprobeError(wording, kind="too little text", count=n_texts, fewest=FEWEST_TEXTS)


def _grid(shortest: int, longest: int) -> Floats:
    count = 1 + int(np.ceil(_KNOTS_AN_OCTAVE * np.log2(longest / shortest)))
    return np.unique(np.geomspace(shortest, longest, count).round())


def _levels(count: int) -> Floats:
    return (np.arange(count) + 0.5) / count


def _interpolate(n: Ints | Floats, lengths: Ints | Floats, values: Floats) -> Floats:
    return np.interp(np.log(np.maximum(n, 1)), np.log(lengths), values)


def _smooth(lengths: Floats, n: Ints, y: Floats, weight: Floats, fold: Ints) -> Floats:
    """Fit a smoothing spline in log n, and return its values at `lengths`. Cross-validation sets its stiffness."""
    if len(lengths) == 1:
        return np.array([np.average(y, weights=weight)])
    distinct, index = np.unique(n, return_inverse=True)
    basis = np.column_stack([_interpolate(distinct, lengths, unit) for unit in np.eye(len(lengths))])
    cell = fold * len(distinct) + index
    size = _FOLDS * len(distinct)
    mass = np.bincount(cell, weight / weight.sum(), size).reshape(_FOLDS, -1)
    total = np.bincount(cell, weight * y / weight.sum(), size).reshape(_FOLDS, -1)
    grams = np.stack([basis.T * row @ basis for row in mass])
    moments = total @ basis
    x = np.log(lengths)
    slopes = np.diff(np.eye(len(x)), axis=0) / np.diff(x)[:, None]
    # Surprisal bends sharply over the first tokens and hardly at all later, so bending costs more as n grows.
    bends = np.diff(slopes, axis=0) * np.sqrt(2 * lengths[1:-1] / (x[2:] - x[:-2]))[:, None]
    roughness = bends.T @ bends + 1e-6 * slopes.T @ slopes

    def fitted(stiffness: float, kept: Bools) -> Floats:
        return np.linalg.solve(grams[kept].sum(0) + stiffness * roughness, moments[kept].sum(0))

    def held_out_error(stiffness: float) -> float:
        fits = (fitted(stiffness, np.arange(_FOLDS) != k) for k in range(_FOLDS))
        return float(sum(f @ gram @ f - 2 * f @ moment for f, gram, moment in zip(fits, grams, moments, strict=True)))

    best = min(np.logspace(-5, 1, 13), key=held_out_error)
    return fitted(best, np.ones(_FOLDS, bool))


def _spread(lengths: Floats, n: Ints, residual: Floats, fold: Ints) -> Floats:
    """Return the standard deviation at `lengths`. The variance falls in powers of 1 / √n, corrected by a spline."""
    powers = np.array([0, -0.5, -1, -1.5])
    distinct, index, counts = np.unique(n, return_inverse=True, return_counts=True)
    terms = distinct[:, None] ** powers
    variance = np.full(len(distinct), np.mean(residual**2) + 1e-12)
    for _ in range(8):
        squares = np.bincount(index, np.minimum(residual**2, 16 * variance[index])) / counts  # spam counts as 4 sd
        scale = np.sqrt(counts) / variance
        coefficients = nnls(terms * scale[:, None], squares * scale)[0]
        variance = terms @ coefficients + 1e-12
    size = np.clip(np.abs(residual) / np.sqrt(variance[index]), 1e-6, 4)
    correction = _smooth(lengths, n, size / size.mean(), np.ones(len(n)), fold).clip(0.25, 4)
    return np.sqrt(lengths[:, None] ** powers @ coefficients + 1e-12) * correction
