"""A `Plan` is the one description of work that a back end takes: rows to run and positions to read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from logprobe.core.arrays import Bools, Ints, changes, owners, ranges
from logprobe.inputs.tokens.encoding import MediaPrompt


@dataclass(frozen=True)
class Reads:
    """Read i is the log-probability of `target[i]` in the prediction made at `row[i]`, `column[i]`."""

    row: Ints
    column: Ints
    target: Ints
    token: Ints  # which of the planner's input tokens this scores
    visible: Ints  # how many tokens the prediction rests on


@dataclass(frozen=True)
class Masks:
    """Row r shows `mask_id` in the columns `columns[bounds[r]:bounds[r + 1]]`."""

    columns: Ints
    bounds: Ints
    mask_id: int


@dataclass(frozen=True)
class Trees:
    """Rows as prefix trees in depth-first order, with an entry for each slot of the pool.

    Column i attends to column j where j <= i < reach[j], and has the position `depth[i]`.
    """

    depth: Ints
    reach: Ints


@dataclass(frozen=True)
class Sources:
    """An encoder-decoder's sources. Row r follows source s = `of_row[r]`, which is `ids[bounds[s]:bounds[s + 1]]`."""

    ids: Ints
    bounds: Ints
    of_row: Ints
    # With images or recordings, source s is prompts[s] and has no ids. A row's first column is its prompt's last.
    prompts: Sequence[MediaPrompt] = ()


@dataclass(frozen=True)
class Plan:
    """Row r is `pool[starts[r]:starts[r] + lengths[r]]`. Rows may overlap, so masked copies take no room."""

    pool: Ints
    starts: Ints
    lengths: Ints
    reads: Reads
    masks: Masks | None = None
    trees: Trees | None = None
    sources: Sources | None = None

    def slots(self, rows: Ints) -> Ints:
        """Return the rows' indices into the pool, [rows, longest]. A shorter row is padded with its last slot."""
        lengths = self.lengths[rows, None]
        return self.starts[rows, None] + np.minimum(np.arange(lengths.max()), lengths - 1)

    def ids(self, rows: Ints) -> Ints:
        """Return the token ids that the model is fed, [rows, longest]."""
        ids = self.pool[self.slots(rows)]
        if self.masks is not None:
            first = self.masks.bounds[rows]
            counts = self.masks.bounds[rows + 1] - first
            ids[owners(counts), self.masks.columns[ranges(first, counts)]] = self.masks.mask_id
        return ids

    def rows_with_reads(self) -> Bools:
        """Return which rows are read at all. The others need not run."""
        return np.bincount(self.reads.row, minlength=len(self.lengths)) > 0

    def branched(self) -> Bools:
        """Return which rows are trees with more than one leaf. The others need no attention mask."""
        if self.trees is None:
            return np.zeros(len(self.lengths), bool)
        return np.asarray(self.trees.depth[self.starts + self.lengths - 1] != self.lengths - 1)

    def sub_plans(self, slots: int) -> Iterator["Plan"]:
        """Yield the same work as several plans of about `slots` tokens each, from the first row to the last."""
        return (step for _, step in self.indexed_sub_plans(slots))

    def indexed_sub_plans(self, slots: int) -> Iterator[tuple[Ints, "Plan"]]:
        """Yield each sub-plan with the indices of its reads."""
        cost = np.where(self.rows_with_reads(), self.lengths, 0)
        step = ((np.cumsum(cost) - cost) // slots)[self.reads.row]
        order = np.argsort(step, kind="stable")
        for reads in np.split(order, np.flatnonzero(changes(step[order])))[1:]:
            yield reads, replace(self, reads=Reads(*(column[reads] for column in vars(self.reads).values())))

    def reads_by_row(self) -> dict[int, Ints]:
        """Return the reads of each row that has any, from its start to its end. The longest rows come first."""
        row = self.reads.row
        order = np.lexsort((self.reads.column, row, -self.lengths[row]))
        return {int(row[own[0]]): own for own in np.split(order, np.flatnonzero(changes(row[order])))[1:]}


def frame_rows(ids: Ints, starts: Ints, lengths: Ints, prefix: tuple[int, ...], suffix: tuple[int, ...] = ()) -> Ints:
    """Return a pool of the given stretches of `ids`, each between `prefix` and `suffix`."""
    sizes = lengths + len(prefix) + len(suffix)
    ends = np.cumsum(sizes)
    pool = np.empty(sizes.sum(), np.int64)
    pool[ranges(ends - sizes + len(prefix), lengths)] = ids[ranges(starts, lengths)]
    pool[(ends - sizes)[:, None] + np.arange(len(prefix))] = prefix
    pool[(ends - len(suffix))[:, None] + np.arange(len(suffix))] = suffix
    return pool
