"""A plan's trees as numbered sequences that share tokens, which is how llama.cpp's cache shares a prefix."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from logprobe.core.arrays import Ints, ranges
from logprobe.engine.plans.plan import Plan


@dataclass(frozen=True)
class Branch:
    """The slots from where a leaf's path leaves that of the leaf before it, to the leaf."""

    start: int
    stop: int
    n_shared: int  # tokens, with the path before


@dataclass(frozen=True)
class Group:
    """Branches that are in the cache together. The token in `slots[i]` is in sequences `first[i]` to `last[i]`."""

    slots: Ints
    positions: Ints
    first: Ints
    last: Ints
    inherited: list[int]  # for each sequence, how many tokens it takes from the last sequence of the group before


def groups_of(plan: Plan, rows: list[int], *, sequences: int, tokens: int, cells: int) -> Iterator[Group]:
    """Each has at most so many `sequences`, stops growing at `tokens` new ones, and fits into the cache's `cells`."""
    branches: list[Branch] = []
    size = 0
    for branch in (each for row in rows for each in _branches(plan, row)):
        length = branch.stop - branch.start
        if branches and (len(branches) == sequences or size + length > min(tokens, cells - branches[0].n_shared)):
            yield _group(branches)
            branches = []
            size = 0
        branches.append(branch)
        size += length
    if branches:
        yield _group(branches)


def _branches(plan: Plan, row: int) -> list[Branch]:
    start = int(plan.starts[row])
    stop = start + int(plan.lengths[row])
    if plan.trees is None:
        return [Branch(start, stop, 0)]
    depth = plan.trees.depth
    firsts = (start + np.flatnonzero(np.diff(depth[start:stop], prepend=0) != 1)).tolist()
    return [Branch(first, end, int(depth[first])) for first, end in zip(firsts, [*firsts[1:], stop], strict=True)]


def _group(branches: list[Branch]) -> Group:
    shared = np.array([branch.n_shared for branch in branches])
    starts = np.array([branch.start for branch in branches])
    lengths = np.array([branch.stop for branch in branches]) - starts
    positions = ranges(shared, lengths)
    first = np.repeat(np.arange(len(branches)), lengths)
    last = first.copy()
    for number in range(1, len(branches)):
        last[(last == number - 1) & (positions < shared[number])] = number
    return Group(ranges(starts, lengths), positions, first, last, np.minimum.accumulate(shared).tolist())
