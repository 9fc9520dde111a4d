"""Texts that are given as token ids."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from logprobe.core.arrays import Ints
from logprobe.core.errors import LogprobeError
from logprobe.inputs.chat import is_blank
from logprobe.io.columns import folded


def is_ids(value: Any) -> bool:
    """Whether it is a list, array or tensor of one dimension that begins with a whole number."""
    if hasattr(value, "ndim") and not isinstance(value, pd.Series | pd.DataFrame):
        return bool(value.ndim == 1 and "int" in str(value.dtype))
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Integral) and not isinstance(first, bool)


def holds_ids(cells: Any) -> bool:
    """Judged by a column's first filled cells."""
    return cells.dtype == object and any(map(is_ids, cells.dropna().iloc[:20]))


def mask_column(columns: Iterable[Any], name: Any) -> Any:
    """Return the column that marks the padding in a column of ids, as attention_mask does in input_ids, or None."""
    stem = folded(name).removesuffix("ids").removesuffix("input ")
    masks = {folded(column): column for column in columns}
    likely = [f"{stem}attention mask", f"{stem}mask", folded(name).replace("input ids", "attention mask")]
    likely += ["attention mask"] * (folded(name) in ("tokens", "token ids") and "input ids" not in masks)
    return next((masks[each] for each in likely if each in masks and masks[each] != name), None)


def ids_in(value: Any, place: str, mask: Any = None) -> Ints:
    """An empty cell has none. Those at which the `mask` is 0 are padding, and are left out."""
    if is_blank(value):
        return np.empty(0, np.int64)
    numbers = value.tolist() if hasattr(value, "tolist") else value
    is_list = isinstance(numbers, list | tuple)
    if not is_list or not all(isinstance(number, Integral) and 0 <= int(number) < 2**31 for number in numbers):
        raise LogprobeError(f"{place} is not a list of token ids, which are whole numbers from 0. Correct it.")
    ids = np.array(numbers, np.int64)
    if is_blank(mask):
        return ids
    kept = np.array(mask.tolist() if hasattr(mask, "tolist") else mask, object)
    if kept.shape != ids.shape or not np.isin(kept, [0, 1]).all():
        raise LogprobeError(f"{place} has a mask that is not a 0 or a 1 for each of its {len(ids):,} ids. Correct it.")
    return ids[kept == 1]


def rows_of_ids(given: Any, name: str) -> list[Ints] | None:
    """One text or several, or None if they are not given as ids. A tokenizer's output has them beside their mask."""
    if isinstance(given, Mapping) and "input_ids" in given:
        ids = given["input_ids"]
        masks = given.get("attention_mask")
        if is_ids(ids):
            return [ids_in(ids, name, masks)]
        return [ids_in(row, f"{name}[{i}]", None if masks is None else masks[i]) for i, row in enumerate(ids)]
    if is_ids(given):
        return [ids_in(given, name)]
    is_list = isinstance(given, Sequence) and not isinstance(given, str | bytes)
    is_matrix = getattr(given, "ndim", 0) == 2 and not hasattr(given, "columns")
    if (is_list or is_matrix) and any(map(is_ids, given[:20])):
        return [ids_in(row, f"{name}[{i}]") for i, row in enumerate(given)]
    return None
