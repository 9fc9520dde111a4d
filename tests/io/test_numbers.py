"""The one parser of numbers."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import logprobe as lp
from logprobe.core.errors import Place
from logprobe.io.numbers import numbers_or_nan, parse_numbers


def place(row):
    return Place("row", row + 1, "a.csv")


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["312,5", "1,250", " 7 ", ""], [312.5, 1.25, 7, np.nan]),
        (["0,5", "#N/A", "NA", None], [0.5, np.nan, np.nan, np.nan]),
        (["0.5", "#N/A", ".", " 1e3"], [0.5, np.nan, np.nan, 1000]),
        (["1,441.4", "312.5", "1e3"], [1441.4, 312.5, 1000]),
        (["1.441,4", "312,5"], [1441.4, 312.5]),
        (["1,250", "312", "298"], [1250, 312, 298]),
        (["1 441,4", "−3", "１２"], [1441.4, -3, 12]),
        ([1, "2", 2.5, None], [1, 2, 2.5, np.nan]),
        (pd.array([1, None], "Int64"), [1, np.nan]),
        ([], []),
    ],
)
def test_numbers_as_people_write_them(cells, numbers):
    assert_array_equal(parse_numbers(pd.Series(cells), place), numbers)
    assert_array_equal(numbers_or_nan(pd.Series(cells)), numbers)


@pytest.mark.parametrize(
    "cells",
    [["3", "1,250"], ["312,5", "1.25"], [1.0, np.inf], ["1", "inf"], ["312", "#DIV/0!"], ["1", "0x10"], [1, [2]]],
)
def test_a_cell_that_is_no_plain_number_is_named(cells):
    with pytest.raises(lp.LogprobeError, match=r"row 2 of a\.csv: 'rt' holds") as caught:
        parse_numbers(pd.Series(cells, name="rt"), place, "times")
    error = caught.value
    assert (error.kind, error.place, error.count, error.option) == ("not a number", place(1), 1, "times")
    assert np.isnan(numbers_or_nan(pd.Series(cells))).tolist() == [False, True]
