"""Readings from whole rows of logits, in NumPy: for engines other than torch, and for two engines in step."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from logprobe.core.arrays import Floats, Ints
from logprobe.engine.plans.plan import Plan
from logprobe.engine.protocol import Backend, LogitRows, ModelOutput, OutputRequest, ProgressCallback

Rows = NDArray[np.float32]

_FLOOR = -80.0  # exp of less than this adds nothing to a sum, and denormal results are slow
_RULED_OUT = -1e8
_LOGITS_AT_ONCE = 2**18  # so as to stay in cache
_STEP = 512  # slots. Engines may take a step's rows in different orders, so a step's logits may have to be held.


def read_logits(backend: Backend, plan: Plan, wanted: OutputRequest, report: ProgressCallback) -> ModelOutput:
    """`Backend.run`, for one that has `Backend.logits`."""
    others = [*wanted.versus, *filter(None, [wanted.reference])]
    n_reads = len(plan.reads.target)
    at_once = max(1, _LOGITS_AT_ONCE // backend.n_logits)
    readings: ModelOutput = {}
    done = 0
    for reads, blocks in _in_step(backend, others, plan):
        for first in range(0, len(reads), at_once):
            part = slice(first, first + at_once)
            found = _read([block[part] for block in blocks], plan.reads.target[reads[part]], wanted)
            for name, values in found.items():
                if name not in readings:
                    kind = float if values.dtype.kind == "f" else np.int64
                    readings[name] = np.empty((n_reads, *values.shape[1:]), kind)
                readings[name][reads[part]] = values
        done += len(reads)
        report(done, n_reads)
    return readings


def _in_step(first: Backend, others: Sequence[Backend], plan: Plan) -> Iterator[tuple[Ints, list[Rows]]]:
    if not others:
        yield from ((reads, [rows]) for reads, rows in first.logits(plan))
        return
    for of_plan, step in plan.indexed_sub_plans(_STEP):
        followers = [_Follower(other.logits(step)) for other in others]
        for reads, rows in first.logits(step):
            yield of_plan[reads], [rows, *(follower.take(reads) for follower in followers)]


class _Follower:
    """Gives a model's rows in another model's order."""

    def __init__(self, stream: Iterator[LogitRows]) -> None:
        self._stream = stream
        self._held: dict[int, Rows] = {}

    def take(self, reads: Ints) -> Rows:
        taken = []
        for read in reads.tolist():
            while read not in self._held:
                numbers, rows = next(self._stream)
                self._held.update(zip(numbers.tolist(), rows.copy(), strict=True))
            taken.append(self._held.pop(read))
        return np.stack(taken)


def _read(blocks: list[Rows], target: Ints, wanted: OutputRequest) -> ModelOutput:
    if wanted.temperatures is not None:
        return _tempered(blocks[0], target, wanted.temperatures)
    logprobs = [_log_softmax(block, wanted.temperature) for block in blocks]
    if wanted.versus:
        return _divergence(logprobs, target)
    found = _statistics(logprobs[0], target, wanted)
    if wanted.reference is not None:
        own, other = logprobs
        shared = min(own.shape[1], other.shape[1])
        found["reference_logprob"] = _at(other, target)
        found["cross_entropy"] = -_mean(_exp(_among_first(other, shared)), own[:, :shared])
    return found


def _statistics(logprobs: Rows, target: Ints, wanted: OutputRequest) -> ModelOutput:
    found: ModelOutput = {"logprob": _at(logprobs, target)}
    if wanted.entropy or wanted.variance:
        probabilities = _exp(logprobs)
        bounded = np.maximum(logprobs, _FLOOR)
        found["entropy"] = -_mean(probabilities, bounded)
        found["variance"] = _mean(probabilities, np.square(bounded + found["entropy"][:, None]))
    if wanted.rank:
        found["rank"] = 1 + (logprobs > found["logprob"][:, None]).sum(1)
    if wanted.top_k:
        ids = np.argpartition(logprobs, -wanted.top_k, axis=1)[:, -wanted.top_k :]
        values = np.take_along_axis(logprobs, ids, 1)
        order = np.argsort(-values, axis=1, kind="stable")
        found["top_ids"] = np.take_along_axis(ids, order, 1)
        found["top_logprobs"] = np.take_along_axis(values, order, 1)
    if wanted.classes is not None:
        classes = np.zeros(logprobs.shape[1], np.int64)
        classes[: len(wanted.classes)] = wanted.classes[: len(classes)]
        probabilities = _exp(logprobs)
        masses = [probabilities.sum(1, float, where=classes == label) for label in range(wanted.n_classes)]
        with np.errstate(divide="ignore"):  # a class may be empty
            found["class_logprobs"] = np.log(np.column_stack(masses))
    return found


def _divergence(logprobs: list[Rows], target: Ints) -> ModelOutput:
    """As `torch.readers.divergence` defines it."""
    first = logprobs[0]
    kl = [np.zeros(len(first))]
    for other in logprobs[1:]:
        shared = min(first.shape[1], other.shape[1])
        own = _among_first(first, shared)
        gaps = own - other[:, :shared]
        mean = _mean(_exp(own), gaps).clip(min=0)
        kl.append(np.where(gaps.max(1) > -_RULED_OUT, np.inf, mean))
    return {
        "logprob": np.column_stack([_at(each, target) for each in logprobs]),
        "top": np.column_stack([each.argmax(1) for each in logprobs]),
        "kl": np.column_stack(kl),
    }


def _tempered(logits: Rows, target: Ints, temperatures: Floats) -> ModelOutput:
    logits = logits - logits.max(1, keepdims=True)
    totals = [_exp(logits / np.float32(temperature)).sum(1) for temperature in temperatures]
    gap = -logits[np.arange(len(target)), target]
    confidence = -np.log(np.column_stack(totals))
    return {"gap": gap, "confidence": confidence, "logprob": confidence[:, 0] - gap / temperatures[0]}


def _log_softmax(logits: Rows, temperature: float = 1.0) -> Rows:
    logits = logits - logits.max(1, keepdims=True)
    if temperature != 1:
        logits /= np.float32(temperature)
    np.maximum(logits, 10 * _RULED_OUT, out=logits)
    logits -= np.log(_exp(logits).sum(1, keepdims=True))
    return logits


def _among_first(logprobs: Rows, n_tokens: int) -> Rows:
    return logprobs if logprobs.shape[1] == n_tokens else _log_softmax(logprobs[:, :n_tokens])


def _exp(logprobs: Rows) -> Rows:
    bounded = np.maximum(logprobs, _FLOOR)
    return np.exp(bounded, out=bounded)


def _mean(probabilities: Rows, values: Rows) -> NDArray[Any]:
    return (probabilities * values).sum(1)


def _at(logprobs: Rows, target: Ints) -> Rows:
    picked = logprobs[np.arange(len(target)), target]
    return np.where(picked < _RULED_OUT, np.float32(-np.inf), picked)
