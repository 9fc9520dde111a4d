"""Readers for `execute` that need whole rows of logits. The runner gives them few positions at a time."""

import torch
from torch import Tensor

from logprobe.core.arrays import Floats, Ints
from logprobe.engine.protocol import OutputRequest
from logprobe.engine.torch.head import GivenLogits, LogitShift
from logprobe.engine.torch.network import Head
from logprobe.engine.torch.reduce import FLOOR, reduce

_RULED_OUT = 1e8  # Head.rows puts such a token ten times as far down


def divergence(heads: list[Head], position: Ints, target: Ints) -> dict[str, Tensor]:
    """[reads, models]: `logprob`, the likeliest token `top`, and `kl` of the first model's prediction from each.

    What a later model gives to tokens that it alone has is missing from the others, and so counts. Tokens that the
    first alone has would make KL infinite, so its prediction is taken among the shared ones.
    """
    first = heads[0].rows().log_softmax(1)
    logprob = [first[position, target]]
    top = [first.argmax(1)]
    kl = [first.new_zeros(len(first))]
    for head in heads[1:]:
        other = head.rows().to(first.device).log_softmax(1)
        logprob.append(other[position, target])
        top.append(other.argmax(1))
        shared = min(first.shape[1], other.shape[1])
        p = _among_first(first, shared)
        q = other[:, :shared]
        gaps = q.sub_(p).neg_()
        mean = p.clamp_min(FLOOR).exp_().mul_(gaps).sum(1).clamp_min_(0)  # rounding can leave it just below
        kl.append(mean.masked_fill_(gaps.amax(1) > _RULED_OUT, torch.inf))
    by_position = {"top": torch.stack(top, 1)[position], "kl": torch.stack(kl, 1)[position]}
    logprobs = torch.stack(logprob, 1)
    return by_position | {"logprob": logprobs.masked_fill(logprobs < -_RULED_OUT, -torch.inf)}


def beside_reference(
    wanted: OutputRequest, shift: LogitShift | None, heads: list[Head], position: Ints, target: Ints
) -> dict[str, Tensor]:
    """What `reduce` reports of the first model, the second's `reference_logprob`, and the `cross_entropy` from the
    second's prediction, among the tokens that both have, to the first's."""
    own = heads[0].logits(wanted.temperature, shift).block(slice(None))
    found = reduce(GivenLogits(own, 1.0), position, target, wanted)
    other = heads[1].rows().to(own.device).div_(wanted.temperature).log_softmax(1)
    found["reference_logprob"] = other[position, target]
    shared = min(own.shape[1], other.shape[1])
    logprobs = own.clamp_min_(-10 * _RULED_OUT).log_softmax(1)[:, :shared]
    weights = _among_first(other, shared).clamp_min_(FLOOR).exp_()
    return found | {"cross_entropy": -weights.mul_(logprobs).sum(1)[position]}


def _among_first(logprobs: Tensor, n_tokens: int) -> Tensor:
    if logprobs.shape[1] == n_tokens:
        return logprobs
    return logprobs[:, :n_tokens].log_softmax(1)


def tempered(temperatures: Floats, heads: list[Head], position: Ints, target: Ints) -> dict[str, Tensor]:
    """`gap`, by which the target's logit trails the largest, and `confidence` [reads, temperatures], the likeliest
    token's log-probability. At temperature T the target's log-probability is confidence − gap / T."""
    rows = heads[0].rows()
    rows -= rows.amax(1, keepdim=True)
    totals = rows.new_empty(len(rows), len(temperatures))
    at_once = len(rows)
    if rows.device.type == "cpu":
        at_once = max(1, 2**17 // rows.shape[1])  # so as to stay in cache
    for part, total in zip(rows.split(at_once), totals.split(at_once), strict=True):
        scratch = torch.empty_like(part)
        for i, temperature in enumerate(temperatures.tolist()):
            total[:, i] = torch.mul(part, 1 / temperature, out=scratch).clamp_min_(FLOOR).exp_().sum(1)
    gap = -rows[position, target]
    confidence = -totals.log()[position]
    return {"gap": gap, "confidence": confidence, "logprob": confidence[:, 0] - gap / temperatures[0]}


def mean_state(heads: list[Head], position: Ints, target: Ints) -> dict[str, Tensor]:
    """`total_state`: the sum over reads of the output layer's input."""
    return {"total_state": heads[0].features[position].float().sum(0)}


def predictions(shifts: list[LogitShift], heads: list[Head], position: Ints, target: Ints) -> dict[str, Tensor]:
    """For each model, and then for the first under each shift: `logprob` [reads, variants], and two sums over
    reads, [variants, tokens]: `total_prediction` of the distribution, and `total_change` of a later model's logits."""
    base = heads[0].rows()
    counts = torch.bincount(torch.from_numpy(position), minlength=len(base)).to(base)
    logprob, prediction, change = [], [], []
    for variant in [None, *heads[1:], *shifts]:
        if isinstance(variant, Head):
            logits = variant.rows()
            change.append(counts @ (logits - base))
        else:
            logits = base if variant is None else variant(base)
            change.append(torch.zeros_like(base[0]))
        logits = logits.log_softmax(1)
        logprob.append(logits[position, target])
        prediction.append(counts @ logits.clamp_min_(FLOOR).exp_())
    totals = {"total_prediction": torch.stack(prediction), "total_change": torch.stack(change)}
    return totals | {"logprob": torch.stack(logprob, 1)}
