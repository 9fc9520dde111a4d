"""Cells as plain Python values, and as JSON."""

import json
import math
from typing import Any

import numpy as np
import pandas as pd


def plain_values(column: pd.Series) -> list[Any]:
    """None for every kind of null, and lists for arrays."""
    values = [None if missing else value for value, missing in zip(column.tolist(), column.isna(), strict=True)]
    return list(map(_plain, values)) if column.dtype == object else values


def sheet_cells(column: pd.Series) -> list[Any]:
    """Values that each fit one cell of a sheet: a list or an object is JSON."""
    values = plain_values(column)
    return [to_json(v) if isinstance(v, list | dict) else v for v in values] if column.dtype == object else values


def to_json(value: Any) -> str:
    """Valid JSON, which has no infinity: such a perplexity is written as null, beside its logarithm."""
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
