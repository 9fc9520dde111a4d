"""Cut a plan's rows into batches under a budget."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from logprobe.core.arrays import Bools, Ints, bounds_of, ranges
from logprobe.core.errors import LogprobeError
from logprobe.engine.plans.plan import Plan
from logprobe.engine.torch.shortcuts import Shortcuts


@dataclass(frozen=True)
class Budget:
    tokens: int  # slots in a batch; a longer row still runs, alone
    stage: int  # nodes of a large tree in one pass
    positions: int  # positions at the head at once
    logits: int = 2**26  # logits at once, where the model computes them itself

    @classmethod
    def for_device(cls, device: torch.device) -> "Budget":
        if device.type == "cpu":
            return cls(tokens=2048, stage=512, positions=2048, logits=2**25)
        tokens = 32768 if device.type == "cuda" else 8192
        return cls(tokens=tokens, stage=2048, positions=8192)

    def shared(self, parts: int) -> "Budget":
        return replace(self, tokens=max(1, self.tokens // parts), positions=max(1, self.positions // parts))

    def after_running_out(self, batch: "Batch") -> "Budget":
        """A budget under which that batch's work is done in smaller steps."""
        positions = min(self.positions, len(batch.reads))
        if len(batch.rows) > 1:
            return replace(self, tokens=batch.slots // 2)
        if batch.staged and self.stage > 16:
            return replace(self, stage=self.stage // 2, positions=max(16, positions // 2))
        if positions > 16:
            return replace(self, positions=positions // 2)
        raise LogprobeError(
            f"Out of memory on a single row of {batch.longest:,} tokens. "
            "Use a smaller window, dtype bfloat16, or a device with more memory."
        )


@dataclass(frozen=True)
class Batch:
    rows: Ints
    reads: Ints  # row by row
    n_reads: Ints  # of each row
    longest: int
    branched: bool  # the rows are trees, and need a mask
    staged: bool  # it is one tree, too large for a pass

    @property
    def slots(self) -> int:
        return len(self.rows) * self.longest


def batches_of(plan: Plan, waiting: Bools, shortcuts: Shortcuts, budget: Budget) -> list[Batch]:
    """Those of the `waiting` rows. The longest come first, so that a lack of memory shows at once."""
    branched = plan.branched()
    queue = np.lexsort((-plan.lengths, branched))
    queue = queue[waiting[queue]]
    n_reads = np.bincount(plan.reads.row, minlength=len(plan.lengths))
    reads = np.argsort(plan.reads.row, kind="stable")[ranges(bounds_of(n_reads)[queue], n_reads[queue])]
    padding = budget.tokens // 24 if shortcuts.batching == "padded" else 0  # about what one more pass would cost
    batches = []
    while len(queue):
        tree = bool(branched[queue[0]])
        longest = int(plan.lengths[queue[0]])
        staged = tree and 0 < min(budget.stage, shortcuts.max_keys) < longest
        is_alone = staged or shortcuts.batching == "none"
        most_rows = 1 if is_alone else max(1, budget.tokens // longest)
        rows = queue[:most_rows]
        rows = rows[branched[rows] == tree]
        rows = rows[np.cumsum(longest - plan.lengths[rows]) <= padding]
        own, reads = np.split(reads, [n_reads[rows].sum()])
        batches.append(Batch(rows, own, n_reads[rows], longest, tree, staged))
        queue = queue[len(rows) :]
    return batches
