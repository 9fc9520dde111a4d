"""The shortcuts that a run takes, its budget, and the batches into which these cut a plan's rows."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

import numpy as np
import torch

from logprobe.core.arrays import Bools, Ints, bounds_of, ranges
from logprobe.core.errors import LogprobeError
from logprobe.engine.plans.causal import Packing
from logprobe.engine.plans.plan import Plan, Sources

Batching = Literal["padded", "equal", "none"]  # the fastest first

_SOURCE_SHARE = 8  # each row gets a copy of its source's states, and this many of them count as one slot


@dataclass(frozen=True)
class Shortcuts:
    """The probe's choice for a model. With the defaults, each row runs alone through the model's own forward pass."""

    # "equal" batches rows of one length. "padded" also pads on the right, and leaves out a sequence's last token.
    batching: Batching = "none"
    # "own" runs the model's head only where it is read. "chunked" also never holds a whole row of logits.
    head: Literal["full", "own", "chunked"] = "full"
    tiling: int | None = None  # if set, plain scores come from the chunked head's Triton kernel, in this tiling
    fused: bool = False  # slow activations and norms are swapped for equal ones
    onednn: bool = False  # linear layers and the head multiply through oneDNN, in all but the shortest runs
    terms: int = 0  # if set, float32 products are made of this many in bfloat16
    streamed: bool = False  # the weights don't fit on the device, so batches are large and each block is fetched ahead
    narrowed: tuple[str, ...] = ()  # late layers that are computed only where a score is read
    packing: Packing = field(default_factory=Packing)
    max_keys: int = 0  # if set, a large tree runs in stages, with its trunk cached and at most this many keys in all
    encoded_once: bool = False  # an image or a recording goes through its encoder once for all its rows
    cached_prompts: bool = False  # so does all up to its last token through the model, and rows go on from the cache

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Shortcuts":
        return replace(cls(**stored), narrowed=tuple(stored["narrowed"]), packing=Packing(**stored["packing"]))

    @property
    def packing_if_padded(self) -> Packing | None:
        return self.packing if self.batching == "padded" else None

    def in_step_with(self, others: list["Shortcuts"]) -> "Shortcuts":
        """Return these shortcuts with the batching that all the models can take, so that they can run one plan."""
        batching = max((each.batching for each in [self, *others]), key=get_args(Batching).index)
        max_keys = min(each.max_keys for each in [self, *others])
        cached_prompts = all(each.cached_prompts for each in [self, *others])
        streamed = any(each.streamed for each in others)
        return replace(self, batching=batching, max_keys=max_keys, cached_prompts=cached_prompts, streamed=streamed)

    def describe(self) -> str:
        batching = {"none": "one row at a time", "equal": "equal-length batches", "padded": "padded batches"}
        heads = {"full": "full logits", "own": "model's own head", "chunked": "chunked head"}
        taken = {
            batching[self.batching]: True,
            "media encoded once": self.encoded_once,
            "cached prompts": self.cached_prompts,
            "prefix trees": self.packing.max_path,
            "cached trunks": self.max_keys,
            "narrowed last layer": self.narrowed,
            "fused layers": self.fused,
            heads[self.head]: True,
            "oneDNN products": self.onednn,
            f"products in {self.terms} terms of bfloat16": self.terms,
            "streamed layers": self.streamed,
            "Triton kernel": self.tiling is not None,
        }
        return ", ".join(name for name, is_taken in taken.items() if is_taken)


@dataclass(frozen=True)
class Batch:
    """Rows of a plan that run together."""

    rows: Ints
    reads: Ints  # row by row
    n_reads: Ints  # for each row
    longest: int
    branched: bool  # the rows are trees, and need a mask
    staged: bool  # it is one tree, too large for a pass
    sources: Ints | None = None  # an encoder-decoder's sources that are encoded together, in ascending order

    @property
    def slots(self) -> int:
        return len(self.rows) * self.longest


@dataclass(frozen=True)
class Budget:
    """How much is computed at once."""

    tokens: int  # slots in a batch; a longer row still runs, alone
    stage: int  # nodes of a large tree in one pass
    positions: int  # positions at the head at once
    logits: int = 2**26  # logits at once, where the model computes them itself

    @classmethod
    def for_device(cls, device: torch.device) -> "Budget":
        if device.type == "cpu":
            return cls(tokens=2048, stage=512, positions=2048, logits=2**25)
        return cls(tokens=32768 if device.type == "cuda" else 8192, stage=2048, positions=8192)

    def enlarged(self, fitting: int) -> "Budget":
        """Return a budget for streamed layers, which are fetched once for each pass. `fitting` tokens have room."""
        tokens = min(max(self.tokens, fitting), 4 * self.tokens)
        return Budget(tokens, min(tokens, 4096), tokens, self.logits * tokens // self.tokens)

    def divided(self, parts: int) -> "Budget":
        return replace(self, tokens=max(1, self.tokens // parts), positions=max(1, self.positions // parts))

    def after_running_out(self, batch: Batch) -> "Budget":
        """Return a budget under which that batch's work is done in smaller steps, or raise if there is none."""
        positions = min(self.positions, len(batch.reads))
        if batch.sources is not None and max(len(batch.rows), len(batch.sources)) > 1:
            return replace(self, tokens=self.tokens // 2)  # either the encoder or the decoder may have run out
        if len(batch.rows) > 1:
            return replace(self, tokens=batch.slots // 2)
        if batch.staged and self.stage > 16:
            return replace(self, stage=self.stage // 2, positions=max(16, positions // 2))
        if positions > 16:
            return replace(self, positions=positions // 2)
        raise LogprobeError(
            "Out of memory on a single row of {count:token}. "
            "Use a smaller window, dtype bfloat16, or a device with more memory.",
            kind="out of memory",
            count=batch.longest,
            option="window",
        )


def make_batches(plan: Plan, waiting: Bools, shortcuts: Shortcuts, budget: Budget) -> list[Batch]:
    """Cut the `waiting` rows into batches. The longest come first, so that a lack of memory shows at once."""
    branched = plan.branched()
    group = branched.astype(np.int64)  # a batch holds rows of one group
    least_width = np.zeros(len(group), np.int64)
    source_groups: list[Ints] = []
    if plan.sources is not None:
        source_groups, group = _group_sources(plan.sources, waiting, shortcuts, budget)
        least_width = np.diff(plan.sources.bounds)[plan.sources.of_row] // _SOURCE_SHARE
    queue = np.lexsort((-plan.lengths, group))
    queue = queue[waiting[queue]]
    n_reads = np.bincount(plan.reads.row, minlength=len(plan.lengths))
    reads = np.argsort(plan.reads.row, kind="stable")[ranges(bounds_of(n_reads)[queue], n_reads[queue])]
    batches = []
    while len(queue):
        first = queue[0]
        longest = int(plan.lengths[first])
        staged = bool(branched[first]) and 0 < min(budget.stage, shortcuts.max_keys) < longest
        rows = queue[:1] if staged else _fill(queue, plan.lengths, shortcuts, budget, least_width[first])
        rows = rows[group[rows] == group[first]]
        own, reads = np.split(reads, [n_reads[rows].sum()])
        sources = source_groups[group[first]] if source_groups else None
        batches.append(Batch(rows, own, n_reads[rows], longest, bool(branched[first]), staged, sources))
        queue = queue[len(rows) :]
    return batches


def _group_sources(sources: Sources, waiting: Bools, shortcuts: Shortcuts, budget: Budget) -> tuple[list[Ints], Ints]:
    """Return the groups of sources that are encoded together, the longest first, and the group of each row."""
    lengths = np.diff(sources.bounds)
    queue = np.unique(sources.of_row[waiting])
    if sources.prompts:  # each runs alone, and those that share an image are neighbours
        return list(queue[:, None]), np.searchsorted(queue, sources.of_row)
    queue = queue[np.argsort(-lengths[queue], kind="stable")]
    groups: list[Ints] = []
    group_of_source = np.zeros(len(lengths), np.int64)
    while len(queue):
        together = _fill(queue, lengths, shortcuts, budget)
        group_of_source[together] = len(groups)
        groups.append(np.sort(together))
        queue = queue[len(together) :]
    return groups, group_of_source[sources.of_row]


def _fill(queue: Ints, lengths: Ints, shortcuts: Shortcuts, budget: Budget, least_width: int = 0) -> Ints:
    """Return the first items of the queue, as many as fit in a batch that is as long as the first."""
    longest = lengths[queue[0]]
    items = queue[: 1 if shortcuts.batching == "none" else max(1, budget.tokens // max(1, longest, least_width))]
    padding = budget.tokens // 24 if shortcuts.batching == "padded" else 0  # about what one more pass would cost
    return items[np.cumsum(abs(longest - lengths[items])) <= padding]
