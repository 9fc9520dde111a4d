"""The one parser of numbers in a user's column, whose cells may still be as people typed them."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa

from logprobe.core.arrays import Floats
from logprobe.core.errors import LogprobeError, Place
from logprobe.io.record import and_more

_MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", ".", "-"]  # EyeLink's Data Viewer writes "."
# A number that may have a decimal point, or a decimal comma, and marks between its thousands.
_WITH_POINT = r"[-+]?(?:[1-9]\d{0,2}(?:[, '’]\d{3})+|\d*)(?:\.\d*)?(?:[eE][-+]?\d+)?"
_WITH_COMMA = r"[-+]?(?:[1-9]\d{0,2}(?:[. '’]\d{3})+|\d*)(?:,\d*)?(?:[eE][-+]?\d+)?"


def parse_numbers(column: pd.Series, place: Callable[[int], Place], option: str | None = None) -> Floats:
    """Return a column as finite numbers, with NaN where a cell is missing, and refuse any other cell.

    A comma marks decimals or thousands, if the column as a whole shows which.

    Args:
        place: Gives the place of a row, by its position from 0.
        option: The option that named the column.
    """
    numbers, faults = _parse(column)
    for is_wrong, why in faults:
        if len(rows := np.flatnonzero(is_wrong)):
            raise LogprobeError(
                "{place}{more}: {column!r} holds {cell!r}, {why}. "
                "Write it as a plain number such as 1441.4, or leave the cell empty.",
                kind="not a number",
                place=place(int(rows[0])),
                count=len(rows),
                option=option,
                more=and_more(len(rows)),
                column=column.name,
                cell=str(column.iloc[rows[0]])[:40],
                why=why,
            )
    return numbers


def numbers_or_nan(column: pd.Series) -> Floats:
    """Return what `parse_numbers` does, but with NaN for the cells that it would refuse."""
    numbers, faults = _parse(column)
    for is_wrong, _ in faults:
        numbers = np.where(is_wrong, np.nan, numbers)
    return numbers


def _parse(column: pd.Series) -> tuple[Floats, list[tuple[pd.Series | np.ndarray, str]]]:
    """Return the numbers, and for each kind of fault a mask of the cells and the reason."""
    if column.dtype.kind in "iuf":
        numbers = column.to_numpy(float, na_value=np.nan)
        return numbers, [(np.isinf(numbers), "which is not a number")]
    cells = column.astype("str").fillna("").str.strip()
    cells = cells.mask(cells.str.lower().isin(_MISSING))
    with suppress(pa.ArrowInvalid):  # most columns hold plain numbers, which need none of the patterns
        numbers = np.array(pa.array(cells).cast(pa.float64()))
        return numbers, [(cells.notna() & ~np.isfinite(numbers), "which is not a number")]

    cells = cells.str.normalize("NFKC").str.strip().str.replace("−", "-")
    cells = cells.mask(cells.str.lower().isin(_MISSING))
    fits_point, fits_comma = cells.str.fullmatch(_WITH_POINT), cells.str.fullmatch(_WITH_COMMA)
    faults = [(cells.notna() & ~fits_point & ~fits_comma, "which is not a number")]
    if (fits_comma & ~fits_point).any():
        faults.append((fits_point & ~fits_comma, "though other cells have a decimal comma"))
        cells = cells.str.replace(".", "").str.replace(",", ".")
    elif not (fits_point & ~fits_comma).any() and not _are_thousands(cells):
        faults.append((cells.str.contains(",", regex=False), "whose comma could mark decimals or thousands"))
    numbers = pd.to_numeric(cells.str.replace("[, '’]", "", regex=True), errors="coerce").to_numpy(float)
    return numbers, [*faults, (cells.notna() & ~np.isfinite(numbers), "which is not a number")]


def _are_thousands(cells: pd.Series) -> bool:
    """Say whether the cells with a comma are the few large ones among whole numbers in the hundreds."""
    return bool(cells.str.fullmatch(r"\d{3}").sum() > cells.str.contains(",", regex=False).sum())
