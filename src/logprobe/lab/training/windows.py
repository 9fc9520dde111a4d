"""The windows that teach answers. In a pass each answer token is learned once, after as much as fits before it."""

from dataclasses import dataclass

import numpy as np

from logprobe.core.arrays import Ints, changes, owners, ranges
from logprobe.lab.training.tokens import Tokens


@dataclass(frozen=True)
class AnswerWindows:
    """Window w shows `ids[start[w]:stop[w]]` of `sequence[w]`, and teaches the answers' tokens from `taught[w]` on."""

    sequence: Ints
    start: Ints
    taught: Ints
    stop: Ints
    n_cut: int  # answers that begin in a window that lacks the start of their prompt


def answer_windows(tokens: Tokens, rooms: Ints) -> AnswerWindows:
    """`rooms` has, for each sequence, how many of its tokens fit in a window.

    A window ends with an answer, or with a piece of one that is over half a window long. Those that would all begin
    at their sequence's start are one.
    """
    assert tokens.answers is not None
    begins = tokens.answers[0::2]
    lengths = tokens.answers[1::2] - begins
    sequence = np.searchsorted(tokens.bounds, begins, "right") - 1
    n_pieces = -(-lengths // np.maximum(rooms[sequence] // 2, 1))

    answer = owners(n_pieces)
    piece = ranges(0, n_pieces)
    sequence = sequence[answer]
    taught = begins[answer] + piece * lengths[answer] // n_pieces[answer]
    stop = begins[answer] + (piece + 1) * lengths[answer] // n_pieces[answer]
    start = np.maximum(tokens.bounds[sequence], stop - rooms[sequence])
    n_cut = np.count_nonzero((piece == 0) & (start > tokens.bounds[sequence]))

    opens = changes(start)
    closes = np.roll(opens, -1)
    return AnswerWindows(sequence[opens], start[opens], taught[opens], stop[closes], int(n_cut))
