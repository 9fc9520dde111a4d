"""Texts that are given as token ids."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from logprobe.errors import LogprobeError
from logprobe.ragged import Ints
from logprobe.text.chat import is_blank


def is_ids(value: Any) -> bool:
    """Whether it is a list, array or tensor of one dimension that begins with a whole number."""
    if hasattr(value, "ndim") and not isinstance(value, pd.Series | pd.DataFrame):
        return bool(value.ndim == 1 and "int" in str(value.dtype))
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Integral) and not isinstance(first, bool)


def holds_ids(cells: Any) -> bool:
    """Judged by a column's first filled cells."""
    return cells.dtype == object and any(map(is_ids, cells.dropna().iloc[:20]))


def ids_in(value: Any, place: str) -> Ints:
    """An empty cell has none."""
    if is_blank(value):
        return np.empty(0, np.int64)
    numbers = value.tolist() if hasattr(value, "tolist") else value
    is_list = isinstance(numbers, list | tuple)
    if not is_list or not all(isinstance(number, Integral) and 0 <= int(number) < 2**31 for number in numbers):
        raise LogprobeError(f"{place} is not a list of token ids, which are whole numbers from 0. Correct it.")
    return np.array(numbers, np.int64)


def rows_of_ids(given: Any, name: str) -> list[Ints] | None:
    """One text or several, or None if they are not given as ids."""
    if is_ids(given):
        return [ids_in(given, name)]
    is_list = isinstance(given, Sequence) and not isinstance(given, str | bytes)
    is_matrix = getattr(given, "ndim", 0) == 2 and not hasattr(given, "columns")
    if (is_list or is_matrix) and any(map(is_ids, given[:20])):
        return [ids_in(row, f"{name}[{i}]") for i, row in enumerate(given)]
    return None
