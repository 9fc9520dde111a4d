"""The Jacobian adjustment of perplexity, in its three readings. None is length-invariant: see docs/jacobian.md."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from logprobe.core.arrays import Floats, Ints, owners, ranges
from logprobe.core.errors import LogprobeError
from logprobe.core.statistics import exp
from logprobe.scoring.job import Job, Measure, Tables

_LONGEST_MATRIX = 10_000


@dataclass(eq=False, repr=False)
class Jacobian:
    """What `logprobe.jacobian` returns. Figures are floats for one sequence, arrays for a batch, and NaN for none.

    `Jacobian()` is an empty sequence, to which `add` streams a token at a time.
    """

    _n: Any = 0
    _total: Any = 0.0
    _prefixes: Any = 0.0  # the sum of the totals of all proper prefixes

    def add(self, logprob: Any) -> "Jacobian":
        """Append one natural log-probability, or one for each sequence of a batch, in O(1). A null is skipped."""
        values = _as_logprobs(logprob)
        if values.ndim > 1 or (np.ndim(self._n) and values.shape != self._n.shape):
            raise LogprobeError(f"add takes one value for each sequence, not the shape {values.shape}.")
        known = ~np.isnan(values)
        self._prefixes = self._prefixes + np.where(known, self._total, 0)
        self._total = self._total + np.where(known, values, 0)
        self._n = self._n + known
        return self

    @property
    def adjustment(self) -> Any:
        """The adjustment, A = (1/n) Σ_{i<n} Σ_{k≤i} l_k."""
        return self._mean(self._prefixes)

    @property
    def log_perplexity(self) -> dict[str, Any]:
        """The three readings. With L the mean logprob, "matrix" is −L, "code" is −(L + A), and "formula" is −L + A."""
        mean = self._mean(self._total)
        adjustment = self.adjustment
        with np.errstate(invalid="ignore"):  # an impossible token makes "formula" ∞ − ∞
            return {"matrix": -mean, "code": -(mean + adjustment), "formula": -mean + adjustment}

    @property
    def perplexity(self) -> dict[str, Any]:
        """The exponential of each reading, which soon overflows to infinity or 0."""
        return {name: exp(value) for name, value in self.log_perplexity.items()}

    def _mean(self, total: Any) -> Any:
        mean = total / np.where(self._n > 0, self._n, np.nan)
        return mean if np.ndim(mean) else float(mean)

    def __repr__(self) -> str:
        return f"Jacobian(adjustment={self.adjustment}, log_perplexity={self.log_perplexity})"


def jacobian(logprobs: Any) -> Jacobian:
    """Return the Jacobian adjustment of natural log-probabilities from any model, in O(n). Nulls are skipped.

    It is not length-invariant, whatever its description says: for that, use `logprobe.fit_length`.

    Args:
        logprobs: One sequence; or a batch × time array, padded with NaN; or a list of sequences of any lengths.
    """
    logprobs = _unwrap(logprobs)
    is_nested = isinstance(logprobs, list | tuple | pd.Series) and any(np.ndim(row) for row in logprobs)
    is_batch = is_nested or getattr(logprobs, "ndim", 1) == 2
    rows = [_as_logprobs(row) for row in logprobs] if is_batch else [_as_logprobs(logprobs)]
    if any(row.ndim != 1 for row in rows):
        raise LogprobeError("Give one sequence of log-probabilities, or a batch of shape [batch, time].")
    text = owners(np.array([len(row) for row in rows], np.int64))
    sums = _sums(text, np.concatenate([np.empty(0), *rows]), len(rows))
    return Jacobian(*(each if is_batch else each[0] for each in sums))


def jacobian_matrix(logprobs: Any) -> Floats:
    """Return J for one sequence: lower triangular, with J_ii = 1 and J_ij = Π_{k=j+1..i} p_k. Its determinant is 1."""
    values = _as_logprobs(logprobs)
    if values.ndim != 1 or len(values) > _LONGEST_MATRIX:
        raise LogprobeError(f"The matrix is n × n. Give one sequence of up to {_LONGEST_MATRIX:,} values.")
    values = values[~np.isnan(values)]
    below = np.tri(len(values), k=-1, dtype=bool)
    return np.tril(np.exp(np.where(below, values[:, None], 0).cumsum(0)))


class JacobianAdjustment(Measure):
    """The adjustment and its three readings, as columns of the table of texts."""

    option = "jacobian"

    def add(self, job: Job, tables: Tables) -> None:
        tokens = tables["tokens"]
        result = Jacobian(*_sums(tokens.text_id.to_numpy(), tokens.logprob.to_numpy(), len(tables["texts"])))
        readings = {f"log_perplexity_{name}": values for name, values in result.log_perplexity.items()}
        tables["texts"] = tables["texts"].assign(jacobian_adjustment=result.adjustment, **readings)


def _sums(text: Ints, logprob: Floats, n_texts: int) -> tuple[Any, Any, Any]:
    """Return each text's number of tokens, their total, and the sum of the totals of its proper prefixes."""
    known = ~np.isnan(logprob)
    text = text[known]
    logprob = logprob[known]
    n = np.bincount(text, minlength=n_texts)
    later = n[text] - 1 - ranges(0, n)  # l_k is in one proper prefix for each token after it
    return n, np.bincount(text, logprob, n_texts), np.bincount(text, np.where(later > 0, logprob, 0) * later, n_texts)


def _unwrap(values: Any) -> Any:
    """Return tensors, masked arrays and frames as plain arrays, also inside lists."""
    if hasattr(values, "detach"):  # a tensor, on any device and in any precision
        return values.detach().cpu().double().numpy()
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(float), np.nan)
    if isinstance(values, list | tuple | Iterator):
        return list(map(_unwrap, values))
    return values.to_numpy() if isinstance(values, pd.DataFrame) else values


def _as_logprobs(values: Any) -> Floats:
    """Return the values as floats with NaN for nulls, if they can be log-probabilities."""
    try:
        array = np.asarray(_unwrap(values))
        if array.dtype == object:
            array = np.where(pd.isna(array), np.nan, array)
        array = array.astype(float)
    except (TypeError, ValueError):
        raise LogprobeError("Give log-probabilities as numbers, such as scores.tokens.logprob of one text.") from None
    if (array > 1e-4).any():
        raise LogprobeError(
            f"A log-probability is at most 0, not {np.nanmax(array):g}. Take the log of a probability; negate a loss.",
            kind="bad value",
        )
    return array
