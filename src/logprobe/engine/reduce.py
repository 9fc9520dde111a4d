"""Reduce logits to what a request asks for: log-probabilities, entropy, ranks, the top tokens and KL divergence.

The arithmetic is written once, in the operations that NumPy and torch share, and `xp` stands for either library. So it
stays on a torch model's device, and other engines need not import torch.
"""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from logprobe.core.arrays import Floats, Ints
from logprobe.engine.plans.plan import Plan
from logprobe.engine.protocol import Backend, LogitRows, ModelOutput, OutputRequest, ProgressCallback

Array = Any  # a NumPy array or a torch tensor

_EXP_FLOOR = -80.0  # exp of less than this adds nothing to a sum, and denormal results are forty times slower
_NEGLIGIBLE = -1e4  # a block this far below the largest logit has no share, and a square that float32 holds
_RULED_OUT = -1e8  # a log-probability below this stands for -inf
_LOWEST = float(np.finfo(np.float32).min)
_IN_CACHE = 2**20  # logits
_STEP = 512  # slots. Engines may take a step's rows in different orders, so a step's logits may have to be held.


class Logits(Protocol):
    """Logits of shape [positions, vocabulary], in float32 and divided by the temperature. They may be computed late."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def device(self) -> Any: ...

    @property
    def block_width(self) -> int:
        """The number of tokens that a block should have."""

    def block(self, tokens: slice | Array) -> Array:
        """Return the logits of these tokens at all positions. The caller may overwrite them."""

    def at(self, position: Array, token: Array) -> Array:
        """Return the logit of each (position, token)."""


@dataclass(frozen=True)
class GivenLogits:
    """Logits that the model has computed itself."""

    values: Array
    temperature: float = 1.0

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.values.shape[1]

    @property
    def device(self) -> Any:
        return self.values.device

    @property
    def block_width(self) -> int:
        return usual_block_width(self)

    def block(self, tokens: slice | Array) -> Array:
        return _convert(_columns(self.values, tokens), self.device, "float32") / self.temperature

    def at(self, position: Array, token: Array) -> Array:
        return _convert(self.values[position, token], self.device, "float32") / self.temperature


def usual_block_width(logits: Logits) -> int:
    """Return the width at which a block fits a CPU's cache, or keeps a GPU busy."""
    return max(1024, (_IN_CACHE if _is_cpu(logits.device) else 2**26) // logits.shape[0])


def reduce_models(models: list[Logits], position: Ints, target: Ints, request: OutputRequest) -> dict[str, Array]:
    """Return the output for each (position, target), from the logits of a model and of the request's other models."""
    if request.versus:
        return _compare(models, position, target, request)
    if request.reference is not None:
        return _reduce_with_reference(models[0], models[1], position, target, request)
    if request.temperatures is not None:
        return _try_temperatures(models[0], position, target, request.temperatures)
    return reduce(models[0], position, target, request)


def reduce(logits: Logits, position: Ints, target: Ints, request: OutputRequest) -> dict[str, Array]:
    """Return `logprob` and the other statistics of one model, holding one block of the vocabulary at a time."""
    device = logits.device
    xp = _library(device)
    where = _convert(position, device)
    picked = xp.empty(len(target), dtype=xp.float32, device=device)
    ranks = _Ranks(logits, position, target) if request.rank else None
    top = _TopTokens(logits, request.top_k) if request.top_k else None
    has_moments = request.entropy or request.variance
    peaks, sums, moments, squares, labels = [], [], [], [], []

    for tokens, label in _blocks(logits, request):
        ids = _convert(tokens, device)
        is_contiguous = tokens[-1] - tokens[0] == len(tokens) - 1
        block = logits.block(slice(int(tokens[0]), int(tokens[-1]) + 1) if is_contiguous else ids)
        place = np.searchsorted(tokens, target).clip(max=len(tokens) - 1)
        inside = np.flatnonzero(tokens[place] == target)
        picked[inside] = block[position[inside], place[inside]]
        peak = xp.amax(block, 1).clip(min=_LOWEST)
        if ranks:
            ranks.add(block)
        if top:
            top.add(block, peak, ids)
        block -= peak[:, None]
        xp.clip(block, _EXP_FLOOR, None, out=block)
        weights = xp.exp(block) if has_moments else xp.exp(block, out=block)
        peaks.append(peak)
        sums.append(weights.sum(1))
        labels.append(label)
        if has_moments:
            moments.append(xp.multiply(weights, block, out=weights).sum(1))
        if request.variance:
            squares.append(xp.multiply(weights, block, out=weights).sum(1))

    # Everything is relative to the largest logit from here on, so that logits near 1,000 lose no precision.
    highest = xp.amax(xp.stack(peaks), 0)
    shifts = xp.stack(peaks) - highest  # [blocks, positions]
    totals = xp.stack(sums)
    masses = shifts + xp.log(totals)
    normaliser = _logsumexp(masses)
    found = {"logprob": picked - highest[where] - normaliser[where]}
    if has_moments:
        shares = xp.exp(masses - normaliser)
        within = xp.stack(moments) / totals  # each block's mean logit, from its own peak
        means = shifts.clip(min=_NEGLIGIBLE) + within
        mean_logit = (shares * means).sum(0)
        found["entropy"] = (normaliser - mean_logit).clip(min=0)[where]
    if request.variance:  # the variance within the blocks, and that between them
        spreads = xp.stack(squares) / totals - xp.square(within) + xp.square(means - mean_logit)
        found["variance"] = (shares * spreads).sum(0).clip(min=0)[where]
    if ranks:
        found["rank"] = ranks.finish(picked)
    if top:
        found["top_ids"] = top.ids[where]
        found["top_logprobs"] = (top.values - highest[:, None] - normaliser[:, None])[where]
    if request.classes is not None:
        of_class = [_logsumexp(masses[np.flatnonzero(np.equal(labels, label))]) for label in range(request.n_classes)]
        found["class_logprobs"] = (xp.stack(of_class, 1) - normaliser[:, None])[where]
    return found


def _blocks(logits: Logits, request: OutputRequest) -> Iterator[tuple[Ints, int]]:
    """Yield each block's ascending token ids and its class. A block holds one class, so its mass counts for that."""
    size, width = logits.shape[1], logits.block_width
    classes = np.zeros(size, np.int32)
    if request.classes is not None:
        classes[: len(request.classes)] = request.classes[:size]
    for label in range(request.n_classes):
        members = np.flatnonzero(classes == label)
        for first in range(0, len(members), width):
            yield members[first : first + width], label


class _Ranks:
    """Counts the logits above each target's, block by block."""

    def __init__(self, logits: Logits, position: Ints, target: Ints) -> None:
        self.xp = xp = _library(logits.device)
        self.is_one_each = np.array_equal(position, np.arange(logits.shape[0]))
        self.where = _convert(position, logits.device)
        self.threshold = logits.at(self.where, _convert(target, logits.device))
        self.above = xp.zeros_like(self.threshold)

    def add(self, block: Array) -> None:
        for first in range(0, len(self.where), len(block)):  # reads can far outnumber positions
            reads = slice(first, first + len(block))
            rows = block if self.is_one_each else block[self.where[reads]]
            # A sum of floats is faster than one of booleans.
            self.above[reads] += self.xp.greater(rows, self.threshold[reads, None], out=self.xp.empty_like(rows)).sum(1)

    def finish(self, picked: Array) -> Array:
        # The threshold was summed in another order than the block, so a target may have counted as above itself.
        above = self.xp.where(picked > self.threshold, self.above - 1, self.above)
        return 1 + _convert(above, above.device, "int64")


class _TopTokens:
    """Keeps the k largest logits of each position, block by block."""

    def __init__(self, logits: Logits, k: int) -> None:
        self.xp = xp = _library(logits.device)
        self.values = xp.full((logits.shape[0], k), -math.inf, dtype=xp.float32, device=logits.device)
        self.ids = xp.zeros_like(self.values, dtype=xp.int64)

    def add(self, block: Array, peak: Array, ids: Array) -> None:
        xp, k = self.xp, self.values.shape[1]
        (rows,) = xp.where(peak > self.values[:, -1])  # after the first blocks, few rows have anything to add
        values, columns = _top_k(block[rows], min(k, block.shape[1]))
        self.values[rows], best = _top_k(xp.concatenate([self.values[rows], values], 1), k)
        each_row = xp.arange(len(rows), device=rows.device)[:, None]
        self.ids[rows] = xp.concatenate([self.ids[rows], ids[columns]], 1)[each_row, best]


# The functions below hold whole rows of logits, so their callers give them few positions at a time.


def _compare(models: list[Logits], position: Ints, target: Ints, request: OutputRequest) -> dict[str, Array]:
    """Return `logprob`, the likeliest token `top`, and `kl` from the first model's prediction, as [reads, models].

    What a later model gives to tokens that it alone has is missing from the others, and so counts. Tokens that the
    first alone has would make KL infinite, so its prediction is taken among the shared ones.
    """
    xp = _library(models[0].device)
    first = log_softmax(whole_rows(models[0]))
    columns = []
    for model in models:
        own = first if model is models[0] else log_softmax(_convert(whole_rows(model), first.device))
        found = {"logprob": _pick(own, position, target), "top": own.argmax(1)[position]}
        if request.classes is not None:
            found["class_logprobs"] = reduce(GivenLogits(own), position, target, request)["class_logprobs"]
        found["kl"] = xp.zeros_like(found["logprob"]) if own is first else _kl_divergence(first, own)[position]
        columns.append(found)
    return {name: xp.stack([found[name] for found in columns], 1) for name in columns[0]}


def _kl_divergence(first: Array, other: Array) -> Array:
    """Return KL(first ‖ other) for each row of log-probabilities. `other` is overwritten."""
    xp = _library(first.device)
    first, other = _over_shared_tokens(first, other)
    gaps = xp.subtract(first, other, out=other)
    mean = _expectation(first, gaps).clip(min=0)  # rounding can leave it just below
    return xp.where(xp.amax(gaps, 1) > -_RULED_OUT, math.inf, mean)


def _reduce_with_reference(
    model: Logits, reference: Logits, position: Ints, target: Ints, request: OutputRequest
) -> dict[str, Array]:
    """Return the model's statistics, `reference_logprob`, and the `cross_entropy` from the reference to the model."""
    own = model.block(slice(None))
    found = reduce(GivenLogits(own), position, target, request)
    theirs = log_softmax(_convert(whole_rows(reference), own.device))
    own = log_softmax(_library(own.device).clip(own, 10 * _RULED_OUT, None, out=own))
    cross_entropy = -_expectation(*_over_shared_tokens(theirs, own))
    return found | {"reference_logprob": _pick(theirs, position, target), "cross_entropy": cross_entropy[position]}


def _try_temperatures(logits: Logits, position: Ints, target: Ints, temperatures: Floats) -> dict[str, Array]:
    """Return `gap`, by which the target's logit trails the largest, and `confidence`, [reads, temperatures].

    The confidence is the likeliest token's log-probability. At temperature T the target's is confidence − gap / T.
    """
    xp = _library(logits.device)
    rows = whole_rows(logits)
    rows -= xp.amax(rows, 1)[:, None]
    totals = xp.empty((len(rows), len(temperatures)), dtype=rows.dtype, device=rows.device)
    at_once = max(1, 2**17 // rows.shape[1]) if _is_cpu(rows.device) else len(rows)  # so as to stay in cache
    for part in (slice(first, first + at_once) for first in range(0, len(rows), at_once)):
        scratch = xp.empty_like(rows[part])
        for i, temperature in enumerate(temperatures.tolist()):
            xp.multiply(rows[part], 1 / temperature, out=scratch)
            totals[part, i] = probabilities(scratch, out=scratch).sum(1)
    gap = -rows[position, target]
    confidence = -xp.log(totals)[position]
    return {"gap": gap, "confidence": confidence, "logprob": confidence[:, 0] - gap / temperatures[0]}


def whole_rows(logits: Logits) -> Array:
    """Return all the logits, [positions, vocabulary]. A token that is ruled out gets -1e9, so that 0 × logit is 0."""
    rows = logits.block(slice(None))
    return _library(rows.device).clip(rows, 10 * _RULED_OUT, None, out=rows)


def probabilities(logprobs: Array, out: Array = None) -> Array:
    xp = _library(logprobs.device)
    out = xp.clip(logprobs, _EXP_FLOOR, None, out=out)
    return xp.exp(out, out=out)


def _expectation(logprobs: Array, values: Array) -> Array:
    weights = probabilities(logprobs)
    weights *= values
    return weights.sum(1)


def _over_shared_tokens(first: Array, other: Array) -> tuple[Array, Array]:
    """Cut two models' log-probabilities to the tokens that both have, and normalise the first's again."""
    shared = min(first.shape[1], other.shape[1])
    return first if first.shape[1] == shared else log_softmax(first[:, :shared]), other[:, :shared]


def _pick(logprobs: Array, position: Ints, target: Ints) -> Array:
    picked = logprobs[position, target]
    return _library(picked.device).where(picked < _RULED_OUT, -math.inf, picked)


# The functions below are all that differs between the two libraries. A NumPy array's device is the string "cpu".


def _library(device: Any) -> Any:
    return np if isinstance(device, str) else sys.modules["torch"]


def _is_cpu(device: Any) -> bool:
    return bool(getattr(device, "type", device) == "cpu")


def _convert(array: Array, device: Any, dtype: str | None = None) -> Array:
    """Return the array on that device and of that type, copying it only if it must."""
    xp = _library(device)
    return (np.asarray if xp is np else xp.as_tensor)(array, dtype=dtype and getattr(xp, dtype), device=device)


def _columns(rows: Array, tokens: slice | Array) -> Array:
    """Return `rows[:, tokens]`. NumPy would lay a gathered block out by columns, and then sum its rows less exactly."""
    return rows.take(tokens, 1) if isinstance(tokens, np.ndarray) else rows[:, tokens]


def log_softmax(rows: Array) -> Array:
    if not isinstance(rows, np.ndarray):
        return rows.log_softmax(1)
    rows = rows - rows.max(1, keepdims=True)
    rows -= np.log(probabilities(rows).sum(1, keepdims=True))
    return rows


def _logsumexp(values: Array) -> Array:
    return np.logaddexp.reduce(values, 0) if isinstance(values, np.ndarray) else values.logsumexp(0)


def _top_k(rows: Array, k: int) -> tuple[Array, Array]:
    """Return each row's k largest values in falling order, and their columns."""
    if not isinstance(rows, np.ndarray):
        return rows.topk(k)
    columns = np.argpartition(rows, -k)[:, -k:]
    columns = np.take_along_axis(columns, np.argsort(-np.take_along_axis(rows, columns, 1), kind="stable"), 1)
    return np.take_along_axis(rows, columns, 1), columns


def read_logits(backend: Backend, plan: Plan, request: OutputRequest, report: ProgressCallback) -> ModelOutput:
    """Do the work of `Backend.run` for a back end that has `Backend.logits`, in step with any other models."""
    n_reads = len(plan.reads.target)
    at_once = max(1, _IN_CACHE // (backend.n_logits * (4 if request.other_models else 1)))
    output: ModelOutput = {}
    done = 0
    for reads, of_models in _logits_in_step(backend, request.other_models, plan):
        for part in (slice(first, first + at_once) for first in range(0, len(reads), at_once)):
            models: list[Logits] = [GivenLogits(rows[part], request.temperature) for rows in of_models]
            target = plan.reads.target[reads[part]]
            store(output, reads[part], reduce_models(models, np.arange(len(target)), target, request), n_reads)
        done += len(reads)
        report(done, n_reads)
    return output


def store(output: ModelOutput, reads: Ints, found: ModelOutput, n_reads: int) -> None:
    """Put the values of some reads into the output of a whole plan. Those named "total…" are added up instead."""
    for name, values in found.items():
        dtype = float if values.dtype.kind == "f" else np.int64
        if name.startswith("total"):
            output[name] = output.get(name, 0) + values.astype(dtype)
            continue
        if name not in output:
            output[name] = np.empty((n_reads, *values.shape[1:]), dtype)
        output[name][reads] = values


def _logits_in_step(first: Backend, others: list[Backend], plan: Plan) -> Iterator[tuple[Ints, list[Array]]]:
    """Yield the indices of some reads with each model's logits for them, in the first model's order."""
    if not others:
        yield from ((reads, [rows]) for reads, rows in first.logits(plan))
        return
    for indices, step in plan.indexed_sub_plans(_STEP):
        streams: list[tuple[Iterator[LogitRows], dict[int, Array]]] = [(other.logits(step), {}) for other in others]
        for reads, rows in first.logits(step):
            yield indices[reads], [rows, *(_take_rows(reads, stream, held) for stream, held in streams)]


def _take_rows(reads: Ints, stream: Iterator[LogitRows], held: dict[int, Array]) -> Array:
    """Return the logits of these reads. Any that the stream yields before them wait in `held`."""
    while not held.keys() >= set(reads.tolist()):
        numbers, rows = next(stream)
        held.update(zip(numbers.tolist(), rows.copy(), strict=True))
    return np.stack([held.pop(read) for read in reads.tolist()])
