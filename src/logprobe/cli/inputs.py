"""What the command line gives a verb to read."""

import sys

from logprobe.core.errors import LogprobeError
from logprobe.io.tables import Typed


def sources(inputs: list[str] | None, typed: list[str] | None) -> list[str | Typed]:
    if not inputs and not typed:
        if sys.stdin.isatty():
            raise LogprobeError('There is nothing to read. Give a file, or a text: -t "The keys are here."')
        return ["-"]
    given: list[str | Typed] = [*(inputs or [])]
    if typed:
        given.append(Typed(typed))
    return given


def numbers(flag: str, typed: str | None) -> list[float]:
    try:
        return [float(each) for each in (typed or "").replace(",", " ").split()]
    except ValueError:
        raise LogprobeError(f"{flag} takes numbers with commas between them, such as 0.5,1, not {typed!r}.") from None
