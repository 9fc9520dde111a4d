"""A column of the user's table as texts, as keys or as numbers."""

from typing import Any

import numpy as np
import pandas as pd

from logprobe.core.arrays import Floats, Ints
from logprobe.core.errors import LogprobeError
from logprobe.inputs.cells import NotText, cell_text, file_text, text_of
from logprobe.io.record import Fault
from logprobe.io.table import Table


def strings_in(table: Table, name: Any) -> list[str]:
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


def meant_in(table: Table, name: Any, as_typed: bool) -> list[str]:
    """Return a column's texts as a model should see them. Those of JSON, Parquet and Python stay exact."""
    strings = strings_in(table, name)
    is_text_file = table.plain and table.encoding is not None
    if as_typed or not (table.has_cells or is_text_file):
        return strings
    return list(map(cell_text if table.has_cells else file_text, strings))


def keys_in(table: Table, name: Any) -> tuple[Ints, pd.Series]:
    """Which key each row has, and those keys: without stray spaces, and with full-width digits as plain ones."""
    column = table.frame[name]
    if column.dtype != "str" and column.dtype.kind not in "iu":
        column = pd.Series(strings_in(table, name), dtype="str")
    index, distinct = pd.factorize(column)
    # The last is for missing cells, whose index is -1.
    keys = pd.Series([*map(str, distinct.tolist()), ""], dtype="str")
    return index, keys.str.normalize("NFKC").str.strip()


def numbers_in(table: Table, name: Any) -> Floats:
    """A column as numbers, NaN where it is empty."""
    index, keys = keys_in(table, name)
    numbers = pd.to_numeric(keys, errors="coerce").to_numpy(float)
    is_wrong = ~np.isfinite(numbers) & ~keys.isin(["", "NA"]).to_numpy()
    for row in np.flatnonzero(is_wrong[index])[:1]:
        raise LogprobeError(f"{table.place(row)}: {name!r} is {keys[index[row]]!r}, which is not a number. Correct it.")
    return numbers[index]
