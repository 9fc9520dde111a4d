"""`logprobe.fit_reading_times`: how much longer people take over a word that surprises the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from logprobe.analyses.studies.predictors import (
    Observed,
    are_counts,
    check_layout,
    logarithms,
    numbers_in_column,
    observed,
    place_in_table,
    zipf_frequencies,
)
from logprobe.core.arrays import Bools, Floats, Ints
from logprobe.core.errors import LogprobeError, warn
from logprobe.core.statistics import resampling_units
from logprobe.core.wording import plural
from logprobe.inputs.checks import are_centred, check_times
from logprobe.results.base import AnyPath
from logprobe.results.display.drawing import save_figure
from logprobe.results.methods import describe_methods, with_references
from logprobe.results.rows import attach_columns
from logprobe.results.runs import is_pseudo, require_whole, run_names, stacked, surprisal_of
from logprobe.results.scores import Scores

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHORTEST_MS = 20  # times that are all below this are in seconds, or are logarithms


@dataclass(frozen=True, eq=False, repr=False)
class ReadingTimes:
    """What `logprobe.fit_reading_times` returns. Slopes are in the unit of the times, a bit. Intervals are at 95%.

    Attributes:
        table: A row for each model: `slope`, `spillover` (the sum of the later lags' slopes), `delta_loglik` (the
            held-out gain, in nats a row) and `versus_first` (that gain less the first model's), each with `_low` and
            `_high`; and `n_words` and `n_rows`.
        slopes: A row for each model and lag.
        rows: Your rows once for each model, with the predictors at each lag, for a mixed model. `used` marks those
            that were fitted.
        summary: The `times`, `lags`, and `language` or `frequency`; the rows with no time, a time of zero, or without
            a lag; and what the intervals were taken over.
    """

    table: pd.DataFrame
    slopes: pd.DataFrame
    rows: pd.DataFrame
    summary: dict[str, Any]
    _of_scores: list[str]  # each run's methods

    def methods(self) -> str:
        """Paragraphs for a paper's methods, on the scores and on the regression, and what to cite."""
        return with_references("\n\n".join([*self._of_scores, _method(self.summary, self.table)]))

    def plot(self, path: AnyPath | None = None) -> "Figure":
        """The slope at each lag, and each model's held-out gain. `path` may end in png, svg or pdf."""
        from logprobe.analyses.studies import plots  # matplotlib takes a second to import

        return save_figure(plots.slopes_and_gains(self.slopes, self.table, self.summary["unit"]), path)

    def __repr__(self) -> str:
        shown = self.table[["model", "n_words", "slope", "slope_low", "slope_high", "spillover", "delta_loglik"]]
        return f"ReadingTimes\n{shown.to_string(index=False)}"


def fit_reading_times(
    scores: Scores | Sequence[Scores],
    *,
    times: str,
    lags: int = 3,
    language: str | None = None,
    frequency: str | None = None,
    keep_zeros: bool = False,
    as_typed: bool = False,
) -> ReadingTimes:
    """Regress reading times on surprisal, beyond length and frequency, by least squares.

    The baseline is length × Zipf frequency, of the word and of the `lags` words before it. The full model adds their
    surprisal in bits, corrected for the word's end if the run has that. Words that lack a lag are dropped.

    Args:
        scores: Of a table with a word or region in each row, which may have a row for each reader. Several runs of
            one table are fitted on the same rows, and compared with the first.
        times: The column of reading times, in milliseconds. Rows without a time still count as the words before others.
        lags: How many earlier words may spill over.
        language: Whose frequencies to take from wordfreq, such as "de". By default English, unless the words clearly
            fit another list better.
        frequency: A column of your own frequencies, in place of wordfreq's. Counts are put on a logarithmic scale.
        keep_zeros: Fit a time of 0 as it is. By default it marks a skipped word, and is left out.
        as_typed: Fit a time such as -1, which is otherwise refused as a code, and take frequencies as they are.
    """
    runs = _checked_runs(scores, lags)
    as_typed = as_typed or runs[0].settings["input"].get("as_typed", False)
    typed = numbers_in_column(runs[0].rows, times, place_in_table)  # in the user's order, so that a row can be named
    if not as_typed:
        check_times(typed, times, place_in_table)
    if frequency is not None:
        numbers_in_column(runs[0].rows, frequency, place_in_table)
    each = [observed(run) for run in runs]
    first = each[0]
    if not all(first.words.word.equals(other.words.word) and np.array_equal(first.word, other.word) for other in each):
        raise LogprobeError("The runs are not of the same rows. Score the same table, read alike, with each model.")
    measured = first.numbers(times)
    zipf, language = _frequencies(first, language, frequency)
    has_counts = frequency is not None and not as_typed and are_counts(zipf)
    zipf = first.lagged(logarithms(zipf) if has_counts else zipf, lags)
    length = first.lagged(first.words.word.str.len().to_numpy(float), lags)
    surprisals = [own.lagged(own.words.bits.to_numpy(), lags) for own in each]

    is_complete = np.isfinite(np.hstack([zipf, *surprisals])).all(axis=1)
    is_skipped = _skipped(measured, times, keep_zeros)
    is_timed = ~np.isnan(measured) & ~is_skipped
    used = is_timed & is_complete
    _check_enough(first, used, measured, times, lags)
    fold, unit, errors_over = _folds_and_units(first, used)

    baseline = _baseline(length[used], zipf[used])
    names = run_names([run.settings for run in runs])
    table, slopes = _fitted(names, baseline, [own[used] for own in surprisals], measured[used], fold, unit)
    n_words = len(np.unique(first.number[first.word[used]]))
    table.insert(1, "n_rows", used.sum())
    table.insert(1, "n_words", n_words)
    summary = {
        "times": times,
        "unit": "ms" if np.abs(measured[used]).max() >= _SHORTEST_MS else f"units of {times}",
        "lags": lags,
        "language": language,
        "frequency": frequency and (f"log10 of {frequency}" if has_counts else frequency),
        "n_rows": len(measured),
        "n_without_time": int(np.isnan(measured).sum()),
        "n_zero": int(is_skipped.sum()),
        "n_without_lag": int((is_timed & ~is_complete).sum()),
        "errors_over": f"{len(np.unique(unit))} {errors_over}",
    }
    exported = [
        _exported(own.rows, {"length": length, "zipf": zipf, "surprisal": surprisal}, used)
        for own, surprisal in zip(each, surprisals, strict=True)
    ]
    of_scores = list(dict.fromkeys(map(describe_methods, runs)))
    return ReadingTimes(table, slopes, stacked(names, exported), summary, of_scores)


def _method(summary: dict[str, Any], table: pd.DataFrame) -> str:
    frequency = f"frequency ({summary['frequency']})"
    if summary["language"]:
        frequency = f"Zipf frequency (wordfreq's list for {summary['language']!r}; Speer, 2022)"
    places = "the word"
    if summary["lags"]:
        places += f" and the {plural(summary['lags'], 'word')} before it"
    sentences = [
        f"Reading times ({summary['times']}) were fitted by least squares, on {plural(table.n_rows[0], 'observation')} "
        f"of {plural(table.n_words[0], 'word')}.",
        f"The baseline had length in characters, {frequency} and their product, for {places}.",
        "The full model added the surprisal of the same words.",
    ]
    if summary["n_zero"]:
        sentences.append("Times of zero were left out as skipped words.")
    if summary["n_without_lag"]:
        sentences.append("Words that lacked one of the predictors were left out.")
    sentences += [
        f"The gain is the mean difference in held-out Gaussian log-likelihood, over {N_FOLDS} folds that keep a "
        "word's observations together.",
        f"95% intervals are from a jackknife over {summary['errors_over']}.",
    ]
    return " ".join(sentences)


def _checked_runs(scores: Any, lags: int) -> list[Scores]:
    runs = list(scores) if isinstance(scores, list | tuple) else [scores]
    if not runs or not all(isinstance(run, Scores) for run in runs):
        raise LogprobeError("Give what logprobe.score or logprobe.open returns, or a list of such runs.")
    for run in runs:
        check_layout(run.settings.get("input"), lags)
        require_whole(run.settings, "A regression")
        if is_pseudo(run.settings):
            warn(f"{run.settings['model']} is masked: it saw the words after each word, as no reader has yet.")
    if len({run.settings["word_boundary"] for run in runs}) > 1:
        measures = ", ".join(surprisal_of(run.settings).name for run in runs)
        warn(f"The runs differ in word_boundary ({measures}). Score them alike, unless that is what you are comparing.")
    return runs


def _frequencies(data: Observed, language: str | None, column: str | None) -> tuple[Floats, str | None]:
    if column is None:
        return zipf_frequencies(data.words.word, language)
    if language is not None:
        raise LogprobeError("Frequencies come from a language or from a column. Give one of the two.")
    of_words = pd.Series(data.numbers(column)).groupby(data.word).mean()
    return of_words.reindex(data.words.index).to_numpy(), None


def _skipped(measured: Floats, name: str, keep_zeros: bool) -> Bools:
    """Among times that are centred or are residuals, and so often negative, a zero is a time like any other."""
    is_skipped = (measured == 0) & (not keep_zeros and not are_centred(measured))
    if is_skipped.any():
        warn(
            f"{name!r} is 0 in {plural(int(is_skipped.sum()), 'row')}, which are left out as skipped words. "
            "To fit them as they are, use keep_zeros=True."
        )
    return is_skipped


def _check_enough(data: Observed, used: Bools, measured: Floats, name: str, lags: int) -> None:
    n_words = len(np.unique(data.number[data.word[used]]))
    least = max(2 * N_FOLDS, 2 * (1 + 4 * (lags + 1)))  # two words for each coefficient
    if n_words < least:
        raise LogprobeError(
            f"Only {plural(n_words, 'word')} have a time in {name!r} and {plural(lags, 'scored word')} before them, "
            f"and the fit needs {least}. Give more text, or use fewer lags."
        )
    if np.ptp(measured[used]) == 0:
        raise LogprobeError(f"{name!r} is the same in every row. Name the column of reading times.")


def _folds_and_units(data: Observed, used: Bools) -> tuple[Ints, Ints, str]:
    """For each row that is used. All rows of a word have one fold, and one unit for the intervals."""
    word = data.word[used]
    _, first, number = np.unique(data.number[word], return_index=True, return_inverse=True)
    first_text = data.words.text_id.groupby(data.number).transform("min").to_numpy()
    unit, errors_over = resampling_units(first_text[word[first]])
    return number % N_FOLDS, unit[number], errors_over


def _baseline(length: Floats, zipf: Floats) -> Floats:
    """Standardised, which changes no fitted value and keeps the equations well conditioned."""

    def standard(columns: Floats) -> Floats:
        spread = columns.std(axis=0)
        return (columns - columns.mean(axis=0)) / np.where(spread > 1e-9, spread, 1)

    length = standard(length)
    zipf = standard(zipf)
    return np.column_stack([np.ones(len(length)), length, zipf, length * zipf])


def _fitted(
    names: list[str], baseline: Floats, surprisals: list[Floats], times: Floats, fold: Ints, unit: Ints
) -> tuple[pd.DataFrame, pd.DataFrame]:
    n_slopes = surprisals[0].shape[1]
    contrasts = np.eye(baseline.shape[1] + n_slopes)[:, -n_slopes:]
    contrasts = np.column_stack([contrasts, contrasts[:, 1:].sum(axis=1)])  # the last is the spillover
    without = held_out_loglik(baseline, times, fold)
    gains: list[Floats] = []
    rows = []
    slopes = []
    for name, surprisal in zip(names, surprisals, strict=True):
        if np.ptp(surprisal[:, 0]) < 1e-6:
            raise LogprobeError(f"{name} gives every word the same surprisal, so it has no slope. Use another model.")
        design = np.hstack([baseline, surprisal - surprisal.mean(axis=0)])
        slope, margin = estimates(design, times, unit, contrasts)
        gains.append(held_out_loglik(design, times, fold) - without)
        row = {"model": name} | _with_interval("slope", slope[0], margin[0])
        row |= _with_interval("spillover", slope[-1] if n_slopes > 1 else np.nan, margin[-1])
        row |= _with_interval("delta_loglik", *mean_and_margin(gains[-1], unit))
        if len(names) > 1:
            row |= _with_interval("versus_first", *mean_and_margin(gains[-1] - gains[0], unit))
        rows.append(row)
        slopes += [{"model": name, "lag": i} | _with_interval("slope", slope[i], margin[i]) for i in range(n_slopes)]
    return pd.DataFrame(rows), pd.DataFrame(slopes)


def _with_interval(name: str, value: float, margin: float) -> dict[str, Any]:
    return {name: value, f"{name}_low": value - margin, f"{name}_high": value + margin}


def _exported(rows: pd.DataFrame, predictors: dict[str, Floats], used: Bools) -> pd.DataFrame:
    ours: dict[str, Any] = {}
    for name, values in predictors.items():
        ours |= {f"{name}_lag{lag}" if lag else name: column for lag, column in enumerate(values.T)}
    return attach_columns(rows, ours | {"used": used})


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
