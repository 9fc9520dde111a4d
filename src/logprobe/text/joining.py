"""What goes between two parts of a text."""

import re
from itertools import pairwise

import numpy as np

from logprobe.ragged import Ints
from logprobe.text.words import UNSPACED

_CLOSING = frozenset(",.;:!?)]" + "，。、；：！？）」』】")
_CLINGS_LEFT = re.compile(r"(?i)(['’](s|re|ve|d|ll|m|t)?|n['’]t|[\"”»])(?!\w)|[-/%…]")
_CLINGS_RIGHT = re.compile(r"([-/(\[“‘«$]|(^|\s)[\"'])\Z")


def separator(left: str, right: str, joiner: str | None) -> str:
    """`joiner` if there is one. Otherwise a space, where a writer would put one."""
    if not left or not right:
        return ""
    if joiner is not None:
        return joiner
    before = left[-1]
    after = right[0]
    if before.isspace() or after.isspace() or after in _CLOSING:
        return ""
    return "" if not before.isascii() and UNSPACED.match(before) and UNSPACED.match(after) else " "


def marker_separator(left: str, right: str, joiner: str | None, spaced: bool) -> str:
    """What replaces a region marker. A space typed beside it stays, and "John*'s" gets none."""
    if spaced:
        return separator(left, right, joiner or None)
    clings = _CLINGS_LEFT.match(right) or _CLINGS_RIGHT.search(left[-2:])
    return "" if joiner is None and clings else separator(left, right, joiner)


def join(
    parts: list[str], bounds: Ints, joiner: str | None, spaced: list[bool] | None = None
) -> tuple[list[str], Ints]:
    """Text t is `parts[bounds[t]:bounds[t + 1]]` joined. Also gives the offset of each part in its text.

    For marked regions, `spaced` says whether whitespace stood at the marker before each.
    """
    texts = []
    starts = []
    for first, stop in pairwise(bounds.tolist()):
        pieces = []
        length = 0
        last = ""  # the latest part that is not empty
        for i, part in enumerate(parts[first:stop], first):
            if spaced is None:
                between = separator(last, part, joiner)
            else:
                between = marker_separator(last, part, joiner, spaced[i])
            pieces += [between, part]
            length += len(between)
            starts.append(length)
            length += len(part)
            last = part or last
        texts.append("".join(pieces))
    return texts, np.array(starts, np.int64)
