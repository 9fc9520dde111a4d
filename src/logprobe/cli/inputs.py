"""What the command line gives a verb to read."""

import sys

from logprobe.errors import LogprobeError
from logprobe.text.files.sources import Typed


def sources(inputs: list[str] | None, typed: list[str] | None) -> list[str | Typed]:
    if not inputs and not typed:
        if sys.stdin.isatty():
            raise LogprobeError('There is nothing to read. Give a file, or a text: -t "The keys are here."')
        return ["-"]
    return [*(inputs or []), *([Typed(typed)] if typed else [])]
