"""The one loop that executes every plan: batches under a token budget, which shrinks if memory runs out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from logprobe.engine.fused_head import fused_logprobs
from logprobe.engine.network import Head, Network
from logprobe.engine.paths import Paths
from logprobe.engine.plan import Plan
from logprobe.engine.reduce import Statistics, reduce
from logprobe.engine.stages import Pass, run_batch, run_in_stages
from logprobe.errors import LogprobeError
from logprobe.models.forward import evaluating
from logprobe.models.head import LinearLogits
from logprobe.models.model import Model
from logprobe.ragged import Ints, bounds_of, ranges

Readings = dict[str, NDArray[Any]]
# From each model's head at some positions, and the position and target of each read there, to an entry for each read.
# An entry whose name begins with "total" is instead a sum over those reads.
Reader = Callable[[list[Head], Ints, Ints], dict[str, Tensor]]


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

    def reader(heads: list[Head], position: Ints, target: Ints) -> dict[str, Tensor]:
        logits = heads[0].logits(wanted.temperature, wanted.shift)
        if paths.tiling is not None and wanted.is_plain and isinstance(logits, LinearLogits):
            return {"logprob": fused_logprobs(logits, position, target, paths.tiling)}
        return reduce(logits, position, target, wanted)

    if budget is None and paths.tiling is not None and wanted.is_plain:  # then a batch is copied back in one piece
        budget = replace(usual := Budget.for_device(model.device), positions=usual.tokens)
    found = execute([(model, paths)], plan, reader, whole_rows=0, budget=budget, progress=progress)
    return found or blank_readings(0, wanted)


def execute(
    models: Sequence[tuple[Model, Paths]],
    plan: Plan,
    reader: Reader,
    *,
    whole_rows: int,
    budget: Budget | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Readings:
    """Run the plan through models in step, whose paths must batch alike, and collect what `reader` makes of them.

    `whole_rows` is how many rows of logits the reader holds at once for each position.
    """
    model, paths = models[0]
    budget = budget or Budget.for_device(model.device)
    heads = {own.head for _, own in models}
    if whole_rows or heads != {"chunked"}:
        at_once = max(1, budget.logits // (model._n_logits * max(1, whole_rows)))
        tokens = min(budget.tokens, at_once) if "full" in heads else budget.tokens
        budget = replace(budget, tokens=tokens, positions=min(budget.positions, at_once))
    n_reads = np.bincount(plan.reads.row, minlength=len(plan.lengths))
    reads_by_row, first_read = np.argsort(plan.reads.row, kind="stable"), bounds_of(n_reads)
    branched = plan.branched()
    queue = np.lexsort((-plan.lengths, branched))  # longest first, so that a lack of memory shows at once
    queue = queue[n_reads[queue] > 0]
    done, total = 0, int(plan.lengths[queue].sum())
    readings: Readings = {}

    with ExitStack() as stack:
        networks = [stack.enter_context(closing(Network(*each))) for each in models]
        for device in {network.device for network in networks}:
            stack.enter_context(evaluating(device))
        while len(queue):
            tree, longest = bool(branched[queue[0]]), int(plan.lengths[queue[0]])
            staged = tree and 0 < min(budget.stage, paths.max_keys) < longest
            rows = queue[:1] if staged else _next_batch(queue, plan.lengths, branched, paths, budget.tokens)
            reads = reads_by_row[ranges(first_read[rows], n_reads[rows])]
            if staged:
                passes = [run_in_stages(network, plan, rows[0], reads, budget.stage) for network in networks]
            else:
                passes = [run_batch(network, plan, rows, reads, tree) for network in networks]
            slots, attempt = 0, dict(readings)  # totals count only once the batch is through
            try:
                for step in _record(passes, networks, plan, reader, budget.positions, attempt):
                    slots += step
                    progress(done + slots, total)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                budget = _smaller(budget, len(rows), longest, len(reads), staged)
            else:
                done, queue, readings = done + slots, queue[len(rows) :], attempt

    if np.isnan(readings.get("logprob", 0)).any():
        names = " or ".join(dict.fromkeys(each.name for each, _ in models))
        raise LogprobeError(f"{names} returned NaN. Use float32, and if that doesn't help, check its weights.")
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
    passes: list[Iterator[Pass]], networks: list[Network], plan: Plan, reader: Reader, at_once: int, readings: Readings
) -> Iterator[int]:
    """Reduce each pass's features into `readings`, and yield the number of slots that it ran."""
    for together in zip(*passes, strict=True):
        reads, position, features, slots = together[0]
        for first in range(0, len(features), at_once):
            here = (position >= first) & (position < first + at_once)
            heads = [Head(n, own[2][first : first + at_once]) for n, own in zip(networks, together, strict=True)]
            for name, found in reader(heads, position[here] - first, plan.reads.target[reads[here]]).items():
                values = found.cpu().numpy().astype(float if found.is_floating_point() else np.int64)
                if name.startswith("total"):
                    readings[name] = readings.get(name, 0) + values
                    continue
                if name not in readings:
                    readings[name] = np.empty((len(plan.reads.row), *values.shape[1:]), values.dtype)
                readings[name][reads[here]] = values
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
