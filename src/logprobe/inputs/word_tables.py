"""The positions in a table of words, and the patterns by which its rows make texts."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from logprobe.core.arrays import Bools, Floats, Ints, changes
from logprobe.inputs import names
from logprobe.inputs.grouping import text_of_each_row
from logprobe.inputs.roles import Roles
from logprobe.io.table import Table

_LONGEST_RUN = 5


def position_column(table: Table, roles: Roles) -> Any:
    """Return the column that plainly numbers the words of each group, or None."""
    if not roles.group or not names.called(names.POSITION, table.frame.columns):
        return None
    text = text_of_each_row(table, roles)
    for name, numbers in position_columns(table, roles, np.arange(len(text))):
        steps = steps_within(text, numbers)
        # An id may be a word's number in a vocabulary, and pos the number of its part of speech.
        if len(steps) and (steps > 0).all() and (counts_by_ones(steps) or names.is_called(names.SURE_POSITION, name)):
            return name
    return None


def position_columns(table: Table, roles: Roles, rows: Ints) -> Iterator[tuple[Any, Floats]]:
    """Yield those whose names say that they number a text's words, with their values in `rows`."""
    for name in names.called(names.POSITION, table.frame.columns):
        if name not in (*roles.column, *roles.group):
            numbers = pd.to_numeric(table.frame[name].iloc[rows].astype(str), errors="coerce").to_numpy(float)
            if len(numbers) and np.isfinite(numbers).mean() > 0.9:
                yield name, numbers


def steps_within(text: Ints, numbers: Floats) -> Floats:
    """Return the steps from each number to the next higher one of the same text. A number that recurs gives 0."""
    order = np.lexsort((numbers, text))
    steps = np.diff(numbers[order])[~changes(text[order])[1:]]
    return steps[~np.isnan(steps)]


def counts_by_ones(steps: Floats) -> bool:
    """Times and steps of ten don't, and so they have no gaps."""
    return bool(len(steps) and (steps % 1 == 0).all() and (steps == 1).mean() >= 0.5)


def missing_before(is_first: Bools, numbers: Floats) -> Floats:
    """Return how many positions are lacking before each word. `is_first` marks where counting may begin anew."""
    steps = np.diff(numbers, prepend=np.nan)
    if not counts_by_ones(steps[~is_first & ~np.isnan(steps)]):
        return np.zeros(len(numbers))
    n_missing = np.where(is_first, 0, np.nan_to_num(steps, nan=1) - 1)
    starts = numbers[is_first]
    if (starts == 2).all():
        n_missing[is_first] = 1
    elif (starts == np.nanmin(starts)).mean() >= 0.5 and np.nanmin(starts) <= 1:
        is_late = is_first & (steps != 1)
        if not (starts[1:] > np.roll(numbers, 1)[is_first][1:]).all():  # else the numbers run on from text to text
            n_missing[is_late] = np.nan_to_num(numbers[is_late] - np.nanmin(starts))
    return n_missing


def repeated_shares(text: Ints, words: Ints) -> Floats:
    """Return the share of each text that repeats it: word by word, or in runs. `words` are their codes."""
    n_words = np.bincount(text)
    length = np.clip(n_words // 3, 2, _LONGEST_RUN)[text]  # a short text has short runs
    run = pd.DataFrame({"text": text})
    for back in range(_LONGEST_RUN):
        run[f"{back} back"] = np.where(back < length, np.roll(words, back), -1)
    place = np.arange(len(text)) - np.searchsorted(text, text)
    ends = np.flatnonzero(place >= length - 1)
    ends = ends[run.iloc[ends].duplicated().to_numpy()]
    in_run = np.zeros(len(text), bool)
    for back in range(_LONGEST_RUN):
        in_run[ends[back < length[ends]] - back] = True
    n_repeated = np.maximum(np.bincount(text, ~changes(text, words)), np.bincount(text, in_run))
    return np.where(n_words >= 4, n_repeated / np.maximum(n_words, 1), 0)
