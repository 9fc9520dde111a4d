"""Numbers and counts as people read them."""

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    pass


def number(value: float | None) -> str:
    """Four significant digits or so, without an exponent in the range that people read."""
    if value is None or math.isnan(value):
        return "–"
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    size = abs(value)
    if size >= 1e9 or 0 < size < 1e-3:
        return f"{value:.2e}"
    return f"{value:,.{0 if size >= 1000 else 1 if size >= 100 else 2 if size >= 10 else 3}f}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
