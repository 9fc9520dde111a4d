"""A user's table, and which of its cells make up which text."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from logprobe.errors import LogprobeError, warn
from logprobe.files.columns import listed
from logprobe.ragged import Floats, Ints, bounds_of, changes, owners, ranges
from logprobe.text.chat import Conversation, conversation, is_conversation
from logprobe.text.files.table import Table
from logprobe.text.joining import join


@dataclass(frozen=True)
class Roles:
    """What the table's columns are for, by their true names."""

    column: list[Any]
    context_column: list[Any]
    group: list[Any]
    order: Any
    position: list[Any]
    region_marker: str | None

    @property
    def grouped(self) -> bool:
        return bool(self.group) or self.order is not None


@dataclass(frozen=True)
class Parts:
    """The rows or marked regions that texts are joined from. Text t has the parts `bounds[t]:bounds[t + 1]`."""

    strings: list[str]
    bounds: Ints
    row: Ints
    number: Ints | Floats  # its order value, or else its place in the text, from 1
    spaced: list[bool] | None = None  # for marked regions: whitespace stood at the marker before it


class Texts:
    """What `logprobe.read` returns: pass it where texts are wanted, and the table comes back with the scores.

    With several text columns, a row's texts follow one another.
    """

    def __init__(self, table: Table, roles: Roles) -> None:
        self._table, self._roles = table, roles
        n_columns, frame = len(roles.column), table.frame
        rows, bounds, numbers = _grouped_rows(table, roles)
        self._row: Ints = np.repeat(rows[bounds[:-1]], n_columns)  # each text's first row
        self._column: Ints = np.tile(np.arange(n_columns), len(bounds) - 1)
        contexts = (_one_for_each_group(table, name, rows, bounds) for name in roles.context_column)
        self._contexts = [[cell for cell in cells for _ in range(n_columns)] for cells in contexts]
        self._positions: Floats | None = None
        self._conversations: list[Conversation] | None = None
        self._parts: Parts | None = None
        self._strings: list[str] = []

        if any(map(is_conversation, frame[roles.column[0]].dropna().iloc[:20])):
            if roles.grouped or roles.context_column or roles.position or roles.region_marker:
                raise LogprobeError(
                    "A conversation is scored whole. Leave out groups, contexts, positions and markers."
                )
            self._conversations = [
                conversation(cell, table.place(row))
                for row, cells in enumerate(zip(*(frame[name] for name in roles.column), strict=True))
                for cell in cells
            ]
            return
        cells = [strings_in(table, name) for name in roles.column]
        if table.hides_formats:
            _warn_of_numbers(table, roles.column, cells)
        if roles.grouped:
            sizes = np.repeat(np.diff(bounds), n_columns)
            index = ranges(np.repeat(bounds[:-1], n_columns), sizes)
            pairs = zip(self._column[owners(sizes)].tolist(), rows[index].tolist(), strict=True)
            strings = [cells[column][row].strip() for column, row in pairs]
            self._parts = Parts(strings, bounds_of(sizes), rows[index], numbers[index])
            return
        self._strings = [cell for row in zip(*cells, strict=True) for cell in row]
        if roles.region_marker:
            self._parts = _marked_regions(self._strings, self._row, roles.region_marker, table.name)
        if roles.position:
            names = roles.position * (n_columns // len(roles.position))
            self._positions = np.column_stack([_numbers_in(table, name) for name in names]).ravel()

    @property
    def table(self) -> pd.DataFrame:
        """The table as it was read."""
        return self._table.frame.copy()

    def __len__(self) -> int:
        return len(self._row)

    def __iter__(self) -> Iterator[Any]:
        """Each text, joined in the default way; or each conversation."""
        if self._parts is not None:
            return iter(join(self._parts.strings, self._parts.bounds, None, self._parts.spaced)[0])
        return iter(self._strings if self._conversations is None else self._conversations)

    def __repr__(self) -> str:
        table = self._table
        return f"Texts({len(self):,} from {listed(self._roles.column)} of {table.name}, {len(table.frame):,} rows)"


def strings_in(table: Table, name: Any) -> list[str]:
    """A column as text. A missing cell is empty, and a number reads as it was typed."""
    cells = table.frame[name].tolist()
    for row, cell in enumerate(cells):
        if isinstance(cell, str):
            continue
        if isinstance(cell, list | dict | np.ndarray | bytes):
            raise LogprobeError(
                f"{table.place(row)}: {name!r} holds a {type(cell).__name__}, not text. Name another column."
            )
        cells[row] = "" if pd.isna(cell) else str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
    return cells


def _warn_of_numbers(table: Table, names: list[Any], texts: list[list[str]]) -> None:
    for name, strings in zip(names, texts, strict=True):
        for row, cell in enumerate(table.frame[name].tolist()):
            if strings[row] and not isinstance(cell, str):
                return warn(
                    f"{table.place(row)}: {name!r} is stored as a number or a date, and is scored as {strings[row]!r}. "
                    "If the sheet shows it otherwise, format the column as text and type it again."
                )


def _keys_in(table: Table, name: Any) -> pd.Series:
    """Cells that identify or number rows, without stray spaces, and with full-width digits as plain ones."""
    return pd.Series(strings_in(table, name), dtype="str").str.normalize("NFKC").str.strip()


def _numbers_in(table: Table, name: Any) -> Floats:
    """A column as numbers, NaN where it is empty."""
    cells = _keys_in(table, name)
    numbers = pd.to_numeric(cells, errors="coerce").to_numpy(float)
    for row in np.flatnonzero(~np.isfinite(numbers) & ~cells.isin(["", "NA"]).to_numpy())[:1]:
        raise LogprobeError(f"{table.place(row)}: {name!r} is {cells[row]!r}, which is not a number. Correct it.")
    return numbers


def _grouped_rows(table: Table, roles: Roles) -> tuple[Ints, Ints, Ints | Floats]:
    """The rows in the order in which they are joined, where each group begins, and each row's number in its group."""
    n = len(table.frame)
    if not roles.grouped:
        return np.arange(n), np.arange(n + 1), np.ones(n, np.int64)
    group = np.zeros(n, np.int64)
    for name in dict.fromkeys([*([table.file_column] if table.file_column else []), *roles.group]):
        cells = _keys_in(table, name)
        _require(table, roles, name, (cells == "").to_numpy())
        group = pd.factorize(group * n + pd.factorize(cells)[0])[0]  # numbered as they first appear
    order = np.arange(n, dtype=float) if roles.order is None else _numbers_in(table, roles.order)
    _require(table, roles, roles.order, np.isnan(order))
    rows = np.lexsort((order, group))
    bounds, order = np.append(np.flatnonzero(changes(group[rows])), n), order[rows]
    for i in np.flatnonzero((group[rows][1:] == group[rows][:-1]) & (order[1:] == order[:-1]))[:1]:
        raise LogprobeError(
            f"{table.place(rows[i + 1])} repeats the {roles.order!r} of {table.place(rows[i])} ({order[i]:g}) in the "
            "same text. Name every column that tells texts apart with --group, or remove the repeated rows."
        )
    if roles.order is None:
        return rows, bounds, ranges(1, np.diff(bounds))
    return rows, bounds, order.astype(np.int64) if (order % 1 == 0).all() else order


def _require(table: Table, roles: Roles, name: Any, missing: Any) -> None:
    """A row with text must say where it belongs. One without, such as a note under the table, needn't."""
    if missing.any():
        texts = [strings_in(table, column) for column in roles.column]
        for row in np.flatnonzero(missing).tolist():
            if any(cells[row].strip() for cells in texts):
                raise LogprobeError(f"{table.place(row)}: {name!r} is empty. Fill it in for every row.")


def _one_for_each_group(table: Table, name: Any, rows: Ints, bounds: Ints) -> list[str]:
    """A group's context may stand in one of its rows or in all of them."""
    cells, found = strings_in(table, name), [""] * (len(bounds) - 1)
    for group, row in zip(owners(np.diff(bounds)).tolist(), rows.tolist(), strict=True):
        if cell := cells[row].strip():
            if found[group] not in ("", cell):
                raise LogprobeError(
                    f"{table.place(row)}: {name!r} differs within one text. Give each text one context."
                )
            found[group] = cell
    return found


def _marked_regions(texts: list[str], row: Ints, marker: str, source: str) -> Parts:
    if texts and not any(marker in text for text in texts):
        raise LogprobeError(
            f"No text of {source} has the region marker {marker!r}. Check --region-marker and --column."
        )
    texts = [text.strip() for text in texts]
    # A marker at an edge of every text frames it. At the edge of some, it marks an empty region.
    if all(text.startswith(marker) for text in texts if text):
        texts = [text.removeprefix(marker) for text in texts]
    if all(text.endswith(marker) for text in texts if text):
        texts = [text.removesuffix(marker) for text in texts]
    regions = [text.split(marker) for text in texts]
    spaced, gap = [], False
    for region in chain.from_iterable(regions):
        spaced.append(gap or region[:1].isspace())
        gap = region[-1].isspace() if region else gap
    sizes = np.fromiter(map(len, regions), np.int64, len(regions))
    strings = [region.strip() for own in regions for region in own]
    return Parts(strings, bounds_of(sizes), np.repeat(row, sizes), ranges(1, sizes), spaced)
