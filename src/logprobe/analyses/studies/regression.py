"""Least squares on rows that are not independent: a word has several readers, and neighbours are alike."""

import numpy as np
from scipy.special import stdtrit

from logprobe.core.arrays import Floats, Ints

N_FOLDS = 10


def held_out_loglik(design: Floats, times: Floats, fold: Ints) -> Floats:
    """Each row's Gaussian log-likelihood under the fit to the other folds, with that fit's residual variance."""
    loglik = np.empty(len(times))
    for number, coefficients in zip(np.unique(fold), _fits(design, times, fold)[1], strict=True):
        squares = (times - design @ coefficients) ** 2
        held_out = fold == number
        variance = max(squares[~held_out].mean(), np.finfo(float).eps)
        loglik[held_out] = -0.5 * (np.log(2 * np.pi * variance) + squares[held_out] / variance)
    return loglik


def estimates(design: Floats, times: Floats, unit: Ints, contrasts: Floats) -> tuple[Floats, Floats]:
    """The coefficients times `contrasts` [columns, n], and the half-widths of their 95% intervals."""
    whole, without_each = _fits(design, times, unit)
    return whole @ contrasts, _jackknife_margin(without_each @ contrasts)


def mean_and_margin(values: Floats, unit: Ints) -> tuple[float, float]:
    mean, margin = estimates(np.ones((len(values), 1)), values, unit, np.ones((1, 1)))
    return float(mean[0]), float(margin[0])


def _fits(design: Floats, times: Floats, unit: Ints) -> tuple[Floats, Floats]:
    """The coefficients from all rows, and those [units, columns] from all but each unit."""
    order = np.argsort(unit, kind="stable")
    members = np.split(order, np.flatnonzero(np.diff(unit[order])) + 1)
    squares = np.stack([design[own].T @ design[own] for own in members])
    products = np.stack([design[own].T @ times[own] for own in members])
    whole = _solved(squares.sum(0), products.sum(0))
    return whole, _solved(squares.sum(0) - squares, products.sum(0) - products)


def _solved(squares: Floats, products: Floats) -> Floats:
    """A pseudo-inverse, since the baseline may have a constant column: all words of one length, say."""
    return (np.linalg.pinv(squares, rcond=1e-11, hermitian=True) @ products[..., None])[..., 0]


def _jackknife_margin(without_each: Floats) -> Floats:
    n_units = len(without_each)
    error = np.sqrt((n_units - 1) * without_each.var(axis=0))
    return error * stdtrit(n_units - 1, 0.975)
