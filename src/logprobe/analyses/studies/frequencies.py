"""How common each word is, by wordfreq, and whether its list is for the text's language."""

import string
from typing import Any

import numpy as np
import pandas as pd

from logprobe.core.arrays import Floats
from logprobe.core.errors import LogprobeError, optional_module, warn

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
