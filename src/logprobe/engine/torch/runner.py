"""The one loop that runs every plan: batches under a token budget, which shrinks if memory runs out."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor

from logprobe.core.arrays import Bools, Ints
from logprobe.core.errors import LogprobeError, first_line
from logprobe.engine.plans.plan import Plan
from logprobe.engine.protocol import Backend, LogitRows, ModelOutput, OutputRequest, ProgressCallback, ignore_progress
from logprobe.engine.reduce import log_softmax, probabilities, reduce_models, store, whole_rows
from logprobe.engine.torch.architecture import GIVEN, TRIAL_LENGTH
from logprobe.engine.torch.batches import Batch, Budget, make_batches
from logprobe.engine.torch.head import LinearLogits, LogitShift
from logprobe.engine.torch.lanes import LANES, count_evenly_shared, run_in_lanes, suits_lanes
from logprobe.engine.torch.lazy import is_plain
from logprobe.engine.torch.media import network_for
from logprobe.engine.torch.modules import is_out_of_memory
from logprobe.engine.torch.network import ModuleBackend, Network, Pass
from logprobe.engine.torch.numerics import exact_inference
from logprobe.engine.torch.products import Products

_WORTH_PACKING = 256  # slots in a plan, from which on oneDNN's packed weights save time
_LOGITS_HANDED_OVER = 2**23
_MOST_HELD = 64  # results that wait on a GPU, since each copy to the host makes the two wait for one another

Item = TypeVar("Item")
Head = tuple[Network, Tensor]  # a model, and its features at some positions
# A reader takes each model's head, and the position and target of each read. It returns arrays with an entry for each
# read, or under a name that begins with "total", a sum over the reads.
Reader = Callable[[list[Head], Ints, Ints], dict[str, Tensor]]
MakeNetwork = Callable[[ModuleBackend, Products], Network]
# A step is a pass's slots, and the reads and the result of each call of the reader.
_Found = tuple[Ints, dict[str, Tensor]]
_Step = tuple[int, list[_Found]]


def run_request(
    backends: Sequence[ModuleBackend],
    plan: Plan,
    request: OutputRequest,
    *,
    budget: Budget | None = None,
    report: ProgressCallback = ignore_progress,
) -> ModelOutput:
    """Return what the request asks for. `backends` are the model and the request's other models."""
    first, *others = backends
    n_whole_rows = 4 if others else 0 if request.temperatures is None else 2
    has_statistics = request.entropy or request.variance or request.rank or request.top_k or request.classes is not None
    tiling = None if n_whole_rows or has_statistics else first.shortcuts.tiling
    shifts = [each.shift if request.shifted else None for each in backends]

    def reader(heads: list[Head], position: Ints, target: Ints) -> dict[str, Tensor]:
        pairs = zip(heads, shifts, strict=True)
        logits = [network.logits(features, request.temperature, shift) for (network, features), shift in pairs]
        if tiling is not None and isinstance(logits[0], LinearLogits) and is_plain(logits[0].weight):
            from logprobe.engine.torch.kernel import kernel_logprobs  # only where Triton is installed

            return {"logprob": kernel_logprobs(logits[0], position, target, tiling)}
        return reduce_models(logits, position, target, request)

    if budget is None and tiling is not None:  # the kernel holds no logits, so a batch is copied back in one piece
        usual = first.budget
        budget = replace(usual, positions=usual.tokens)
    return run_plan(backends, plan, reader, whole_rows=n_whole_rows, budget=budget, report=report)


def run_plan(
    backends: Sequence[ModuleBackend],
    plan: Plan,
    reader: Reader,
    *,
    whole_rows: int,
    budget: Budget | None = None,
    report: ProgressCallback = ignore_progress,
    make_network: MakeNetwork = network_for,
) -> ModelOutput:
    """Run the plan through the models in step, and collect what `reader` makes of their predictions.

    `whole_rows` is how many rows of logits the reader holds at once for each position.
    """
    shortcuts = [each.shortcuts for each in backends]
    backends = [replace(each, shortcuts=each.shortcuts.in_step_with(shortcuts)) for each in backends]
    first = backends[0]
    budget = budget or first.budget
    heads = {each.head for each in shortcuts}
    if whole_rows or heads != {"chunked"}:
        at_once = max(1, budget.logits // (first.n_logits * max(1, whole_rows)))
        tokens = min(budget.tokens, at_once) if "full" in heads else budget.tokens
        budget = replace(budget, tokens=tokens, positions=min(budget.positions, at_once))
    waiting = plan.rows_with_reads()
    total = int(plan.lengths[waiting].sum())
    has_lanes = total >= budget.tokens and plan.sources is None and not first.shortcuts.streamed
    has_lanes = has_lanes and all(suits_lanes(each.module) for each in backends)
    onednn = (total >= _WORTH_PACKING or first.processor is not None) and any(each.onednn for each in shortcuts)
    products = Products.for_run([each.module for each in backends], onednn)
    run = _Run(backends, plan, reader, make_network, budget, has_lanes, products)

    output: ModelOutput = {}
    held: list[_Found] = []
    n_reads = len(plan.reads.row)
    while waiting.any():
        done = total - int(plan.lengths[waiting].sum())
        with closing(run.schedule(waiting)) as scheduled:
            for batch, steps in scheduled:
                attempt = dict(output)  # totals count only once the batch is through
                try:
                    for slots, results in steps:
                        for reads, found in results:
                            if any(tensor.is_cpu or name.startswith("total") for name, tensor in found.items()):
                                _store_all(attempt, [(reads, found)], n_reads)
                            else:
                                held.append((reads, found))
                        done += slots
                        report(done, total)
                except Exception as error:
                    if not is_out_of_memory(error):
                        for backend in backends:
                            blame_length(backend, batch.longest, error)
                        raise
                    smaller = run.batch_budget if run.has_lanes else run.budget.after_running_out(batch)
                    run = replace(run, budget=smaller, has_lanes=False, products=Products())
                    break
                output = attempt
                waiting[batch.rows] = False
                if len(held) >= _MOST_HELD or not waiting.any():
                    _store_all(output, held, n_reads)
                if first.device.type == "mps":  # which would keep the memory of every shape that it has seen
                    torch.mps.empty_cache()
    return output


def _store_all(output: ModelOutput, results: list[_Found], n_reads: int) -> None:
    """Move the results to the host and into the output, and empty their list."""
    for reads, found in results:
        store(output, reads, {name: tensor.cpu().numpy() for name, tensor in found.items()}, n_reads)
    results.clear()


@dataclass(frozen=True)
class _Run:
    """One attempt at a plan's waiting rows, which lasts until they are done or memory runs out."""

    backends: Sequence[ModuleBackend]
    plan: Plan
    reader: Reader
    make_network: MakeNetwork
    budget: Budget
    has_lanes: bool
    products: Products

    @property
    def batch_budget(self) -> Budget:
        return self.budget.divided(LANES) if self.has_lanes else self.budget

    def schedule(self, waiting: Bools) -> Generator[tuple[Batch, Iterator[_Step]], None, None]:
        """Yield each batch with its steps. A long row gets all threads, and so does a batch that would idle a lane."""
        share = self.batch_budget
        batches = make_batches(self.plan, waiting, self.backends[0].shortcuts, share)
        small = [batch for batch in batches if self.has_lanes and not batch.staged and batch.longest <= share.tokens]
        small.sort(key=lambda batch: -batch.slots)
        small = small[: count_evenly_shared([batch.slots for batch in small])]
        taken = set(map(id, small))
        with ExitStack() as stack:

            def networks() -> list[Network]:
                made = (
                    self.make_network(each, replace(self.products, terms=each.shortcuts.terms))
                    for each in self.backends
                )
                return [stack.enter_context(closing(network)) for network in made]

            def stop() -> None:
                for network in chain(*lanes):
                    network.interrupt()

            def next_steps() -> Iterator[_Step]:  # a generator, so that a lane's error is raised among its steps
                yield from next(results)

            own = networks()
            yield from ((batch, self._steps(own, batch, self.budget)) for batch in batches if id(batch) not in taken)
            if small:
                lanes = [own, *(networks() for _ in range(LANES - 1))]
                results = run_in_lanes(lambda lane, batch: list(self._steps(lane, batch, share)), lanes, small, stop)
                stack.enter_context(closing(results))
                yield from ((batch, next_steps()) for batch in small)

    def _steps(self, networks: list[Network], batch: Batch, budget: Budget) -> Iterator[_Step]:
        """Yield the result of each forward pass. The reader gets at most `budget.positions` positions at once."""
        passes = zip(*(network.passes(self.plan, batch, budget.stage) for network in networks), strict=True)
        steps = (self._read(networks, each, budget.positions) for each in passes)
        return _checked_inference(steps, self.backends)

    def _read(self, networks: list[Network], passes: tuple[Pass, ...], at_once: int) -> _Step:
        """Give the reader the features of one pass through each model."""
        reads, position, features, slots = passes[0]
        results = []
        for first in range(0, len(features), at_once):
            stop = first + at_once
            here = (position >= first) & (position < stop) if len(features) > at_once else slice(None)
            heads = [(network, own.features[first:stop]) for network, own in zip(networks, passes, strict=True)]
            tensors = self.reader(heads, position[here] - first, self.plan.reads.target[reads[here]])
            results.append((reads[here], tensors))
        return slots, results


def _checked_inference(items: Iterator[Item], backends: Sequence[ModuleBackend]) -> Iterator[Item]:
    """Yield the items, each computed under `exact_inference`, which doesn't hold while the caller has control.

    The files of the weights are checked between any two.
    """
    devices = [each.device for each in backends]
    while True:
        for backend in backends:
            backend.checkpoint.check_unchanged()
        with exact_inference(*devices):
            item = next(items, None)
        if item is None:
            return
        yield item


def blame_length(backend: Backend, length: int, error: Exception) -> None:
    """Explain a failure on a long row by its length, if no config told the model's limit. It has run on a short row."""
    is_like_a_limit = isinstance(error, AssertionError | IndexError | RuntimeError | ValueError)
    if is_like_a_limit and backend.context_source in (None, GIVEN) and length > TRIAL_LENGTH:
        raise LogprobeError(
            f"{backend.name} failed on a row of {length:,} tokens ({first_line(error)}). "
            "If it takes fewer at once, say how many when you load it, with context_length.",
            kind="row too long",
            option="context_length",
        ) from error


def stream_logits(backend: ModuleBackend, plan: Plan) -> Iterator[LogitRows]:
    """Yield whole rows of logits in NumPy, for a model of another engine to be compared with."""
    budget = backend.budget
    at_once = max(1, _LOGITS_HANDED_OVER // backend.n_logits)
    batches = make_batches(plan, plan.rows_with_reads(), backend.shortcuts, budget)
    batches.sort(key=lambda batch: -batch.longest)

    def rows(network: Network) -> Iterator[LogitRows]:
        for each in chain.from_iterable(network.passes(plan, batch, budget.stage) for batch in batches):
            for part in (slice(first, first + at_once) for first in range(0, len(each.reads), at_once)):
                logits = network.logits(each.features[each.position[part]], shift=backend.shift)
                yield each.reads[part], logits.block(slice(None)).cpu().numpy()

    with closing(network_for(backend, Products(terms=backend.shortcuts.terms))) as network:
        yield from _checked_inference(rows(network), [backend])


def sum_states(heads: list[Head], position: Ints, target: Ints) -> dict[str, Tensor]:
    """Read `total_state`, the sum over reads of the output layer's input."""
    _, features = heads[0]
    return {"total_state": features[position].float().sum(0)}


def sum_predictions(shifts: list[LogitShift], heads: list[Head], position: Ints, target: Ints) -> dict[str, Tensor]:
    """Read each model, and then the first model under each shift.

    Returns:
        `logprob`, [reads, variants], and two sums over reads, [variants, tokens]: `total_prediction` of the
        distribution, and `total_change` of a later model's logits from the first's.
    """
    base = whole_rows(heads[0][0].logits(heads[0][1]))
    counts = torch.bincount(torch.from_numpy(position), minlength=len(base)).to(base)
    others = (whole_rows(network.logits(features)) for network, features in heads[1:])
    logprob, prediction, change = [], [], []
    for i, logits in enumerate(chain([base], others, (shift(base) for shift in shifts))):
        change.append(counts @ (logits - base) if 0 < i < len(heads) else torch.zeros_like(base[0]))
        logprobs = log_softmax(logits)
        logprob.append(logprobs[position, target])
        prediction.append(counts @ probabilities(logprobs, out=logprobs))
    totals = {"total_prediction": torch.stack(prediction), "total_change": torch.stack(change)}
    return totals | {"logprob": torch.stack(logprob, 1)}
