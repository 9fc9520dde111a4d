"""Which rows of a table are one text, in what order, and which of them are copies of one word."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from logprobe.core.arrays import Bools, Floats, Ints, changes, ranges
from logprobe.core.errors import LogprobeError
from logprobe.inputs.roles import Roles
from logprobe.inputs.values import keys_in, numbers_in, strings_in
from logprobe.io.columns import as_names
from logprobe.io.table import Table


@dataclass(frozen=True)
class Grouping:
    """Text t is joined from `rows[bounds[t]:bounds[t + 1]]`."""

    rows: Ints
    bounds: Ints
    numbers: Ints | Floats  # for each of those: the value of the one column named as order, or else its place, from 1
    text: Ints  # for each row of the table
    orders: list[Floats]  # each order column's values for `rows`
    original: Ints | None = None  # if some rows are copies: for each row of the table, the one of `rows` that it is

    @property
    def firsts(self) -> Ints:
        return self.rows[self.bounds[:-1]]


def grouping_of(table: Table, roles: Roles) -> Grouping:
    n = len(table.frame)
    if not roles.grouped:
        return Grouping(np.arange(n), np.arange(n + 1), np.ones(n, np.int64), np.arange(n), [])
    text = text_of_each_row(table, roles)
    orders = [numbers_in(table, name) for name in roles.orders]
    for name, order in zip(roles.orders, orders, strict=True):
        _require(table, roles, name, np.isnan(order))
    rows = np.lexsort((*reversed(orders), text))
    original = None
    keys: list[Any] = [key[rows] for key in (text, *orders)]
    if orders and not (is_first := changes(*keys)).all():
        original = np.empty(n, np.int64)
        original[rows] = rows[is_first][np.cumsum(is_first) - 1]
        _check_copies(table, roles, original, orders)
        rows = rows[is_first]
    bounds = np.append(np.flatnonzero(changes(text[rows])), len(rows))
    orders = [order[rows] for order in orders]
    numbers = _numbers([] if "order" in roles.inferred else orders, bounds)
    return Grouping(rows, bounds, numbers, text, orders, original)


def one_for_each_group(table: Table, name: Any, cells: list[str], grouping: Grouping) -> list[str]:
    """A group's context may stand in one of its rows or in all of them."""
    found = [""] * len(grouping.firsts)
    for row, (text, typed) in enumerate(zip(grouping.text.tolist(), cells, strict=True)):
        if cell := typed.strip():
            if found[text] not in ("", cell):
                raise LogprobeError(
                    f"{table.place(row)}: {name!r} differs within one text. Give each text one context."
                )
            found[text] = cell
    return found


def text_of_each_row(table: Table, roles: Roles) -> Ints:
    """Texts are numbered as they first appear."""
    text = np.zeros(len(table.frame), np.int64)
    for name in dict.fromkeys([*as_names(table.file_column), *roles.group]):
        index, keys = keys_in(table, name)
        _require(table, roles, name, (keys == "").to_numpy()[index])
        text = pd.factorize(text * len(keys) + pd.factorize(keys)[0][index])[0]
    return text


def _numbers(orders: list[Floats], bounds: Ints) -> Ints | Floats:
    if len(orders) != 1:
        return ranges(1, np.diff(bounds))
    if (orders[0] % 1 == 0).all():
        return orders[0].astype(np.int64)
    return orders[0]


def _check_copies(table: Table, roles: Roles, original: Ints, orders: list[Floats]) -> None:
    for name in roles.column:
        words = pd.Series(strings_in(table, name), dtype="str").str.strip()
        codes, _ = pd.factorize(words)
        for row in np.flatnonzero(codes != codes[original])[:1].tolist():
            first = int(original[row])
            position = ", ".join(f"{order[row]:g}" for order in orders)
            raise LogprobeError(
                f"{table.place(row)} repeats the {' and '.join(map(repr, roles.orders))} of {table.place(first)} "
                f"({position}) in the same text, with another word: {words[row][:40]!r} for {words[first][:40]!r}. "
                "Name every column that tells texts apart with group=, or every column of positions with order=."
            )


def _require(table: Table, roles: Roles, name: Any, missing: Bools) -> None:
    """A row with text must say where it belongs. One without, such as a note under the table, needn't."""
    if missing.any():
        texts = [strings_in(table, column) for column in roles.column]
        for row in np.flatnonzero(missing).tolist():
            if any(cells[row].strip() for cells in texts):
                raise LogprobeError(f"{table.place(row)}: {name!r} is empty. Fill it in for every row.")
