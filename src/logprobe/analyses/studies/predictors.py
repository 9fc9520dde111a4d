"""The words of a run that have reading times, and their predictors: surprisal, length and frequency at each lag."""

import string
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from logprobe.analyses.options import RegressionOptions, conflict
from logprobe.core.arrays import Bools, Floats, Ints, changes
from logprobe.core.errors import LogprobeError, Place, optional_module, warn
from logprobe.inputs.checks import check_times
from logprobe.io.columns import find_column
from logprobe.io.numbers import parse_numbers
from logprobe.io.table import renumber_rows
from logprobe.results.effects import bits_of_texts, wordings
from logprobe.results.rows import our_column
from logprobe.results.runs import surprisal_of
from logprobe.results.scores import Scores
from logprobe.results.settings import InputSettings

_KEYS = ["text_id", "region"]
_SAMPLE = 2000  # words
_UNLISTED = 2.5  # the Zipf frequency of a word that a small list lacks. Those lists end at 3.
_CLEARLY_BETTER = 0.3  # in mean Zipf frequency
_LEAST_LISTED = 0.4  # a share of running words
_PUNCTUATION = string.punctuation + "“”„‘’«»…—–，。、；：！？「」¿¡।،"


def place_in_table(row: int) -> Place:
    return Place("row", row + 1, "the table")


def check_layout(roles: InputSettings | None, lags: int) -> None:
    """Refuse a table whose rows are not words or regions with the words before them."""
    if roles is None:
        wording = "These scores have no table, and so no times. Score what logprobe.read returns."
        raise LogprobeError(wording, kind="no table")
    if len(roles.column) > 1 or roles.region_marker:
        wording = (
            "A row has one time, and these rows hold several texts or regions. "
            "Give a table with a word or region in each row, and one text column."
        )
        raise conflict(wording, "region_marker" if roles.region_marker else "column")
    if lags and not (roles.group or roles.order or roles.position):
        wording = (
            "Each row was scored as a text by itself, so no word has another before it. Name the column that tells "
            "texts apart with group=COLUMN, or use lags=0 if each row is a word after its own context."
        )
        raise conflict(wording, "lags")


def check_columns(
    table: pd.DataFrame, place: Callable[[int], Place], options: RegressionOptions, as_typed: bool
) -> None:
    """Refuse times and frequencies that are no numbers, codes for missing times, and a language without a list."""
    times = read_numbers(table, options.times, place)
    if not as_typed:
        check_times(times, options.times, place)
    if options.frequency is None:
        _known_language(options.language)
    else:
        read_numbers(table, options.frequency, place)


def read_numbers(table: pd.DataFrame, name: Any, place: Callable[[int], Place] = place_in_table) -> Floats:
    return parse_numbers(table[find_column(table.columns, name, "The table")], place)


@dataclass(frozen=True)
class TimedWords:
    """The rows of a run that may have a time, and the words or regions that those rows are of.

    Attributes:
        rows: The user's columns and the scores.
        word: Each row's index in `words`, or -1 if it is empty.
        words: In reading order: `text_id`, `region`, `word`, `bits`, and `follows` if no word is missing before it.
        number: Each word's number, from 0. The copies of a text have the same numbers.
    """

    rows: pd.DataFrame
    word: Ints
    words: pd.DataFrame
    number: Ints

    @classmethod
    def of(cls, scores: Scores) -> "TimedWords":
        roles = InputSettings.of(scores.settings["input"])
        rows = scores.regions
        if rows is None:
            rows = renumber_rows(scores.rows)
            text = rows[our_column(rows, "text_id")].to_numpy()
            words = pd.DataFrame({"text_id": text, "region": 0, "word": scores.texts.text.array[text]})
            words["bits"] = bits_of_texts(scores)[text]
        else:
            words = _our_columns(rows, "text_id", "region", "region_text", surprisal_of(scores.settings).column)
            words.columns = ["text_id", "region", "word", "bits"]
        keys = words[_KEYS]
        if roles.copies:
            rows = renumber_rows(scores.rows)
            keys = _our_columns(rows, *_KEYS)
        elif roles.position:  # a row's time is that of its critical word
            rows = rows[keys.region == 0]
            keys = keys[keys.region == 0]

        words = words.dropna(subset=_KEYS).assign(word=words.word.fillna("").str.strip()).sort_values(_KEYS)
        stretch = np.cumsum(_breaks(words))
        is_filled = (words.word != "").to_numpy()
        words = words[is_filled].assign(follows=~changes(stretch[is_filled])).reset_index(drop=True)
        index = pd.MultiIndex.from_frame(words[_KEYS]).get_indexer(pd.MultiIndex.from_frame(keys))
        in_text = words.groupby("text_id").cumcount().to_numpy()
        number = words.groupby([wordings(scores)[words.text_id], in_text], sort=False).ngroup().to_numpy()
        return cls(rows.reset_index(drop=True), index, words, number)

    def has_same_rows(self, other: "TimedWords") -> bool:
        return self.words.word.equals(other.words.word) and np.array_equal(self.word, other.word)

    def at_lags(self, values: Any, lags: int) -> Floats:
        """Spread a value for each word into [rows, lags + 1]. It is NaN where the text has no word that far back."""
        stretch = np.cumsum(~self.words.follows.to_numpy())
        columns = [pd.Series(values, dtype=float).groupby(stretch).shift(lag) for lag in range(lags + 1)]
        return np.vstack([np.column_stack(columns), np.full(lags + 1, np.nan)])[self.word]


def _our_columns(table: pd.DataFrame, *names: str) -> pd.DataFrame:
    return pd.DataFrame({name: table[our_column(table, name)] for name in names})


def _breaks(words: pd.DataFrame) -> Bools:
    """Flag where a text begins, or goes on after a gap. Positions that don't mostly count by ones show no gaps."""
    begins = changes(words.text_id.to_numpy())
    step = words.region.astype(float).diff().to_numpy()
    counts_by_ones = 2 * (step[~begins] == 1).sum() > (~begins).sum()
    return begins | (counts_by_ones & (step > 1))


def log_frequencies(data: TimedWords, options: RegressionOptions, as_typed: bool) -> tuple[Floats, dict[str, Any]]:
    """Return each word's frequency on a logarithmic scale, and what the summary says of where that came from."""
    if options.frequency is None:
        language = _choose_language(data.words.word, options.language)
        return _zipf_frequencies(data.words.word, language), {"language": language, "frequency": None}
    of_rows = pd.Series(read_numbers(data.rows, options.frequency))
    values = of_rows.groupby(data.word).mean().reindex(data.words.index).to_numpy()
    if as_typed or not _are_counts(values):
        return values, {"language": None, "frequency": options.frequency}
    floor = values[values > 0].min() / 2  # for a word that was never counted
    return np.log10(np.maximum(values, floor)), {"language": None, "frequency": f"log10 of {options.frequency}"}


def _are_counts(frequencies: Floats) -> bool:
    """Tell whether frequencies are counts or shares, which span far more than any logarithms do."""
    positive = frequencies[frequencies > 0]
    if len(np.unique(positive)) < 2 or (frequencies < 0).any():
        return False
    return bool(positive.max() > 40 or positive.max() > 20 * np.percentile(positive, 25))


def _zipf_frequencies(words: pd.Series, language: str) -> Floats:
    """Return each word's log10 of occurrences in a billion words."""
    zipf_frequency = _wordfreq().zipf_frequency
    try:
        return words.map({word: zipf_frequency(word, language) for word in words.unique()}).to_numpy(float)
    except ModuleNotFoundError as error:
        wording = f"Frequencies in {language!r} need {error.name}. Run: pip install 'wordfreq[cjk]'"
        raise LogprobeError(wording, kind="missing library") from error


def _wordfreq() -> Any:
    return optional_module("wordfreq", "studies", "A word's frequency")


def _known_language(asked: str | None) -> str:
    """Return wordfreq's code for a language. It would itself take the nearest that it has: English for Swahili."""
    language = "en" if asked is None else asked.lower().replace("_", "-").partition("-")[0]
    if language not in (known := sorted(_wordfreq().available_languages("small"))):
        wording = (
            "wordfreq has no list for {asked!r}, only for {known}. "
            "Choose one, or name a column of your own frequencies with frequency=COLUMN."
        )
        raise LogprobeError(wording, kind="bad value", option="language", asked=asked, known=", ".join(known))
    return language


def _choose_language(words: pd.Series, asked: str | None) -> str:
    """Return the language whose list to use, and warn if the words fit another one clearly better."""
    language = _known_language(asked)
    sample = words.iloc[:: len(words) // _SAMPLE + 1].str.lower().str.split().explode().str.strip(_PUNCTUATION)
    sample = sample[sample.str.contains(r"[^\d\s]", na=False)].tolist() or [""]
    # A plain look-up needs no language's tokenizer. A rare word gets NaN.
    wordfreq = _wordfreq()
    lists = {each: wordfreq.get_frequency_dict(each, "small") for each in sorted(wordfreq.available_languages("small"))}
    listed = 9 + np.log10(pd.DataFrame({each: map(shares.get, sample) for each, shares in lists.items()}, dtype=float))
    fit = listed.fillna(_UNLISTED).mean()
    if fit[best := str(fit.idxmax())] >= fit[language] + _CLEARLY_BETTER:
        if asked is None:
            language = best
            advice = (
                f"the English one, so that gives their frequencies. Confirm it with language={best}, or name another."
            )
        else:
            advice = (
                f"that for {language!r}, which was used. "
                f"Wrong frequencies make surprisal look better than it is. Try language={best}."
            )
        warn(f"The words fit wordfreq's list for {best!r} better than {advice}", kind="language", option="language")
    if asked is None and (share := listed[language].notna().mean()) < _LEAST_LISTED:
        wording = (
            f"Only {share:.0%} of the words are common in {language!r}, and no list of wordfreq's fits better. If that "
            f"is their language, give language={language}. Else name a column of frequencies with frequency=COLUMN."
        )
        raise LogprobeError(wording, kind="language", option="language")
    return language
