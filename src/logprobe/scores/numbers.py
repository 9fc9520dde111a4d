"""People's measurements in a column of the user's, whose cells are still as they were typed."""

import numpy as np
import pandas as pd

from logprobe.errors import LogprobeError
from logprobe.ragged import Floats

_MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", ".", "-"]  # EyeLink's Data Viewer writes "."
_DECIMAL_COMMA = r"[-+]?\d+,\d+"
_THOUSANDS = r"[-+]?[1-9]\d{0,2},\d{3}"


def numbers_of(column: pd.Series) -> Floats:
    """NaN where a cell is missing. A decimal comma is read if the column shows that it is one."""
    if column.dtype.kind in "iuf" and not np.isinf(column.astype(float)).any():
        return column.to_numpy(float, na_value=np.nan)
    cells = column.astype("str").fillna("").str.normalize("NFKC").str.strip()
    cells = cells.mask(cells.str.lower().isin(_MISSING))
    if (cells.str.fullmatch(_DECIMAL_COMMA) & ~cells.str.fullmatch(_THOUSANDS)).any():
        _refuse(column, cells.str.contains(".", regex=False), "though other cells have a decimal comma")
        cells = cells.str.replace(",", ".")
    numbers = pd.to_numeric(cells, errors="coerce").to_numpy(float)
    _refuse(column, cells.notna() & ~np.isfinite(numbers), "which is not a plain number")
    return numbers


def _refuse(column: pd.Series, is_wrong: pd.Series, why: str) -> None:
    if is_wrong.any():
        cell = str(column.iloc[is_wrong.argmax()])
        raise LogprobeError(f"The column {column.name!r} holds {cell[:40]!r}, {why}. Correct it, or leave it empty.")
