"""A run's words with their reading times, and the predictors of a regression at each lag."""

import string
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from logprobe.core.arrays import Bools, Floats, Ints, changes
from logprobe.core.errors import LogprobeError, optional_module, warn
from logprobe.core.options import whole_number
from logprobe.inputs.checks import Locate
from logprobe.io.columns import find_column
from logprobe.io.table import renumber_rows
from logprobe.results.effects import bits_of_texts, wordings
from logprobe.results.numbers import numbers_of
from logprobe.results.rows import our_column
from logprobe.results.runs import surprisal_of
from logprobe.results.scores import Scores

_MOST_LAGS = 20
_KEYS = ["text_id", "region"]


@dataclass(frozen=True)
class Observed:
    """The rows of a run that may have a time, and the words or regions that those rows are of.

    Attributes:
        rows: The user's columns and the scores.
        word: Each row's place in `words`, or -1 if it is empty.
        words: In reading order: `text_id`, `region`, `word`, `bits`, and `follows` if no word is missing before it.
        number: Each word's, from 0. The copies of a text have the same numbers.
    """

    rows: pd.DataFrame
    word: Ints
    words: pd.DataFrame
    number: Ints

    def numbers(self, name: str) -> Floats:
        return numbers_in_column(self.rows, name, place_in_table)

    def lagged(self, values: Floats, lags: int) -> Floats:
        """[rows, lags + 1] from a value for each word. NaN where the text has no word that far back."""
        stretch = np.cumsum(~self.words.follows.to_numpy())
        columns = [pd.Series(values).groupby(stretch).shift(lag) for lag in range(lags + 1)]
        with_empty = np.vstack([np.column_stack(columns), np.full(lags + 1, np.nan)])
        return with_empty[self.word]


def place_in_table(row: int) -> str:
    return f"row {row + 1:,} of the table"


def numbers_in_column(table: pd.DataFrame, name: str, place: Locate) -> Floats:
    return numbers_of(table[find_column(table.columns, name, "The table")], place)


def check_layout(roles: dict[str, Any] | None, lags: int) -> None:
    """`roles` are the settings of the input."""
    whole_number("lags", lags, 0, _MOST_LAGS)
    if roles is None:
        raise LogprobeError("These scores have no table, and so no times. Score what logprobe.read returns.")
    if len(roles["column"]) > 1 or roles["region_marker"]:
        raise LogprobeError(
            "A row has one time, and these rows hold several texts or regions. "
            "Give a table with a word or region in each row, and one text column."
        )
    if lags and not (roles["group"] or roles["order"] or roles["position"]):
        raise LogprobeError(
            "Each row was scored as a text by itself, so no word has another before it. Name the column that tells "
            "texts apart with group=COLUMN, or use lags=0 if each row is a word after its own context."
        )


def observed(scores: Scores) -> Observed:
    roles = scores.settings["input"]
    rows = scores.regions
    if rows is None:
        rows = renumber_rows(scores.rows)
        text = rows[our_column(rows, "text_id")].to_numpy()
        words = pd.DataFrame({"text_id": text, "region": 0, "word": scores.texts.text.array[text]})
        words["bits"] = bits_of_texts(scores)[text]
    else:
        words = _ours(rows, "text_id", "region", "region_text", surprisal_of(scores.settings).column)
        words.columns = ["text_id", "region", "word", "bits"]
    keys = words[_KEYS]
    if roles.get("copies"):
        rows = renumber_rows(scores.rows)
        keys = _ours(rows, *_KEYS)
    elif roles["position"]:  # a row's time is that of its critical word
        rows = rows[keys.region == 0]
        keys = keys[keys.region == 0]

    words = words.dropna(subset=_KEYS).assign(word=words.word.fillna("").str.strip()).sort_values(_KEYS)
    stretch = np.cumsum(_breaks(words))
    is_filled = (words.word != "").to_numpy()
    words = words[is_filled].assign(follows=~changes(stretch[is_filled])).reset_index(drop=True)
    place = pd.MultiIndex.from_frame(words[_KEYS]).get_indexer(pd.MultiIndex.from_frame(keys))
    in_text = words.groupby("text_id").cumcount().to_numpy()
    number = words.groupby([wordings(scores)[words.text_id], in_text], sort=False).ngroup().to_numpy()
    return Observed(rows.reset_index(drop=True), place, words, number)


def _ours(table: pd.DataFrame, *names: str) -> pd.DataFrame:
    return pd.DataFrame({name: table[our_column(table, name)] for name in names})


def _breaks(words: pd.DataFrame) -> Bools:
    """Where a text begins, or goes on after a gap. Positions that don't mostly count by ones show no gaps."""
    begins = changes(words.text_id.to_numpy())
    step = words.region.astype(float).diff().to_numpy()
    counts_by_ones = 2 * (step[~begins] == 1).sum() > (~begins).sum()
    return begins | (counts_by_ones & (step > 1))


_SAMPLE = 2000  # words
_UNLISTED = 2.5  # the Zipf frequency of a word that a small list lacks. Those lists end at 3.
_CLEARLY_BETTER = 0.3  # in mean Zipf frequency
_LEAST_LISTED = 0.4  # a share of running words
_PUNCTUATION = string.punctuation + "“”„‘’«»…—–，。、；：！？「」¿¡।،"


def zipf_frequencies(words: pd.Series, language: str | None) -> tuple[Floats, str]:
    """Each word's log10 of occurrences in a billion words, and the language whose list was used."""
    wordfreq = _wordfreq()
    language = _language_for(words, language)
    try:
        zipf = {word: wordfreq.zipf_frequency(word, language) for word in words.unique()}
    except ModuleNotFoundError as error:
        raise LogprobeError(
            f"Frequencies in {language!r} need {error.name}. Run: pip install 'wordfreq[cjk]'"
        ) from error
    return words.map(zipf).to_numpy(float), language


def are_counts(frequencies: Floats) -> bool:
    """Whether they are counts, or shares such as those in a million, which span far more than any logarithms do."""
    known = frequencies[~np.isnan(frequencies)]
    positive = np.unique(known[known > 0])
    if len(positive) < 2 or known.min() < 0:
        return False
    return bool(positive[-1] > 40 or positive[-1] > 20 * np.percentile(known[known > 0], 25))


def logarithms(counts: Floats) -> Floats:
    """A word that was never counted is taken to be half as common as the rarest that was."""
    return np.log10(np.maximum(counts, counts[counts > 0].min() / 2))


def known_language(asked: str | None) -> str:
    """wordfreq itself would take the nearest language that it has, such as English for Swahili."""
    languages = _languages()
    language = "en" if asked is None else str(asked).lower().replace("_", "-").partition("-")[0]
    if language not in languages:
        raise LogprobeError(
            f"wordfreq has no list for {asked!r}, only for {', '.join(languages)}. "
            "Choose one, or name a column of your own frequencies with frequency=COLUMN."
        )
    return language


def _wordfreq() -> Any:
    return optional_module("wordfreq", "studies", "A word's frequency")


def _languages() -> list[str]:
    return sorted(_wordfreq().available_languages("small"))


def _language_for(words: pd.Series, asked: str | None) -> str:
    language = known_language(asked)
    sample = words.iloc[:: len(words) // _SAMPLE + 1].str.lower().str.split().explode().str.strip(_PUNCTUATION)
    sample = sample[sample.str.contains(r"[^\d\s]", na=False)].tolist() or [""]
    listed = pd.DataFrame({each: _listed(sample, each) for each in _languages()})
    fit = listed.fillna(_UNLISTED).mean()
    best = str(fit.idxmax())
    if fit[best] < fit[language] + _CLEARLY_BETTER:
        best = language
    if asked is None and best != language:
        warn(
            f"The words fit wordfreq's list for {best!r} better than the English one, so that gives their frequencies. "
            f"Confirm it with language={best}, or name another."
        )
        language = best
    elif best != language:
        warn(
            f"The words fit wordfreq's list for {best!r} better than that for {language!r}, which was used. Wrong "
            f"frequencies make surprisal look better than it is. Try language={best}."
        )
    if asked is None and (share := listed[language].notna().mean()) < _LEAST_LISTED:
        raise LogprobeError(
            f"Only {share:.0%} of the words are common in {language!r}, and no list of wordfreq's fits better. If that "
            f"is their language, give language={language}. Else name a column of frequencies with frequency=COLUMN."
        )
    return language


def _listed(words: list[str], language: str) -> Floats:
    """Zipf frequencies by plain look-up, which needs no language's tokenizer. NaN for a rare word."""
    shares = _wordfreq().get_frequency_dict(language, "small")
    return 9 + np.log10([shares.get(word, np.nan) for word in words])
