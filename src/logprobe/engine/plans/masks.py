"""Plan masked scoring: a copy of a window for each set of tokens to hide."""

from dataclasses import dataclass, replace

import numpy as np

from logprobe.core.arrays import Bools, Ints, bounds_of, changes, owners, ranges
from logprobe.engine.plans.plan import Masks, Plan, Reads, frame_rows

# Copies of different texts coincide when the texts differ in one word, and such texts are short.
_LONGEST_COMPARED = 64


@dataclass(frozen=True)
class Framing:
    """The windows into which sequences are cut, and the tokens that the model expects around and inside each."""

    window: int
    stride: int
    prefix: tuple[int, ...]
    suffix: tuple[int, ...]
    mask_id: int

    @property
    def room(self) -> int:
        return self.window - len(self.prefix) - len(self.suffix)


def plan_words(ids: Ints, bounds: Ints, token: Ints, word: Ints, method: str, framing: Framing) -> Plan:
    """Read each of the ascending `token`s with itself, the rest of its word or all of its word hidden.

    `word` numbers the tokenizer's words, and ascends through all sequences.
    """
    start, stop = _central_windows(bounds, token, framing)
    low = np.searchsorted(word, word[token], "left") if method == "whole-word" else token
    high = token + 1 if method == "original" else np.searchsorted(word, word[token], "right")
    low = np.maximum(low, start)
    high = np.minimum(high, stop)
    opens = changes(start, low, high)
    counts = (high - low)[opens]
    return _plan_copies(ids, token, start, stop, opens, ranges(low[opens], counts), counts, framing)


def plan_draws(ids: Ints, bounds: Ints, token: Ints, draw: Ints, framing: Framing) -> Plan:
    """Hide all the tokens of one draw at once, and read each. A token is listed once for each draw that it is in."""
    hidden = np.sort(draw * len(ids) + token)
    draw, token = np.divmod(hidden, max(len(ids), 1))
    start, stop = _central_windows(bounds, token, framing)
    opens = changes(draw, start)
    low = np.searchsorted(hidden, (draw * len(ids) + start)[opens])
    high = np.searchsorted(hidden, (draw * len(ids) + stop)[opens])
    counts = high - low
    return _plan_copies(ids, token, start, stop, opens, token[ranges(low, counts)], counts, framing)


def _central_windows(bounds: Ints, token: Ints, framing: Framing) -> tuple[Ints, Ints]:
    """Return the start and stop of the window that holds each token nearest to its centre; the earlier on a tie."""
    room = framing.room
    stride = framing.stride
    sequence = np.searchsorted(bounds, token, "right") - 1
    first = bounds[sequence]
    end = bounds[sequence + 1]
    n_steps = np.maximum(0, -((room - (end - first)) // stride))  # rounded up
    last = first + n_steps * stride
    # Twice the distance to a centre is a whole number, so the comparisons are exact.
    nearest = (2 * (token - first) - room + stride) // (2 * stride)
    start = np.clip(first + nearest * stride, first, last)
    # The last window may be short, which moves its centre back.
    nearer = np.abs(2 * token - (last + end - 1)) < np.abs(2 * token - (2 * start + room - 1))
    start = np.where((token >= last) & nearer, last, start)
    return start, np.minimum(start + room, end)


def _plan_copies(
    ids: Ints, token: Ints, start: Ints, stop: Ints, opens: Bools, hidden: Ints, counts: Ints, framing: Framing
) -> Plan:
    """Return a plan with a row wherever `opens`. Row r hides the next `counts[r]` tokens of `hidden`."""
    window_start, first, window = np.unique(start[opens], return_index=True, return_inverse=True)
    content = stop[opens][first] - window_start
    sizes = content + len(framing.prefix) + len(framing.suffix)
    row = np.cumsum(opens) - 1
    column_of_zero = len(framing.prefix) - start
    plan = Plan(
        pool=frame_rows(ids, window_start, content, framing.prefix, framing.suffix),
        starts=bounds_of(sizes)[window],
        lengths=sizes[window],
        reads=Reads(row, token + column_of_zero, ids[token], token, visible=(sizes[window] - counts)[row]),
        masks=Masks(hidden + column_of_zero[opens][owners(counts)], bounds_of(counts), framing.mask_id),
    )
    return _merge_equal_rows(plan)


def _merge_equal_rows(plan: Plan) -> Plan:
    """Point reads at the first of equal rows. The runner skips the rows that nothing reads."""
    first_equal = np.arange(len(plan.lengths))
    for length in np.unique(plan.lengths[plan.lengths <= _LONGEST_COMPARED]):
        rows = np.flatnonzero(plan.lengths == length)
        keys = plan.ids(rows).astype(np.int32).view(f"V{4 * length}")[:, 0]
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        first_equal[rows] = rows[first[inverse]]
    return replace(plan, reads=replace(plan.reads, row=first_equal[plan.reads.row]))
