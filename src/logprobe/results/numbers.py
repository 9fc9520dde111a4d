"""People's measurements in a column of the user's, whose cells are still as they were typed."""

import numpy as np
import pandas as pd

from logprobe.core.arrays import Floats
from logprobe.core.errors import LogprobeError
from logprobe.inputs.checks import Locate
from logprobe.io.record import and_more

_MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", ".", "-"]  # EyeLink's Data Viewer writes "."
# For each decimal mark, a number that may have it, and marks between its thousands.
_WRITTEN_WITH = {
    ".": r"[-+]?(?:[1-9]\d{0,2}(?:[, '’]\d{3})+|\d*)(?:\.\d*)?(?:[eE][-+]?\d+)?",
    ",": r"[-+]?(?:[1-9]\d{0,2}(?:[. '’]\d{3})+|\d*)(?:,\d*)?(?:[eE][-+]?\d+)?",
}


def numbers_of(column: pd.Series, place: Locate) -> Floats:
    """NaN where a cell is missing. A comma marks decimals or thousands, if the column shows which."""
    if column.dtype.kind in "iuf" and not np.isinf(column.astype(float)).any():
        return column.to_numpy(float, na_value=np.nan)
    cells = column.astype("str").fillna("").str.normalize("NFKC").str.strip().str.replace("−", "-")
    cells = cells.mask(cells.str.lower().isin(_MISSING))

    def refuse(is_wrong: pd.Series, why: str) -> None:
        if len(rows := np.flatnonzero(is_wrong)):
            raise LogprobeError(
                f"{place(rows[0])}{and_more(len(rows))}: {column.name!r} holds {str(column.iloc[rows[0]])[:40]!r}, "
                f"{why}. Write it as a plain number such as 1441.4, or leave the cell empty."
            )

    has_point, has_comma = (cells.str.fullmatch(pattern) for pattern in _WRITTEN_WITH.values())
    refuse(cells.notna() & ~has_point & ~has_comma, "which is not a number")
    if (has_comma & ~has_point).any():
        refuse(has_point & ~has_comma, "though other cells have a decimal comma")
        cells = cells.str.replace(".", "").str.replace(",", ".")
    elif not (has_point & ~has_comma).any() and not _are_thousands(cells):
        refuse(cells.str.contains(",", regex=False), "whose comma could mark decimals or thousands")
    numbers = pd.to_numeric(cells.str.replace("[, '’]", "", regex=True), errors="coerce").to_numpy(float)
    refuse(cells.notna() & ~np.isfinite(numbers), "which is not a number")
    return numbers


def _are_thousands(cells: pd.Series) -> bool:
    """Whether the cells with a comma are the few large ones among whole numbers in the hundreds."""
    return bool(cells.str.fullmatch(r"\d{3}").sum() > cells.str.contains(",", regex=False).sum())
