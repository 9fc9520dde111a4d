"""From logits to the numbers that users want, one cache-sized block of the vocabulary at a time."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from logprobe.core.arrays import Ints
from logprobe.engine.protocol import OutputRequest
from logprobe.engine.torch.head import LinearLogits, Logits

FLOOR = -80.0  # exp of less than this adds nothing to a sum, and denormal results are forty times slower
_NEGLIGIBLE = -1e4  # a block this far below the largest logit has no share, and a square that float32 holds
_LOWEST = torch.finfo(torch.float32).min


def reduce(logits: Logits, position: Ints, target: Ints, wanted: OutputRequest) -> dict[str, Tensor]:
    """One entry for each (position, target): `logprob`, and whatever else is `wanted` of one model's last layer."""
    n_positions, size = logits.shape
    device = logits.device
    where = torch.from_numpy(position).to(device)
    targets = torch.from_numpy(target).to(device)
    picked = torch.empty(len(target), dtype=torch.float32, device=device)
    ranks = None
    if wanted.rank:
        one_each = np.array_equal(position, np.arange(n_positions))
        ranks = _Ranks(logits, where, targets, one_each)
    top = _Top(n_positions, wanted.top_k, device) if wanted.top_k else None
    has_moments = wanted.entropy or wanted.variance
    peaks, sums, moments, squares, labels = [], [], [], [], []

    for tokens, label in _blocks(size, block_width(logits), wanted):
        ids = torch.from_numpy(tokens).to(device)
        contiguous = tokens[-1] - tokens[0] == len(tokens) - 1
        columns = slice(int(tokens[0]), int(tokens[-1]) + 1) if contiguous else ids
        block = logits.block(columns)
        place = np.searchsorted(tokens, target).clip(max=len(tokens) - 1)
        inside = np.flatnonzero(tokens[place] == target)
        picked[inside] = block[position[inside], place[inside]]
        peak = block.amax(1).clamp_min_(_LOWEST)
        if ranks:
            ranks.add(block)
        if top:
            top.add(block, peak, ids)
        block.sub_(peak[:, None]).clamp_min_(FLOOR)
        weights = block.exp() if has_moments else block.exp_()
        peaks.append(peak)
        sums.append(weights.sum(1))
        labels.append(label)
        if has_moments:
            moments.append(weights.mul_(block).sum(1))
        if wanted.variance:
            squares.append(weights.mul_(block).sum(1))

    # Everything is relative to the largest logit from here on, so that logits near 1,000 lose no precision.
    highest = torch.stack(peaks).amax(0)
    shifts = torch.stack(peaks) - highest  # [blocks, positions]
    totals = torch.stack(sums)
    masses = shifts + totals.log()
    normaliser = masses.logsumexp(0)
    found = {"logprob": picked - highest[where] - normaliser[where]}
    if has_moments:
        shares = (masses - normaliser).exp()
        within = torch.stack(moments) / totals  # each block's mean logit, from its own peak
        means = shifts.clamp_min(_NEGLIGIBLE) + within
        mean_logit = (shares * means).sum(0)
        found["entropy"] = (normaliser - mean_logit).clamp_min(0)[where]
    if wanted.variance:  # that within the blocks, and that between them
        spreads = torch.stack(squares) / totals - within.square() + (means - mean_logit).square()
        found["variance"] = (shares * spreads).sum(0).clamp_min(0)[where]
    if ranks:
        found["rank"] = ranks.finish(picked)
    if top:
        found["top_ids"] = top.ids[where]
        found["top_logprobs"] = (top.values - highest[:, None] - normaliser[:, None])[where]
    if wanted.classes is not None:
        of_class = [masses[np.flatnonzero(np.equal(labels, label))].logsumexp(0) for label in range(wanted.n_classes)]
        found["class_logprobs"] = (torch.stack(of_class, 1) - normaliser[:, None])[where]
    return found


def block_width(logits: Logits) -> int:
    """Fewer positions allow more tokens at once, unless their weights must first be copied: as float32, or packed.

    Then a retry with fewer positions, after memory has run out, would ask for a larger copy.
    """
    is_cpu = logits.device.type == "cpu"
    if isinstance(logits, LinearLogits) and (logits.weight.dtype != torch.float32 or logits.products):
        return 1024 if is_cpu else 8192
    at_once = 2**20 if is_cpu else 2**26
    return max(1024, at_once // logits.shape[0])


def _blocks(size: int, width: int, wanted: OutputRequest) -> Iterator[tuple[Ints, int]]:
    """Ascending token ids, and their class. A block holds one class, so its mass counts toward that class alone."""
    classes = np.zeros(size, np.int64)
    if wanted.classes is not None:
        classes[: len(wanted.classes)] = wanted.classes[:size]
    for label in range(wanted.n_classes):
        members = np.flatnonzero(classes == label)
        for first in range(0, len(members), width):
            yield members[first : first + width], label


class _Ranks:
    """Counts the logits above each target's."""

    def __init__(self, logits: Logits, where: Tensor, targets: Tensor, one_each: bool) -> None:
        self.where = None if one_each else where.split(logits.shape[0])  # reads can far outnumber positions
        self.threshold = logits.at(where, targets)[:, None]
        self.above = torch.zeros(len(targets), dtype=torch.float32, device=logits.device)

    def add(self, block: Tensor) -> None:
        parts = [block] if self.where is None else (block[where] for where in self.where)
        thresholds = self.threshold.split(len(block))
        counts = self.above.split(len(block))
        for part, threshold, above in zip(parts, thresholds, counts, strict=True):
            above += torch.gt(part, threshold, out=torch.empty_like(part)).sum(1)  # a float sum is faster than a bool's

    def finish(self, picked: Tensor) -> Tensor:
        # The threshold was summed in another order, so a target may have counted as above itself.
        return 1 + self.above.long() - (picked > self.threshold[:, 0]).long()


class _Top:
    """Keeps the k largest logits of each position."""

    def __init__(self, n_positions: int, k: int, device: torch.device) -> None:
        self.values = torch.full((n_positions, k), -math.inf, dtype=torch.float32, device=device)
        self.ids = torch.zeros((n_positions, k), dtype=torch.int64, device=device)

    def add(self, block: Tensor, peak: Tensor, ids: Tensor) -> None:
        k = self.values.shape[1]
        rows = (peak > self.values[:, -1]).nonzero()[:, 0]  # after the first blocks, few rows have anything to add
        values, columns = block[rows].topk(min(k, block.shape[1]))
        self.values[rows], best = torch.cat([self.values[rows], values], 1).topk(k)
        self.ids[rows] = torch.cat([self.ids[rows], ids[columns]], 1).gather(1, best)
