"""Checks of arguments, so that one kind of mistake is always refused in the same words."""

import math
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import TypeVar

from logprobe.errors import LogprobeError

Choice = TypeVar("Choice")


def whole_number(name: str, value: object, low: int, high: int | None = None, why: str = "") -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= (high or math.inf):
        return int(value)
    allowed = f"of {low:,} or more" if high is None else f"from {low:,} to {high:,}"
    raise LogprobeError(f"{name} must be a whole number {allowed}, not {value!r}{why}.")


def share(name: str, value: object) -> float:
    if isinstance(value, Real) and 0 < float(value) <= 1:
        return float(value)
    raise LogprobeError(f"{name} must be above 0 and at most 1, not {value!r}.")


def one_of(name: str, value: Choice, allowed: Collection[str | None]) -> Choice:
    if value not in tuple(allowed):
        *others, last = filter(None, allowed)
        raise LogprobeError(f"{name} must be {', '.join(others)} or {last}, not {value!r}.")
    return value


def check_unicode(strings: Iterable[str], what: str = "Text {}") -> None:
    """`what` names a string, and may have a place for its number."""
    for number, string in enumerate(strings):
        try:
            string.encode()
        except UnicodeEncodeError as error:
            raise LogprobeError(
                f"{what.replace('{}', str(number))} holds a lone surrogate, U+{ord(string[error.start]):04X}, which is "
                "not a character. It comes from a wrong encoding or a cut string: read the source again, or remove it."
            ) from None
