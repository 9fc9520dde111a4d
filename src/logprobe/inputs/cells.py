"""A cell as the text that was meant. Every verb reads cells through this module."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from logprobe.core.arrays import Floats, Ints
from logprobe.core.errors import LogprobeError
from logprobe.io.columns import fold_name
from logprobe.io.record import Doubt, Fault, Place
from logprobe.io.table import Table

LONGEST_STIMULUS = 400  # characters
_MOST_PLACES = 10
_LINE_END = re.compile(r"\r\n?")
_ESCAPED_APOSTROPHE = re.compile(r"(?<=\w)\\(?='(?:s|t|d|m|re|ve|ll)\b)")
_CODE = re.compile(r"""(?<!\w)(?<!\\)['"].*\\'|[=(){};]""")


class NotText(Exception):
    """Its message says what the cell holds."""


def text_of(cell: Any) -> str:
    """A missing cell is empty, and a number reads as it was typed."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, bytes):
        try:
            return cell.decode()
        except UnicodeDecodeError:
            raise NotText("holds bytes that are not valid UTF-8") from None
    if isinstance(cell, list | dict | np.ndarray):
        raise NotText(f"holds a {type(cell).__name__}, not a string")
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if pd.isna(cell) else str(cell)


def is_blank(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else pd.isna(cell) is True


def is_stimulus(text: str) -> bool:
    """Whether a text is as short as an experiment's are. In a document, marks of all kinds are at home."""
    return len(text) <= LONGEST_STIMULUS and "\n" not in text.strip()


def clean_file_text(text: str) -> str:
    """Return what a text file holds, with universal newlines, and without the line breaks at its end."""
    return _with_line_feeds(text).rstrip("\n")


def clean_cell(text: str) -> str:
    """Return what was typed into a cell of a grid, trimmed. A backslash in "John\\'s" is left from an export."""
    text = _with_line_feeds(text.strip())
    if "\\'" in text and is_stimulus(text) and not _CODE.search(text):
        return _ESCAPED_APOSTROPHE.sub("", text)
    return text


def _with_line_feeds(text: str) -> str:
    return _LINE_END.sub("\n", text) if "\r" in text else text


def fault_of(doubt: Doubt) -> Fault:
    fix = "Format the cell as text, and type it again."
    if doubt.effect == "ambiguous":
        fix += " To score the value that is stored, give as_typed=True."
    return Fault(f"in {doubt.column!r}, {doubt.message}", fix)


@dataclass
class CellNotes:
    """One note for each kind of doubt, however many cells raise it."""

    counts: dict[Doubt, int] = field(default_factory=dict)
    places: dict[Doubt, list[Place]] = field(default_factory=dict)  # the first few

    def add(self, doubt: Doubt, places: list[Place], count: int | None = None) -> None:
        self.counts[doubt] = self.counts.get(doubt, 0) + (count or len(places))
        known = self.places.setdefault(doubt, [])
        known += places[: _MOST_PLACES - len(known)]

    def merge(self, other: "CellNotes") -> None:
        for doubt, count in other.counts.items():
            self.add(doubt, other.places[doubt], count)

    def sentences(self) -> list[str]:
        return [f"{self._where(doubt)}, column {doubt.column!r}: {doubt.message}" for doubt in self.counts]

    def _where(self, doubt: Doubt) -> str:
        file, unit, _ = self.places[doubt][0]
        numbers = [str(place.number) for place in self.places[doubt] if place.file == file]
        listed = f"{file}, {unit}{'s' * (len(numbers) > 1)} {', '.join(numbers)}"
        more = self.counts[doubt] - len(numbers)
        return f"{listed} and {more:,} more" if more else listed


def column_strings(table: Table, name: Any) -> list[str]:
    column = table.frame[name]
    if column.dtype.kind in "iu" or column.dtype == "str":
        return column.astype("str").fillna("").tolist()
    cells = column.tolist()
    for row, cell in enumerate(cells):
        try:
            cells[row] = text_of(cell)
        except NotText as error:
            fix = f"Name another column, or a field inside it, as in {name}.text."
            raise Fault(f"{name!r} {error}", fix).at(table.place(row)) from None
    return cells


def column_texts(table: Table, name: Any, as_typed: bool) -> list[str]:
    """Return a column's texts as a model should see them. Those of JSON, Parquet and Python stay exact."""
    strings = column_strings(table, name)
    is_text_file = table.plain and table.encoding is not None
    if as_typed or not (table.has_cells or is_text_file):
        return strings
    return list(map(clean_cell if table.has_cells else clean_file_text, strings))


def column_keys(table: Table, name: Any) -> tuple[Ints, pd.Series]:
    """Which key each row has, and those keys: without stray spaces, and with full-width digits as plain ones."""
    column = table.frame[name]
    if column.dtype != "str" and column.dtype.kind not in "iu":
        column = pd.Series(column_strings(table, name), dtype="str")
    index, distinct = pd.factorize(column)
    # The last is for missing cells, whose index is -1.
    keys = pd.Series([*map(str, distinct.tolist()), ""], dtype="str")
    return index, keys.str.normalize("NFKC").str.strip()


def column_numbers(table: Table, name: Any) -> Floats:
    """A column as numbers, NaN where it is empty."""
    index, keys = column_keys(table, name)
    numbers = pd.to_numeric(keys, errors="coerce").to_numpy(float)
    is_wrong = ~np.isfinite(numbers) & ~keys.isin(["", "NA"]).to_numpy()
    for row in np.flatnonzero(is_wrong[index])[:1]:
        raise LogprobeError(f"{table.place(row)}: {name!r} is {keys[index[row]]!r}, which is not a number. Correct it.")
    return numbers[index]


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
    stem = fold_name(name).removesuffix("ids").removesuffix("input ")
    masks = {fold_name(column): column for column in columns}
    likely = [f"{stem}attention mask", f"{stem}mask", fold_name(name).replace("input ids", "attention mask")]
    likely += ["attention mask"] * (fold_name(name) in ("tokens", "token ids") and "input ids" not in masks)
    return next((masks[each] for each in likely if each in masks and masks[each] != name), None)


def parse_ids(value: Any, place: str, mask: Any = None) -> Ints:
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


def as_id_lists(given: Any, name: str) -> list[Ints] | None:
    """One text or several, or None if they are not given as ids. A tokenizer's output has them beside their mask."""
    if isinstance(given, Mapping) and "input_ids" in given:
        ids = given["input_ids"]
        masks = given.get("attention_mask")
        if is_ids(ids):
            return [parse_ids(ids, name, masks)]
        return [parse_ids(row, f"{name}[{i}]", None if masks is None else masks[i]) for i, row in enumerate(ids)]
    if is_ids(given):
        return [parse_ids(given, name)]
    is_list = isinstance(given, Sequence) and not isinstance(given, str | bytes)
    is_matrix = getattr(given, "ndim", 0) == 2 and not hasattr(given, "columns")
    if (is_list or is_matrix) and any(map(is_ids, given[:20])):
        return [parse_ids(row, f"{name}[{i}]") for i, row in enumerate(given)]
    return None


def is_strings(cell: Any) -> bool:
    return isinstance(cell, list | tuple | np.ndarray) and len(cell) > 0 and isinstance(cell[0], str)


def holds_strings(cells: pd.Series) -> bool:
    """Judged by a column's first filled cells."""
    return cells.dtype == object and any(map(is_strings, cells.dropna().iloc[:20]))
