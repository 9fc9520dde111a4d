"""What goes between two parts of a text."""

from itertools import pairwise

import numpy as np

from logprobe.ragged import Ints
from logprobe.text.words import UNSPACED

_CLOSING = frozenset(",.;:!?)]" + "，。、；：！？）」』】")


def separator(left: str, right: str, joiner: str | None) -> str:
    """`joiner` if there is one. Otherwise a space, where a writer would put one."""
    if not left or not right:
        return ""
    if joiner is not None:
        return joiner
    before, after = left[-1], right[0]
    if before.isspace() or after.isspace() or after in _CLOSING:
        return ""
    return "" if not before.isascii() and UNSPACED.match(before) and UNSPACED.match(after) else " "


def join(parts: list[str], bounds: Ints, joiner: str | None) -> tuple[list[str], Ints]:
    """Text t is `parts[bounds[t]:bounds[t + 1]]` joined. Also gives the offset of each part in its text."""
    texts, starts = [], []
    for first, stop in pairwise(bounds.tolist()):
        pieces, length, last = [], 0, ""
        for part in parts[first:stop]:
            between = separator(last, part, joiner)
            pieces += [between, part]
            starts.append(length + len(between))
            length, last = starts[-1] + len(part), part or last
        texts.append("".join(pieces))
    return texts, np.array(starts, np.int64)
