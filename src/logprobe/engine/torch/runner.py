"""The one loop that executes every plan: batches under a token budget, which shrinks if memory runs out."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from logprobe.core.arrays import Bools, Ints
from logprobe.engine.plans.plan import Plan
from logprobe.engine.protocol import LogitRows, ModelOutput, OutputRequest, ProgressCallback, ignore_progress
from logprobe.engine.torch.batches import Batch, Budget, batches_of
from logprobe.engine.torch.forward import exact_inference
from logprobe.engine.torch.fused_head import fused_logprobs
from logprobe.engine.torch.head import LinearLogits
from logprobe.engine.torch.lanes import LANES, evenly_shared, in_lanes, suits_lanes
from logprobe.engine.torch.network import Head, Network
from logprobe.engine.torch.products import Products
from logprobe.engine.torch.reduce import reduce
from logprobe.engine.torch.reference import blame_length
from logprobe.engine.torch.shortcuts import Shortcuts
from logprobe.engine.torch.stages import passes_of

if TYPE_CHECKING:
    from logprobe.engine.torch.backend import TorchBackend

_WORTH_PACKING = 256  # slots
_LOGITS_HANDED_OVER = 2**23
# The CPU's allocator and MPS raise a plain RuntimeError.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "Invalid buffer size", "MTLBuffer")

# From each model's head at some positions, and the position and target of each read there, to an entry for each read.
# An entry whose name begins with "total" is instead a sum over those reads.
Reader = Callable[[list[Head], Ints, Ints], dict[str, Tensor]]
Rewire = Callable[["TorchBackend", Shortcuts, Products | None], Network]

# A pass's slots, and for each call of the reader: the reads, and what it made of them.
_Step = tuple[int, list[tuple[Ints, ModelOutput]]]


def read_statistics(
    backend: "TorchBackend",
    plan: Plan,
    wanted: OutputRequest,
    *,
    budget: Budget | None = None,
    report: ProgressCallback = ignore_progress,
) -> ModelOutput:
    """What `reduce` reports, for every read of the plan."""
    is_plain = not (wanted.entropy or wanted.variance or wanted.rank or wanted.top_k) and wanted.classes is None
    tiling = backend.shortcuts.tiling if is_plain else None
    shift = backend.shift if wanted.shifted else None

    def reader(heads: list[Head], position: Ints, target: Ints) -> dict[str, Tensor]:
        logits = heads[0].logits(wanted.temperature, shift)
        if tiling is not None and isinstance(logits, LinearLogits):
            return {"logprob": fused_logprobs(logits, position, target, tiling)}
        return reduce(logits, position, target, wanted)

    if budget is None and tiling is not None:  # then a batch is copied back in one piece
        usual = Budget.for_device(backend.device)
        budget = replace(usual, positions=usual.tokens)
    return run_plan([backend], plan, reader, whole_rows=0, budget=budget, report=report)


def run_plan(
    backends: Sequence["TorchBackend"],
    plan: Plan,
    reader: Reader,
    *,
    whole_rows: int,
    budget: Budget | None = None,
    report: ProgressCallback = ignore_progress,
    rewire: Rewire = Network,
) -> ModelOutput:
    """Run the plan through models in step, whose shortcuts must batch alike, and collect what `reader` makes of them.

    `whole_rows` is how many rows of logits the reader holds at once for each position.
    """
    first = backends[0]
    budget = budget or Budget.for_device(first.device)
    heads = {each.shortcuts.head for each in backends}
    if whole_rows or heads != {"chunked"}:
        at_once = max(1, budget.logits // (first.n_logits * max(1, whole_rows)))
        tokens = min(budget.tokens, at_once) if "full" in heads else budget.tokens
        budget = replace(budget, tokens=tokens, positions=min(budget.positions, at_once))
    waiting = np.bincount(plan.reads.row, minlength=len(plan.lengths)) > 0
    done = 0
    total = int(plan.lengths[waiting].sum())
    readings: ModelOutput = {}
    together = total >= budget.tokens and all(suits_lanes(each.module) for each in backends)
    products = Products() if total >= _WORTH_PACKING and any(each.shortcuts.onednn for each in backends) else None
    while waiting.any():
        share = budget.shared(LANES) if together else budget
        batches = batches_of(plan, waiting, first.shortcuts, share)
        with closing(_schedule(backends, plan, batches, reader, budget, together, products, rewire)) as scheduled:
            for batch, steps in scheduled:
                slots = 0
                attempt = dict(readings)  # totals count only once the batch is through
                try:
                    for step, found in steps:
                        _record(found, attempt, len(plan.reads.row))
                        slots += step
                        report(done + slots, total)
                except Exception as error:
                    if not is_out_of_memory(error):
                        for backend in backends:
                            blame_length(backend, batch.longest, error)
                        raise
                    budget = share if together else budget.after_running_out(batch)
                    together = False
                    products = None
                    break
                done += slots
                readings = attempt
                waiting[batch.rows] = False
    return readings


def logits_of(backend: "TorchBackend", plan: Plan) -> Iterator[LogitRows]:
    """Whole rows, for another engine to be compared with."""
    budget = Budget.for_device(backend.device)
    at_once = max(1, _LOGITS_HANDED_OVER // backend.n_logits)
    waiting = np.bincount(plan.reads.row, minlength=len(plan.lengths)) > 0
    batches = sorted(batches_of(plan, waiting, backend.shortcuts, budget), key=lambda batch: -batch.longest)
    with closing(Network(backend, backend.shortcuts)) as network:
        passes = chain.from_iterable(passes_of(network, plan, batch, budget.stage) for batch in batches)
        while True:
            with exact_inference(network.device):
                each = next(passes, None)
            if each is None:
                return
            for first in range(0, len(each.reads), at_once):
                part = slice(first, first + at_once)
                with exact_inference(network.device):
                    logits = Head(network, each.features[each.position[part]]).logits(shift=backend.shift)
                    rows = logits.block(slice(None)).cpu().numpy()
                yield each.reads[part], rows


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return any(sign in str(error) for sign in _OUT_OF_MEMORY)


def _schedule(
    backends: Sequence["TorchBackend"],
    plan: Plan,
    batches: list[Batch],
    reader: Reader,
    budget: Budget,
    together: bool,
    products: Products | None,
    rewire: Rewire,
) -> Generator[tuple[Batch, Iterator[_Step]], None, None]:
    """Each batch, with its steps. A long row gets all threads, and so does a batch that would leave a lane idle."""
    share = budget.shared(LANES)
    narrow = [batch for batch in batches if together and not batch.staged and batch.longest <= share.tokens]
    narrow.sort(key=lambda batch: -batch.slots)
    narrow = narrow[: evenly_shared([batch.slots for batch in narrow])]
    taken = set(map(id, narrow))
    with ExitStack() as stack:

        def networks() -> list[Network]:
            return [stack.enter_context(closing(rewire(each, each.shortcuts, products))) for each in backends]

        def stop() -> None:
            for network in chain(*lanes):
                network.interrupt()

        def next_steps() -> Iterator[_Step]:
            yield from next(results)

        own = networks()
        yield from ((batch, _steps(own, plan, batch, reader, budget)) for batch in batches if id(batch) not in taken)
        if narrow:
            lanes = [own, *(networks() for _ in range(LANES - 1))]
            results = in_lanes(lambda lane, batch: list(_steps(lane, plan, batch, reader, share)), lanes, narrow, stop)
            stack.enter_context(closing(results))
            yield from ((batch, next_steps()) for batch in narrow)


def _steps(networks: list[Network], plan: Plan, batch: Batch, reader: Reader, budget: Budget) -> Iterator[_Step]:
    passes = zip(*(passes_of(network, plan, batch, budget.stage) for network in networks), strict=True)

    def step() -> _Step | None:
        if (each := next(passes, None)) is None:
            return None
        reads, position, features, slots = each[0]
        found = []
        for first in range(0, len(features), budget.positions):
            stop = first + budget.positions
            here: slice | Bools = slice(None)
            if len(features) > budget.positions:
                here = (position >= first) & (position < stop)
            heads = [Head(network, own.features[first:stop]) for network, own in zip(networks, each, strict=True)]
            tensors = reader(heads, position[here] - first, plan.reads.target[reads[here]])
            found.append((reads[here], {name: tensor.cpu().numpy() for name, tensor in tensors.items()}))
        return slots, found

    while True:
        with exact_inference(*(network.device for network in networks)):
            made = step()
        if made is None:
            return
        yield made


def _record(found: list[tuple[Ints, ModelOutput]], readings: ModelOutput, n_reads: int) -> None:
    for reads, entries in found:
        for name, values in entries.items():
            kind = float if values.dtype.kind == "f" else np.int64
            if name.startswith("total"):
                readings[name] = readings.get(name, 0) + values.astype(kind)
                continue
            if name not in readings:
                readings[name] = np.empty((n_reads, *values.shape[1:]), kind)
            readings[name][reads] = values
