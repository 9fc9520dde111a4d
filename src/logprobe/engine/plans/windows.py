"""Plan causal scoring: a row for each window that has something to score."""

import numpy as np

from logprobe.core.arrays import Bools, Ints, bounds_of, changes, owners
from logprobe.engine.plans.plan import Plan, Reads, framed


def plan_windows(
    ids: Ints,
    bounds: Ints,
    wanted: Bools,
    *,
    window: int,
    stride: int,
    start: tuple[int, ...],
    whole: bool = False,
    from_end: bool = False,
    own: Bools | None = None,
) -> Plan:
    """Read each wanted token in the first window of its sequence that holds it.

    Sequence s is `ids[bounds[s]:bounds[s + 1]]`, and its window k begins at token k × `stride`, or `from_end`
    stops that far before its end. Without a start token a sequence's first token is not read. A row stops at its last
    read, so the last token is never fed, unless `whole` asks for all of each window.

    The tokens that are not `own` are context, and a run of own tokens after them is an answer. The first `stride`
    tokens of an answer are read in a window that stops with them, if that shows them more.
    """
    room = window - len(start)
    sequence = owners(np.diff(bounds))
    index = np.arange(len(ids)) - bounds[sequence]
    token = np.flatnonzero(wanted & (index + len(start) > 0))
    sequence = sequence[token]
    index = index[token]

    begin = np.maximum(0, (index - room) // stride + 1) * stride
    if from_end:
        length = np.diff(bounds)[sequence]
        stop = length - (length - 1 - index) // stride * stride
        begin = np.maximum(0, stop - room)
    elif own is not None and begin.any() and not own.all():
        first, stop = (edge[token] - bounds[sequence] for edge in _runs(own, bounds))
        stop = np.minimum(stop, first + stride)
        begin = np.where(index < stop, np.minimum(begin, np.maximum(0, stop - room)), begin)
    opens = changes(sequence, begin)
    starts = (bounds[sequence] + begin)[opens]
    if whole:
        ends = bounds[sequence[opens] + 1]
        stops = np.minimum(starts + room, ends)
    else:
        stops = token[np.roll(opens, -1)]

    visible = index - begin + len(start)
    reads = Reads(row=np.cumsum(opens) - 1, column=visible - 1, target=ids[token], token=token, visible=visible)
    lengths = stops - starts + len(start)
    return Plan(framed(ids, starts, stops - starts, start), bounds_of(lengths)[:-1], lengths, reads)


def _runs(own: Bools, bounds: Ints) -> tuple[Ints, Ints]:
    """Return for each token where its run of own tokens, or of context, begins and stops."""
    opens = changes(owners(np.diff(bounds)), own)
    edges = np.append(np.flatnonzero(opens), len(own))
    run = np.cumsum(opens) - 1
    return edges[run], edges[run + 1]
