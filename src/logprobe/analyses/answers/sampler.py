"""What a sampler does to a model's logits, and which temperature and truncation best give its log-probabilities."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from typing import Any

import numpy as np
import scipy  # whose parts load at their first use

from logprobe.core.arrays import Floats, Ints

_SINGLE_RANKS = 128
_GROWTH = 1.04  # of the groups of ranks after those
_TEMPERATURES = np.geomspace(0.05, 4, 45)
_USUAL = {  # the first of each cuts nothing
    "top_k": [np.inf, 5, 10, 20, 30, 40, 50, 64, 100, 200],
    "top_p": [1, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 0.98],
    "min_p": [0, 0.02, 0.05, 0.1],
}
_ALL = {
    "top_k": [np.inf, *range(1, 101), *range(105, 300, 5), *range(300, 2001, 50), 128, 256, 512, 1024],
    "top_p": [1, *np.arange(5, 100) / 100, 0.975, 0.995, 0.999],
    "min_p": [0, *np.arange(1, 51) / 100, 0.001, 0.005],
}
_ROUNDS = 2
_WORTH_A_SETTING = 1.1  # how many times smaller a setting must make the gap
_EXACT = 1e-4  # nats


@dataclass(frozen=True)
class Sampler:
    """A sampler's settings. It cuts by top-k, then top-p, then min-p, and reports shares of what is left."""

    temperature: float = 1.0
    top_k: float = np.inf
    top_p: float = 1.0
    min_p: float = 0.0
    cuts_first: bool = False  # before the temperature, as llama.cpp does; transformers and vLLM cut after it

    @property
    def cuts(self) -> dict[str, float]:
        """The settings that cut anything."""
        return {name: getattr(self, name) for name, (none, *_) in _USUAL.items() if getattr(self, name) != none}


@cache
def _rank_bounds(size: int) -> Ints:
    """Return the bounds of the groups of ranks: the likeliest tokens one by one, and then ever more together."""
    bounds = list(range(min(size, _SINGLE_RANKS) + 1))
    while bounds[-1] < size:
        bounds.append(min(size, round(bounds[-1] * _GROWTH)))
    return np.array(bounds)


def condense(logits: Any) -> Floats:
    """Return each row's sorted logits, less its largest, as a few hundred means of groups that are nearly equal."""
    bounds = _rank_bounds(logits.shape[1])
    falling = np.sort(logits, axis=1)[:, ::-1]
    falling = (falling - falling[:, :1]).clip(min=-80)
    return np.log(np.add.reduceat(np.exp(falling), bounds[:-1], axis=1) / np.diff(bounds)).astype(float)


@dataclass(frozen=True)
class Predictions:
    """Some predictions of a model, from which any sampler's log-probabilities follow."""

    levels: Floats  # what `condense` returns, [predictions, groups]
    target: Floats  # the logit of the token to score, less the largest
    size: int  # of the vocabulary

    def logprobs(self, sampler: Sampler, **tried: Any) -> Floats:
        """Return the targets' log-probabilities [predictions, 1], or a column for each value of the `tried` cuts."""
        cuts = {name: np.atleast_1d(tried.get(name, getattr(sampler, name))) for name in _USUAL}
        final = _Masses(self, sampler.temperature)
        if not (tried or sampler.cuts):
            return self.target[:, None] / sampler.temperature - np.log(final.before[:, -1:])
        cut = _Masses(self, 1.0) if sampler.cuts_first else final
        top_k = np.minimum(cuts["top_k"], self.size)[None]
        n_kept = np.minimum(top_k, cut.count_holding(cuts["top_p"] * cut.of_first(top_k)))
        n_kept = np.minimum(n_kept, cut.count_above(cuts["min_p"]))
        return self.target[:, None] / sampler.temperature - np.log(final.of_first(n_kept))


class _Masses:
    """The tokens' probabilities at one temperature, in falling order, as multiples of the likeliest one's."""

    def __init__(self, predictions: Predictions, temperature: float) -> None:
        self.bounds = _rank_bounds(predictions.size)
        self.each = np.exp((predictions.levels / temperature).clip(min=-200))
        self.rows = np.arange(len(self.each))[:, None]

    @cached_property
    def before(self) -> Floats:
        """The mass before each bound of the groups, [predictions, groups + 1]."""
        return np.pad(np.cumsum(self.each * np.diff(self.bounds), 1), ((0, 0), (1, 0)))

    def of_first(self, count: Floats) -> Floats:
        group = np.searchsorted(self.bounds, count) - 1
        return self.before[self.rows, group] + (count - self.bounds[group]) * self.each[self.rows, group]

    def count_holding(self, mass: Floats) -> Floats:
        """Return the fewest tokens that hold each mass."""
        group = np.stack([row.searchsorted(own) for row, own in zip(self.before[:, 1:-1], mass, strict=True)])
        inside = np.ceil((mass - self.before[self.rows, group]) / self.each[self.rows, group])
        return np.clip(self.bounds[group] + inside, 1, self.bounds[group + 1])

    def count_above(self, shares: Floats) -> Ints:
        return self.bounds[np.stack([row.searchsorted(-shares, "right") for row in -self.each])]


def fit_samplers(predictions: Predictions, observed: Floats) -> Iterator[Sampler]:
    """Yield the samplers that come nearest to the observed values: with a temperature, with a cut, and with both."""
    fit = _Fit(predictions, observed)
    yield fit.with_temperature(Sampler())
    yield fit.with_cuts(Sampler())
    both = []
    for cuts_first in (False, True):
        sampler = Sampler(cuts_first=cuts_first)
        for _ in range(_ROUNDS):  # a wrong cut adds much the same to every value, which must not sway the temperature
            sampler = fit.with_cuts(fit.with_temperature(sampler, has_offset=True))
        both += [sampler, *fit.nearby(sampler, 0.05)]
    best = min(both, key=fit.error)
    yield fit.with_temperature(min([best, *fit.nearby(best, 0.01)], key=fit.error))


@dataclass(frozen=True)
class _Fit:
    predictions: Predictions
    observed: Floats

    def errors(self, sampler: Sampler, has_offset: bool = False, **tried: Any) -> Floats:
        """Return the mean absolute gap, for each of the `tried` cuts."""
        gaps = self.observed[:, None] - self.predictions.logprobs(sampler, **tried)
        return np.abs(gaps - np.median(gaps) * has_offset).mean(0)

    def error(self, sampler: Sampler, has_offset: bool = False) -> float:
        return float(self.errors(sampler, has_offset)[0])

    def with_temperature(self, sampler: Sampler, has_offset: bool = False) -> Sampler:
        def error_at(temperature: float) -> float:
            return self.error(replace(sampler, temperature=float(temperature)), has_offset)

        nearest = sampler.temperature
        if not sampler.cuts:
            nearest = min(_TEMPERATURES, key=error_at)
        bounds = np.clip([nearest / 1.2, nearest * 1.2], _TEMPERATURES[0], _TEMPERATURES[-1])
        found = scipy.optimize.minimize_scalar(error_at, bounds=bounds, options={"xatol": 1e-4}).x
        return replace(sampler, temperature=float(min(round(found, 2), found, key=error_at)))

    def nearby(self, sampler: Sampler, step: float) -> list[Sampler]:
        """Return the best cuts at nearby temperatures. The two can nearly cancel, so moving each in turn may stall."""
        temperatures = (round(sampler.temperature / step) + np.arange(-2, 3)) * step
        usable = temperatures[temperatures >= _TEMPERATURES[0]].round(2).tolist()
        return [self.with_cuts(replace(sampler, temperature=each)) for each in usable]

    def with_cuts(self, sampler: Sampler) -> Sampler:
        """Try every usual combination of cuts and every single one, and then move each cut of the best."""
        none = [values[0] for values in _ALL.values()]
        singles = [(*none[:i], value, *none[i + 1 :]) for i, values in enumerate(_ALL.values()) for value in values]
        best = self._best(sampler, np.array([*product(*_USUAL.values()), *singles]))
        for i, values in enumerate(_ALL.values()):
            best = self._best(sampler, np.array([(*best[:i], value, *best[i + 1 :]) for value in values]))
        top_k, top_p, min_p = best.tolist()
        return replace(sampler, top_k=top_k, top_p=top_p, min_p=min_p)

    def _best(self, sampler: Sampler, cuts: Floats) -> Floats:
        errors = self.errors(sampler, **dict(zip(_ALL, cuts.T, strict=True)))
        n_settings = (cuts != [values[0] for values in _ALL.values()]).sum(1)
        return cuts[((errors + _EXACT) * _WORTH_A_SETTING**n_settings).argmin()]
