"""Numbers, counts and text as people read them."""

import math
import re

WIDEST_INTERVAL = 100  # of a perplexity: its upper end over its lower. A wider one tells nothing.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def number(value: float | None) -> str:
    """Four significant digits or so, without an exponent in the range that people read."""
    if value is None or math.isnan(value):
        return "–"
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    size = abs(value)
    if size >= 1e9 or 0 < size < 1e-3:
        return f"{value:.2e}"
    for least, decimals in ((1000, 0), (100, 1), (10, 2)):
        if size >= least:
            return f"{value:,.{decimals}f}"
    return f"{value:.3f}"


def perplexity_interval(low: float, high: float) -> str:
    if high > WIDEST_INTERVAL * low:
        return "too little text for an interval"
    return f"95% interval {number(low)} to {number(high)}"


def plural(count: int, noun: str) -> str:
    ending = "" if count == 1 else "s"
    return f"{count:,} {noun}{ending}"


def printable(text: str) -> str:
    """Replace control codes by visible symbols, one for one, so that offsets still hold. Tabs and line feeds stay."""
    return _CONTROL.sub(_symbol, text)


def _symbol(control: re.Match[str]) -> str:
    return chr(0x2400 + ord(control[0])) if control[0] < " " else "\ufffd"
