"""Labels that are a copy of the input, at an offset that the model can see."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from scipy.stats import binom
from torch import Tensor

from logprobe.lab.audit.changes import draw_rows, is_one_hot
from logprobe.lab.audit.example import Example
from logprobe.lab.audit.subject import Subject
from logprobe.nn.masking import IGNORED

_LEAST_SHARE = 0.9
_FALSE_ALARMS = 1e-3
_WANTED = (
    "Give a label for each position, in the input's layout: class indices, or one-hot or soft labels on a last axis."
)


@dataclass(frozen=True)
class Copy:
    offset: int  # the label at t is the input at t + offset
    share: float


def copies(example: Example, labels: Any) -> list[Copy]:
    """The offsets at which nearly all labels equal the input, and more of them than chance would explain."""
    inputs, targets, counted = _comparable(example, example.by_position(labels, "labels", _WANTED))
    real = torch.ones_like(counted) if example.real is None else example.real
    counted = counted & real
    if not counted.any():
        return []
    n_values = int(max(inputs.max(), targets.max())) + 1
    shares = [torch.bincount(ids, minlength=n_values).double() / len(ids) for ids in (inputs[real], targets[counted])]
    chance = min(float(shares[0] @ shares[1]), 1.0)
    length = inputs.shape[1]
    found = []
    for offset in range(1 - length, length):
        at = torch.arange(max(0, -offset), min(length, length - offset), device="cpu")
        compared = counted[:, at] & real[:, at + offset]
        same = (targets[:, at] == inputs[:, at + offset])[compared]
        hits = int(same.sum())
        count = len(same)
        if hits >= _LEAST_SHARE * count > 0 and binom.sf(hits - 1, count, chance) < _FALSE_ALARMS / (2 * length):
            found.append(Copy(offset, hits / count))
    return found


def visible_copy(found: list[Copy], dependence: Tensor) -> Copy | None:
    """Only the best match counts: in a text that repeats itself, the right labels also equal some earlier input."""
    best = min(found, key=lambda copy: (-copy.share, copy.offset != 1, abs(copy.offset)), default=None)
    if best is None or not dependence.diagonal(best.offset).any():
        return None
    return best


def shifts_labels(subject: Subject, example: Example, keyword: str) -> bool:
    """Whether the model's own loss compares output t with label t + 1. If so, it has no use for the first label.

    The class doesn't tell: transformers' GPT-2 shifts them, and its BartForCausalLM doesn't.
    """
    if example.values.ndim != 2:
        return False
    rows = draw_rows(example.values, len(example.values), subject.seed)
    first = torch.zeros_like(rows.original, dtype=torch.bool)
    first[:, 0] = True
    losses = []
    for labels in (rows.original, rows.changed(first, opposite=True), rows.changed(~first, opposite=True)):
        arguments = example.arguments.with_keyword(keyword, example.axes.as_given(labels))
        if (returned := subject.attempt(replace(example, arguments=arguments))) is None:
            return False
        losses.append([part.item() for part in returned.parts.values() if isinstance(part, Tensor) and not part.ndim])
    return losses[0] == losses[1] != losses[2]


def _comparable(example: Example, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Inputs and labels as [row, position] of numbers that are equal where they are, and which labels count."""
    inputs = example.values.cpu()
    size = inputs.shape[:2]
    targets = labels.reshape(*size, -1).double()
    inputs = inputs.reshape(*size, -1).double()
    if is_one_hot(inputs):
        inputs = _largest(inputs)
    counted = (targets != IGNORED).all(-1)
    if inputs.shape[2] == 1 < targets.shape[2]:
        counted = targets.any(-1)
        targets = _largest(targets)
    elif targets.shape[2] == 1 < inputs.shape[2]:  # features can't be a class, but their largest can name it
        inputs = _largest(inputs)
    elif inputs.shape != targets.shape:
        inputs = _largest(inputs)
        targets = _largest(targets)
    both = torch.stack([inputs, targets]).flatten(0, 2)
    if both.shape[1] == 1:
        _, numbers = both[:, 0].unique(return_inverse=True)
    else:
        _, numbers = both.unique(dim=0, return_inverse=True)
    first, second = numbers.reshape(2, *size)
    return first, second, counted


def _largest(values: Tensor) -> Tensor:
    return values.argmax(-1, keepdim=True).double()
