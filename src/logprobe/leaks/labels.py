"""Labels that are a copy of the input, at an offset that the model can see."""

from dataclasses import dataclass
from typing import Any

import torch
from scipy.stats import binom
from torch import Tensor

from logprobe.errors import LogprobeError
from logprobe.leaks.changes import is_one_hot
from logprobe.leaks.example import Example, as_tensor
from logprobe.nn.masking import IGNORED

_LEAST_SHARE = 0.9
_FALSE_ALARMS = 1e-3


@dataclass(frozen=True)
class Copy:
    offset: int  # the label at t is the input at t + offset
    share: float


def copies(example: Example, labels: Any) -> list[Copy]:
    """The offsets at which nearly all labels equal the input, and more of them than chance would explain."""
    inputs, targets, counted = _comparable(example, as_tensor(labels, "labels").cpu())
    length, found = inputs.shape[1], []
    real = torch.ones_like(counted) if example.real is None else example.real
    counted = counted & real
    if not counted.any():
        return []
    n_values = int(max(inputs.max(), targets.max())) + 1
    shares = [torch.bincount(ids, minlength=n_values) / len(ids) for ids in (inputs[real], targets[counted])]
    chance = min(float(shares[0] @ shares[1]), 1.0)
    for offset in range(1 - length, length):
        at = torch.arange(max(0, -offset), min(length, length - offset))
        same = (targets[:, at] == inputs[:, at + offset])[counted[:, at] & real[:, at + offset]]
        hits, count = int(same.sum()), len(same)
        if hits >= _LEAST_SHARE * count > 0 and binom.sf(hits - 1, count, chance) < _FALSE_ALARMS / (2 * length):
            found.append(Copy(offset, hits / count))
    return found


def visible_copy(found: list[Copy], dependence: Tensor) -> Copy | None:
    """Only the best match counts: in a text that repeats itself, the right labels also equal some earlier input."""
    best = min(found, key=lambda copy: (-copy.share, copy.offset != 1, abs(copy.offset)), default=None)
    return best if best is not None and dependence.diagonal(best.offset).any() else None


def _comparable(example: Example, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Inputs and labels as [row, position] of numbers that are equal where they are, and which labels count."""
    inputs = example.values.cpu()
    size, axes = inputs.shape[:2], example.axes
    layouts = [axes, axes.packed()] if labels.ndim == len(example.shape) else [axes.packed()]
    fitting = (layout.arranged(labels) for layout in layouts if labels.ndim > max(layout.time, layout.batch or 0))
    targets = next((arranged for arranged in fitting if arranged.shape[:2] == size), None)
    if targets is None:
        raise LogprobeError(
            f"The labels have shape {list(labels.shape)} and the input {example.shape}. Give a label for each "
            "position, in the input's layout: class indices, or one-hot or soft labels on a last axis."
        )
    inputs, targets = (values.reshape(*size, -1).double() for values in (inputs, targets))
    if is_one_hot(inputs):
        inputs = inputs.argmax(-1, keepdim=True).double()
    counted = (targets != IGNORED).all(-1)
    if inputs.shape[2] == 1 < targets.shape[2]:
        counted, targets = targets.any(-1), targets.argmax(-1, keepdim=True).double()
    elif targets.shape[2] == 1 < inputs.shape[2]:  # features can't be a class, but their largest can name it
        inputs = inputs.argmax(-1, keepdim=True).double()
    elif inputs.shape != targets.shape:
        inputs, targets = (values.argmax(-1, keepdim=True).double() for values in (inputs, targets))
    both = torch.stack([inputs, targets]).flatten(0, 2)
    numbers = (
        both[:, 0].unique(return_inverse=True) if both.shape[1] == 1 else both.unique(dim=0, return_inverse=True)
    )[1]
    first, second = numbers.reshape(2, *size)
    return first, second, counted
