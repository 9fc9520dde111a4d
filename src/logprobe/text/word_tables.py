"""Signs that the rows of a table of words don't make the texts that the user meant."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from logprobe.files.columns import folded
from logprobe.files.table import Table
from logprobe.ragged import Floats, Ints, changes, owners
from logprobe.text.grouping import Grouping
from logprobe.text.roles import Roles
from logprobe.text.words import UNSPACED

_POSITION_NAME = re.compile(
    r"zone|region|position|(word|token|region|ia|w)[ .]?(id|n|no|nr|num|number|index|idx|order|pos|position)|pos"
)
_SENTENCE_END = re.compile(r"[.!?。！？][\"'”’)]*\Z")
_SAMPLE_ROWS = 2000
_REPEATED_SHARE = 0.4  # of a text that two people read, half is a repeat, less what they skipped
_LONGEST_RUN = 5


def doubts_about_rows(table: Table, roles: Roles, grouping: Grouping, cells: list[list[str]]) -> list[str]:
    """At most one note, since each of these slips shows the signs of the next."""
    if table.plain or (table.presets is not None and table.presets.group):
        return []
    if not roles.grouped:
        doubt = _ungrouped(table, roles, cells[0])
    elif roles.orders:
        doubt = _repeating(table, roles, grouping, cells[0]) or _with_gaps(table, roles, grouping)
    else:
        doubt = _repeating(table, roles, grouping, cells[0]) or _out_of_order(table, roles, grouping)
    return [doubt] if doubt else []


def _ungrouped(table: Table, roles: Roles, cells: list[str]) -> str | None:
    """A list of isolated words is no slip. Running text has sentence ends, or positions that begin again."""
    has_more = roles.context_column or roles.context_template or roles.region_marker or roles.position
    words = [cell.strip() for cell in cells[:_SAMPLE_ROWS] if cell.strip()]
    if has_more or len(roles.column) > 1 or len(words) < 3:
        return None
    n_ends = sum(1 for word in words if _SENTENCE_END.search(word))
    if n_ends > len(words) / 2:
        return None
    are_words = sum(map(_is_one_word, words)) >= 0.9 * len(words)
    has_sentences = n_ends >= len(words) / 60
    top = np.arange(min(len(cells), _SAMPLE_ROWS))
    counts_again = any(_counts_again(numbers) for _, numbers in _position_columns(table, roles, top))
    if not (counts_again or (are_words and has_sentences)):
        return None
    return (
        f"{roles.column[0]!r} of {table.name} seems to hold running text, a word or region in each row, but each is "
        "scored alone. To score it after the rows before it, name the columns that tell texts apart with group=, or "
        "for a single text its positions with order=."
    )


def _is_one_word(cell: str) -> bool:
    most = 6 if UNSPACED.search(cell) else 30
    return len(cell) <= most and " " not in cell


def _counts_again(numbers: Floats) -> bool:
    steps = np.diff(numbers)
    restarts = numbers[1:][steps < 0]
    return bool((steps == 1).mean() >= 0.5 and len(restarts) and (restarts <= 1).all())


def _position_columns(table: Table, roles: Roles, rows: Ints) -> Iterator[tuple[Any, Floats]]:
    """Those whose names say that they number a text's words, with their values in `rows`."""
    for name in table.frame.columns:
        if name not in (*roles.column, *roles.group) and _POSITION_NAME.fullmatch(folded(name)):
            numbers = pd.to_numeric(table.frame[name].iloc[rows].astype(str), errors="coerce").to_numpy(float)
            if np.isfinite(numbers).mean() > 0.9:
                yield name, numbers


def _out_of_order(table: Table, roles: Roles, grouping: Grouping) -> str | None:
    """A column that counts within each sentence of a text falls back too, but always to its start."""
    text = owners(np.diff(grouping.bounds))
    is_later = ~changes(text)
    if not is_later.any():
        return None
    found = None
    for name, numbers in _position_columns(table, roles, grouping.rows):
        steps = np.diff(numbers, prepend=np.nan)
        falls = np.flatnonzero(is_later & (steps < 0))
        is_distinct = not pd.DataFrame({"text": text, "number": numbers}).dropna().duplicated().any()
        if is_distinct and not len(falls):
            return None  # this one shows that the rows are in order
        if len(falls) and (is_distinct or (numbers[falls] > 1).any()):
            found = found or (name, falls[0])
    if found is None:
        return None
    name, fall = found
    return (
        f"{table.place(grouping.rows[fall])}: {name!r} is less than in the text's row before, but rows are joined as "
        f"they stand. If it numbers the words, name it with order=."
    )


def _repeating(table: Table, roles: Roles, grouping: Grouping, cells: list[str]) -> str | None:
    """Readers' rows follow one another text by text, or word by word."""
    words = pd.Series(cells, dtype="str").str.strip().iloc[grouping.rows]
    is_filled = (words != "").to_numpy()
    codes = pd.factorize(words)[0][is_filled]
    text = owners(np.diff(grouping.bounds))[is_filled]
    n_words = np.bincount(text)
    doubled = np.bincount(text, ~changes(text, codes))
    n_repeated = np.maximum(doubled, np.bincount(text, _in_repeated_runs(text, codes, n_words)))
    repeating = np.flatnonzero((n_words >= 4) & (n_repeated >= _REPEATED_SHARE * n_words))
    if not len(repeating):
        return None
    fix = "name the column of positions with order=, so that each word is scored once, or add the reader to group=."
    if roles.orders:
        fix = "add the reader to group=, or give order= a column that numbers the words alike for all readers."
    place = table.place(grouping.firsts[repeating[0]])
    more = f" (as do {len(repeating) - 1:,} more)" * (len(repeating) > 1)
    return (
        f"The text that begins at {place} repeats itself{more}, and a model finds repeated words almost free. "
        f"If there is a row for each reader and word, {fix}"
    )


def _in_repeated_runs(text: Ints, codes: Ints, n_words: Ints) -> Any:
    """Whether each word lies in a run of several that its text has had before. A short text has short runs."""
    length = np.clip(n_words // 3, 2, _LONGEST_RUN)[text]
    run = pd.DataFrame({"text": text})
    for back in range(_LONGEST_RUN):
        run[f"{back} back"] = np.where(back < length, np.roll(codes, back), -1)
    place = np.arange(len(text)) - np.searchsorted(text, text)
    ends = np.flatnonzero(place >= length - 1)
    ends = ends[run.iloc[ends].duplicated().to_numpy()]
    is_repeated = np.zeros(len(text), bool)
    for back in range(_LONGEST_RUN):
        is_repeated[ends[back < length[ends]] - back] = True
    return is_repeated


def _with_gaps(table: Table, roles: Roles, grouping: Grouping) -> str | None:
    """Only among numbers that mostly count up by one: times, and steps of ten, have no gaps."""
    outer: list[Any] = grouping.orders[:-1]
    numbers = grouping.orders[-1]
    is_first = changes(owners(np.diff(grouping.bounds)), *outer)
    steps = np.diff(numbers, prepend=np.nan)
    inner = steps[~is_first & ~np.isnan(steps)]
    if not len(inner) or (inner % 1 != 0).any() or (inner == 1).mean() < 0.5:
        return None
    n_missing = np.where(is_first, 0, np.nan_to_num(steps, nan=1) - 1)
    starts = numbers[is_first]
    if (starts == 2).all():
        n_missing[is_first] = 1
    elif (starts == np.nanmin(starts)).mean() >= 0.5:  # so the numbers don't run on from text to text
        is_late = is_first & (steps != 1)
        n_missing[is_late] = np.nan_to_num(numbers[is_late] - np.nanmin(starts))
    gaps = np.flatnonzero(n_missing > 0)
    if not len(gaps):
        return None
    last = numbers[gaps[0]] - 1
    first = numbers[gaps[0]] - n_missing[gaps[0]]
    missing = f"{first:.0f}" if first == last else f"{first:.0f} to {last:.0f}"
    more = f", and there are {len(gaps):,} such gaps" * (len(gaps) > 1)
    return (
        f"{roles.orders[-1]!r} lacks {missing} before {table.place(grouping.rows[gaps[0]])}{more}. The words after a "
        "gap are scored without the missing ones. Score the whole text, and leave rows out afterwards."
    )
