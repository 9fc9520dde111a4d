"""`logprobe.fit_temperature`."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.interpolate import CubicSpline

from logprobe.core.arrays import Bools, Floats
from logprobe.core.errors import LogprobeError, warn
from logprobe.core.statistics import bootstrap_interval, exp, resampled, resampling_units, wilson
from logprobe.core.wording import number
from logprobe.engine.loading import ModelLike, as_backend
from logprobe.engine.protocol import OutputRequest
from logprobe.inputs.documents import make_documents
from logprobe.results.display.drawing import save_figure
from logprobe.results.display.terminal import progress_bar
from logprobe.results.runs import perplexity_name, require_whole
from logprobe.scoring.job import prepare
from logprobe.scoring.options import Options

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_GRID = 2 ** (np.arange(-12, 19) / 6)  # 0.25 to 8, so close that a spline through it is good to about 1e-5 nats
_FEWEST_TOKENS = 20
_BINS = 10


@dataclass(frozen=True, eq=False, repr=False)
class TemperatureFit:
    """What `logprobe.fit_temperature` returns.

    Attributes:
        temperature: The one with the lowest perplexity. Pass it to `logprobe.score`.
        curve: `cross_entropy`, `perplexity` and `calibration_error` at each `temperature` of the grid.
        reliability: At 1 and at the best temperature, ten bins of the likeliest token's `confidence` and `accuracy`.
        summary: The temperature's 95% interval, perplexity and calibration error before and after, and a `sentence`.
        settings: All that is needed to repeat the run.
    """

    temperature: float
    curve: pd.DataFrame
    reliability: pd.DataFrame
    summary: dict[str, Any]
    settings: dict[str, Any]

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Perplexity against temperature, and the reliability diagram. `path` may end in png, svg or pdf."""
        from logprobe.analyses.calibration import plots

        best = self.temperature, self.summary["perplexity_after"]
        return save_figure(plots.temperature(self.curve, self.reliability, *best), path)

    def __repr__(self) -> str:
        return f"TemperatureFit({self.summary['sentence']})"


def fit_temperature(
    model: ModelLike,
    texts: str | Iterable[Any],
    *,
    temperatures: Iterable[float] = (),
    context: str | Iterable[str | None] | None = None,
    joiner: str | None = None,
    window: int | None = None,
    stride: int | None = None,
    align: str = "start",
    markers: bool | None = None,
    bos: bool | None = None,
    method: str | None = None,
    as_typed: bool = False,
    progress: bool | None = None,
) -> TemperatureFit:
    """Find the temperature at which the model predicts these texts best, from one pass through it.

    Args:
        temperatures: More points for the grid, which runs from 0.25 to 8. It is extended to reach them.

    The other options are those of `logprobe.score`.
    """
    options = Options.among(locals())
    grid, knots = _grid(temperatures)
    passages = make_documents(texts, context, joiner, as_typed)
    job = prepare(as_backend(model), passages, options)
    require_whole(job.settings, "Fitting a temperature")
    plan = job.plan()
    if (n := len(plan.reads.token)) < _FEWEST_TOKENS:
        raise LogprobeError(f"A temperature can't be fitted to {n} tokens. Give some thousands, or at least 20.")
    with progress_bar("Scoring", progress) as report:
        found = job.backend.read(plan, OutputRequest(temperatures=grid), report)
    in_order = np.argsort(plan.reads.token, kind="stable")
    gap = found["gap"][in_order]
    confidence = found["confidence"][in_order]
    if gap.max() > 1e8:
        raise LogprobeError(
            f"{job.backend.name} rules out a token of these texts, at any temperature. Use other texts."
        )
    nats = gap[:, None] / grid - confidence
    right = gap == 0

    # A spline is linear in its data, so one matrix takes any figure from the grid to a far finer one.
    fine = np.geomspace(grid[0], grid[-1], 6001)
    refine = CubicSpline(np.log(grid[knots]), np.eye(len(grid))[knots])(np.log(fine))
    cross_entropy = nats.mean(0)
    best = int((refine @ cross_entropy).argmin())
    temperature = float(fine[best])
    if best in (0, len(fine) - 1):
        warn(f"The best temperature is at the grid's edge, {temperature:g}. Extend it with temperatures.")
    unit, _ = resampling_units(job.encoded.text[plan.reads.token[in_order]])
    draws, n_units = resampled(nats, unit)
    best_of_draws = fine[::4][(draws @ refine[::4].T).argmin(1)]
    low, high = bootstrap_interval(best_of_draws, n_units)

    curve = pd.DataFrame({"temperature": grid, "cross_entropy": cross_entropy, "perplexity": exp(cross_entropy)})
    curve["calibration_error"] = [_error(_bins(column, right)) for column in confidence.T]
    before = _bins(confidence[:, grid == 1][:, 0], right)
    after = _bins(confidence @ refine[best], right)
    summary: dict[str, Any] = {
        "n_scored": n,
        "temperature": temperature,
        "ci_low": min(low, temperature),
        "ci_high": max(high, temperature),
        "perplexity_before": float(curve.perplexity[grid == 1].iloc[0]),
        "perplexity_after": float(exp(refine[best] @ cross_entropy)),
        "calibration_error_before": _error(before),
        "calibration_error_after": _error(after),
    }
    reliability = pd.concat({1.0: before, temperature: after}, names=["temperature"]).reset_index(0)
    summary["sentence"] = _sentence(summary, perplexity_name(job.settings))
    return TemperatureFit(temperature, curve, reliability.reset_index(drop=True), summary, job.settings)


def _grid(temperatures: Iterable[float]) -> tuple[Floats, Bools]:
    """All temperatures, and the evenly spaced ones. A spline through two that nearly coincide would swing wildly."""
    extra = list(temperatures) if isinstance(temperatures, Iterable) else [temperatures]
    if not all(isinstance(value, Real) and 1e-3 <= value <= 1e3 for value in extra):
        raise LogprobeError(f"temperatures must be numbers from 0.001 to 1,000, not {extra!r}.")
    first, last = 6 * np.log2([min([_GRID[0], *extra]), max([_GRID[-1], *extra])])
    even = 2 ** (np.arange(np.floor(first), np.ceil(last) + 1) / 6)
    grid = np.union1d(even, np.round(extra, 9))
    return grid, np.isin(grid, even)


def _bins(confidence: Floats, right: Bools) -> pd.DataFrame:
    tokens = pd.DataFrame({"confidence": np.exp(confidence).clip(max=1), "accuracy": right})
    groups = tokens.groupby((tokens.confidence * _BINS).astype(int).clip(upper=_BINS - 1))
    bins = groups.mean().assign(n_tokens=groups.size())
    bins[["ci_low", "ci_high"]] = list(map(wilson, groups.accuracy.sum(), bins.n_tokens))
    return bins


def _error(bins: pd.DataFrame) -> float:
    """The expected calibration error: how far, on average, confidence is from accuracy."""
    return float(np.average((bins.confidence - bins.accuracy).abs(), weights=bins.n_tokens))


def _sentence(summary: dict[str, Any], measure: str) -> str:
    low = summary["ci_low"]
    high = summary["ci_high"]
    verdict = "not clearly miscalibrated"
    if low > 1:
        verdict = "too confident"
    elif high < 1:
        verdict = "not confident enough"
    return (
        f"The model is {verdict} on this text: the best temperature is {summary['temperature']:.3f} (95% interval "
        f"{low:.3f} to {high:.3f}). It takes {measure} from {number(summary['perplexity_before'])} to "
        f"{number(summary['perplexity_after'])}, and calibration error from "
        f"{summary['calibration_error_before']:.1%} to {summary['calibration_error_after']:.1%}."
    )
