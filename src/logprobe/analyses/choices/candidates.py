"""The words to weigh after each text: the same for all, each text's own, or people's completions in cloze norms."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from logprobe.core.errors import LogprobeError, check_unicode, warn
from logprobe.core.wording import plural
from logprobe.inputs.arrangement import Arrangement
from logprobe.inputs.cells import NotText, text_of
from logprobe.inputs.checks import check_candidates
from logprobe.inputs.passages import Passages, as_strings
from logprobe.io.columns import Names, as_names, find_column, folded
from logprobe.results.numbers import numbers_of

_ANSWER = re.compile(r"(?:answer|response|completion) ?(\d+)")
_SHARE = re.compile(r"(?:percent|proportion|share|cloze|prob)\D*(\d+)")
_NO_WORD = r"(?i)no response|.*\*\*.*"  # the second is a word that the norms' authors have starred out


def candidates_of(passages: Passages, given: Any, column: Names, norms: bool) -> tuple[pd.DataFrame | None, list[Any]]:
    """Rows of `text_id` and `token`, perhaps with `column` or `share`; and the user's columns that they replace."""
    if (given is not None) + bool(column) + norms > 1:
        raise LogprobeError(
            "Give the words to weigh in one way: as candidates, by candidate_column, or with norms=True."
        )
    source = passages.source
    used: list[Any] = []
    if given is not None:
        found = _given(passages, given)
    elif not column and not norms:
        return None, used
    elif source is None or not source.has_own_rows:
        raise LogprobeError("To take candidates from columns, read a table with a text in each row.")
    elif norms:
        found, used = _from_norms(source)
    else:
        used = [find_column(source.table.frame.columns, name, source.table.name) for name in as_names(column)]
        found = pd.concat([_in_column(source, name).assign(column=str(name)) for name in used])
    if found.empty:
        raise LogprobeError("There is no candidate. Give words or phrases.")
    check_unicode(found.token, "candidate")
    return found.sort_values("text_id", kind="stable").reset_index(drop=True), used


def _given(passages: Passages, given: Any) -> pd.DataFrame:
    entries = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes | dict | set) else given
    if isinstance(entries, list) and any(isinstance(each, list | tuple | np.ndarray) for each in entries):
        if len(entries) != passages.n_texts:
            raise LogprobeError(
                f"There are {plural(passages.n_texts, 'text')} but {plural(len(entries), 'list')} of candidates. "
                "Give one list for each text, or one list of words for all."
            )
        lists = [as_strings(own, f"candidates[{i}]") for i, own in enumerate(entries)]
    else:
        lists = [as_strings(entries, "candidates")] * passages.n_texts
        if passages.source is not None and not passages.as_typed:
            check_candidates(*passages.source.given, as_strings(entries, "candidates"))
    words = [word for own in lists for word in own]
    if not words or not all(map(str.strip, words)):
        raise LogprobeError("A candidate is empty. Give words or phrases.")
    check_unicode(words, "candidate")
    return pd.DataFrame({"text_id": np.repeat(np.arange(len(lists)), list(map(len, lists))), "token": words})


def _in_column(source: Arrangement, name: Any) -> pd.DataFrame:
    """A cell holds a candidate, a list of them, or nothing."""
    cells = source.table.frame[name].iloc[source.row].reset_index(drop=True).explode().dropna()
    words = []
    for text, cell in cells.items():
        try:
            words.append(text_of(cell).strip())
        except NotText as error:
            raise LogprobeError(f"{source.table.place(source.row[text])}: {name!r} {error}. Correct it.") from None
    found = pd.DataFrame({"text_id": cells.index.to_numpy(np.int64), "token": pd.array(words, "str")})
    return found[found.token != ""]


def _from_norms(source: Arrangement) -> tuple[pd.DataFrame, list[Any]]:
    frame = source.table.frame
    answers = _numbered(frame.columns, _ANSWER)
    shares = _numbered(frame.columns, _SHARE)
    if not answers or answers.keys() != shares.keys():
        raise LogprobeError(
            f"{source.table.name} has no pairs of columns such as Answer_1 and Percent_1 for each completion. If "
            "each completion has its own row, name its column with candidate_column, and the shares follow along."
        )
    parts = []
    for number, name in answers.items():
        own = _in_column(source, name)
        cells = frame[shares[number]].astype("str").str.removesuffix("%")
        parts.append(own.assign(share=numbers_of(cells, source.table.place)[source.row[own.text_id]]))
    found = pd.concat(parts)
    if found.share.max() > 1:  # true percentages
        found["share"] /= 100
    if (is_no_word := found.token.str.fullmatch(_NO_WORD)).any():
        warn(
            f"Entries such as {found.token[is_no_word].iloc[0]!r} are no words, so {is_no_word.sum():,} are left out. "
            "The other shares stay as published."
        )
    merged = found[~is_no_word].groupby(["text_id", "token"], sort=False).share.sum(min_count=1)
    return merged.reset_index(), [*answers.values(), *shares.values()]


def _numbered(columns: Iterable[Any], pattern: re.Pattern[str]) -> dict[int, Any]:
    return {int(found[1]): name for name in columns if (found := pattern.fullmatch(folded(name)))}
