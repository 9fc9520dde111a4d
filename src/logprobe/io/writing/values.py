"""Cells as plain Python values and as JSON, and the cells that a spreadsheet would take for formulas."""

import json
import math
import re
from typing import Any

import numpy as np
import pandas as pd

_SIGNS = "=+@＝＋＠－-"
_FORMULA = re.compile(rf"(?![+-]?([\d.,]+|Inf)\Z)([\s\x00-\x1f\ufeff]*+[{_SIGNS}]|[\t\r])")  # but no signed number
_NAME = r"[^\W\d][\w.]*+"
_CALL = re.compile(rf"[^\w\s.]\s*+{_NAME}\(")  # a function comes after an operator
_LOOSE_CALL = re.compile(rf"(?<![\w.]){_NAME}\s*+\(")
_REACHES_OUT = re.compile(
    r"(?i)(?<![a-z])(hyperlink|webservice|import(data|feed|html|range|xml)|image|dde|rtd|call|exec|register(\.id)?)\s*+\("
)
_OTHER_FILE = re.compile(r"['\]]\w*+[!#][$\w]")  # as in 'file:///a.ods'#$Sheet.A1 and [a.xlsx]Sheet!A1
_DDE_ITEM = re.compile(r"\S!\S|['\"]\s*+!")  # after the bar of program|topic!item


def plain_values(column: pd.Series) -> list[Any]:
    """Return a column's values, with None for every kind of null, and lists for arrays."""
    values = [None if missing else value for value, missing in zip(column.tolist(), column.isna(), strict=True)]
    return list(map(_plain, values)) if column.dtype == object else values


def sheet_cells(column: pd.Series) -> list[Any]:
    """Return values that each fit one cell of a sheet. A list or an object becomes JSON."""
    values = plain_values(column)
    return [to_json(v) if isinstance(v, list | dict) else v for v in values] if column.dtype == object else values


def to_json(value: Any) -> str:
    """Return valid JSON, which has no infinity: such a perplexity is written as null, beside its logarithm."""
    return json.dumps(without_infinities(value), ensure_ascii=False, default=str)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def without_infinities(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: without_infinities(item) for key, item in value.items()}
    return list(map(without_infinities, value)) if isinstance(value, list) else value


def is_formula(cell: str) -> bool:
    """Say whether a spreadsheet would try to compute the cell, as it would `-ing`."""
    return _FORMULA.match(cell) is not None


def would_call(cell: str) -> bool:
    """Say whether the cell would call a function or a program, or read another file."""
    if not is_formula(cell) or (bare := re.sub(r"[\x00-\x08\x0e-\x1f\ufeff]", "", cell).strip())[:1] not in _SIGNS:
        return False
    # Some spreadsheets allow a space before the bracket. So does prose, in a list's item or a heading between = signs.
    is_loose = bare.startswith(("=", "＝")) and not bare.endswith("=")
    patterns = [_CALL, _REACHES_OUT, _OTHER_FILE, *[_LOOSE_CALL] * is_loose]
    return any(pattern.search(bare) for pattern in patterns) or _DDE_ITEM.search(bare.partition("|")[2]) is not None
