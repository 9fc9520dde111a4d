"""The one loop that executes every plan: batches under a token budget, which shrinks if memory runs out."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from logprobe.engine.network import Network
from logprobe.engine.paths import Paths
from logprobe.engine.plan import Plan
from logprobe.engine.reduce import Statistics, reduce
from logprobe.engine.stages import Pass, run_batch, run_in_stages
from logprobe.errors import LogprobeError
from logprobe.models.forward import evaluating
from logprobe.models.model import Model
from logprobe.ragged import Ints, bounds_of, ranges

Readings = dict[str, NDArray[Any]]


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
        return cls(tokens=32768 if device.type == "cuda" else 8192, stage=2048, positions=8192)


def run(
    model: Model,
    paths: Paths,
    plan: Plan,
    wanted: Statistics,
    *,
    budget: Budget | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Readings:
    """What `reduce` reports, for every read of the plan in its order. `progress` is told the slots done and in all."""
    budget = budget or Budget.for_device(model.device)
    if paths.head != "chunked":
        at_once = max(1, budget.logits // model._n_logits)
        tokens = min(budget.tokens, at_once) if paths.head == "full" else budget.tokens
        budget = replace(budget, tokens=tokens, positions=min(budget.positions, at_once))
    n_reads = np.bincount(plan.reads.row, minlength=len(plan.lengths))
    reads_by_row, first_read = np.argsort(plan.reads.row, kind="stable"), bounds_of(n_reads)
    branched = plan.branched()
    queue = np.lexsort((-plan.lengths, branched))  # longest first, so that a lack of memory shows at once
    queue = queue[n_reads[queue] > 0]
    done, total = 0, int(plan.lengths[queue].sum())
    readings = blank_readings(len(plan.reads.row), wanted)

    with closing(Network(model, paths)) as network, evaluating(network.device):
        while len(queue):
            tree, longest = bool(branched[queue[0]]), int(plan.lengths[queue[0]])
            staged = tree and 0 < min(budget.stage, paths.max_keys) < longest
            rows = queue[:1] if staged else _next_batch(queue, plan.lengths, branched, paths, budget.tokens)
            reads = reads_by_row[ranges(first_read[rows], n_reads[rows])]
            if staged:
                passes = run_in_stages(network, plan, rows[0], reads, budget.stage)
            else:
                passes = run_batch(network, plan, rows, reads, tree)
            slots = 0
            try:
                for step in _record(passes, network, plan, wanted, budget.positions, readings):
                    slots += step
                    progress(done + slots, total)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                budget = _smaller(budget, len(rows), longest, len(reads), staged)
            else:
                done, queue = done + slots, queue[len(rows) :]

    if np.isnan(readings["logprob"]).any():
        raise LogprobeError(f"{model.name} returned NaN. Use float32, and if that doesn't help, check its weights.")
    return readings


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return any(sign in str(error) for sign in ("out of memory", "can't allocate memory", "not enough memory"))


def _next_batch(queue: Ints, lengths: Ints, branched: NDArray[np.bool_], paths: Paths, tokens: int) -> Ints:
    longest = lengths[queue[0]]
    rows = queue[: 1 if paths.batching == "none" else max(1, tokens // longest)]
    rows = rows[branched[rows] == branched[rows[0]]]
    allowed = tokens // 24 if paths.batching == "padded" else 0  # about what one more pass would cost
    return rows[np.cumsum(longest - lengths[rows]) <= allowed]


def _record(
    passes: Iterator[Pass], network: Network, plan: Plan, wanted: Statistics, at_once: int, readings: Readings
) -> Iterator[int]:
    """Reduce each pass's features into `readings`, and yield the number of slots that it ran."""
    for reads, position, features, slots in passes:
        for first in range(0, len(features), at_once):
            here = (position >= first) & (position < first + at_once)
            logits = network.logits(features[first : first + at_once], wanted.temperature)
            for name, values in reduce(logits, position[here] - first, plan.reads.target[reads[here]], wanted).items():
                readings[name][reads[here]] = values.cpu().numpy()
        yield slots


def _smaller(budget: Budget, rows: int, longest: int, reads: int, staged: bool) -> Budget:
    """A budget under which the work that just ran out of memory is done in smaller steps."""
    positions = min(budget.positions, reads)
    if rows > 1:
        return replace(budget, tokens=rows * longest // 2)
    if staged and budget.stage > 16:
        return replace(budget, stage=budget.stage // 2, positions=max(16, positions // 2))
    if positions > 16:
        return replace(budget, positions=positions // 2)
    raise LogprobeError(
        f"Out of memory on a single row of {longest:,} tokens. "
        "Use a smaller window, dtype bfloat16, or a device with more memory."
    )


def blank_readings(n: int, wanted: Statistics) -> Readings:
    readings: Readings = {"logprob": np.full(n, np.nan)}
    if wanted.entropy:
        readings["entropy"] = np.empty(n)
    if wanted.rank:
        readings["rank"] = np.empty(n, np.int64)
    if wanted.top_k:
        readings["top_ids"] = np.empty((n, wanted.top_k), np.int64)
        readings["top_logprobs"] = np.empty((n, wanted.top_k))
    if wanted.classes is not None:
        readings["class_logprobs"] = np.empty((n, wanted.n_classes))
    return readings
