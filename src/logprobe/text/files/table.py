"""A table as it was read, and the options that say how to read one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from logprobe.checks import check_unicode
from logprobe.text.files.plain import Split

Quoting = Literal["standard", "none"]


@dataclass(frozen=True)
class Reading:
    named: tuple[Any, ...] = ()  # the columns that the user named: they show where the header is
    sheet: str | int | None = None
    split: Split | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quoting: Quoting | None = None
    header_row: int | None = None
    as_table: bool = False  # whatever the suffix, even with no column named


@dataclass(frozen=True)
class Table:
    name: str
    frame: pd.DataFrame
    place: Callable[[int], str]  # where a row came from, for errors: "line 7 of items.csv"
    plain: bool = False  # made from plain text, which is in the column "text"
    paths: tuple[str, ...] = ()  # the files that were read
    file_column: str | None = None  # names each row's file, if there were several
    assumed_header: bool = False  # the file doesn't say that its first row is one, and nor did the user
    hides_formats: bool = False  # a workbook that may show a number otherwise than it stores it: 50% for 0.5


def numbered(unit: str, numbers: Sequence[int], name: str) -> Callable[[int], str]:
    return lambda row: f"{unit} {numbers[row]:,} of {name}"


def column_of(values: Sequence[Any], name: str) -> pd.Series:
    """Values of one simple type get its nullable dtype, so that 7 beside a gap is not 7.0. Others stay as they are."""
    kinds = set(map(type, values)) - {type(None)}
    simple = {
        frozenset([str]): "str",
        frozenset([int]): "Int64",
        frozenset([float]): float,
        frozenset([bool]): "boolean",
    }
    try:
        if dtype := simple.get(frozenset(kinds)):
            return pd.Series(values, dtype=dtype)
    except UnicodeEncodeError:
        check_unicode(filter(None, values), f"Row {{}} of {name}")
    except (OverflowError, TypeError):  # an id of more than 64 bits
        pass
    return pd.Series(np.fromiter(values, object, len(values)), dtype=object)


def renumbered(frame: pd.DataFrame) -> pd.DataFrame:
    """Rows numbered from 0. An index with a name is the user's data, and becomes a column."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return (frame.reset_index(named) if named else frame).reset_index(drop=True)
