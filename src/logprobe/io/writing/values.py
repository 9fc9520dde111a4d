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


def cells(column: pd.Series) -> list[Any]:
    """Values that each fit one cell of a sheet: a list or an object is JSON."""
    values = plain_values(column)
    return [to_json(v) if isinstance(v, list | dict) else v for v in values] if column.dtype == object else values


def to_json(value: Any) -> str:
    """Valid JSON, which has no infinity: such a perplexity is written as null, beside its logarithm."""
    return json.dumps(finite(value), ensure_ascii=False, default=str)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    return list(map(finite, value)) if isinstance(value, list) else value
