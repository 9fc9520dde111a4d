"""Find labels that are a copy of the input, at an offset that the model can see."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from scipy.stats import binom
from torch import Tensor, nn

from logprobe.engine.torch.modules import forward_arguments
from logprobe.lab.audit.arguments import positional_names
from logprobe.lab.audit.example import Example, draw_batch, is_one_hot
from logprobe.lab.audit.model import AuditedModel
from logprobe.nn.masking import IGNORED

_LEAST_SHARE = 0.9
_FALSE_ALARMS = 1e-3
_ADVICE = (
    "Give a label for each position, in the input's layout: class indices, or one-hot or soft labels on a last axis."
)


@dataclass(frozen=True)
class Copy:
    offset: int  # the label at t is the input at t + offset
    share: float


def find_copies(model: AuditedModel, example: Example, labels: Any) -> tuple[list[Copy], bool]:
    """Return where the labels equal the input, after any shift by the model's loss, and whether it makes one."""
    copies = _match_offsets(example, labels)
    if any(copy.offset <= 0 for copy in copies) and _loss_shifts_labels(model, example):
        return [replace(copy, offset=copy.offset + 1) for copy in copies], True
    return copies, False


def visible_copy(copies: list[Copy], dependence: Tensor) -> Copy | None:
    """Return the best match if the model sees it. In a text that repeats itself, right labels match worse too."""
    best = min(copies, key=lambda copy: (-copy.share, copy.offset != 1, abs(copy.offset)), default=None)
    return best if best and dependence.diagonal(best.offset).any() else None


def _match_offsets(example: Example, labels: Any) -> list[Copy]:
    """Return the offsets at which nearly all labels equal the input, and more of them than chance would explain."""
    inputs, targets, counted = _as_classes(example, example.align(labels, "labels", _ADVICE))
    unpadded = torch.ones_like(counted) if example.unpadded is None else example.unpadded
    counted = counted & unpadded
    if not counted.any():
        return []
    n_values = int(max(inputs.max(), targets.max())) + 1
    shares = [
        torch.bincount(ids, minlength=n_values).double() / len(ids) for ids in (inputs[unpadded], targets[counted])
    ]
    chance = min(float(shares[0] @ shares[1]), 1.0)
    length = inputs.shape[1]
    found = []
    for offset in range(1 - length, length):
        at = torch.arange(max(0, -offset), min(length, length - offset), device="cpu")
        compared = counted[:, at] & unpadded[:, at + offset]
        same = (targets[:, at] == inputs[:, at + offset])[compared]
        hits = int(same.sum())
        count = len(same)
        if hits >= _LEAST_SHARE * count > 0 and binom.sf(hits - 1, count, chance) < _FALSE_ALARMS / (2 * length):
            found.append(Copy(offset, hits / count))
    return found


def _loss_shifts_labels(model: AuditedModel, example: Example) -> bool:
    """Say whether the model's own loss compares output t with label t + 1. If so, it has no use for the first label.

    The class doesn't tell: transformers' GPT-2 shifts them, and its BartForCausalLM doesn't.
    """
    names = set(positional_names(model.function))
    if isinstance(model.function, nn.Module) and hasattr(model.function, "config"):
        names = forward_arguments(model.function)
    keyword = next((name for name in ("labels", "targets") if name in names), None)
    if keyword is None or example.values.ndim != 2:
        return False
    batch = draw_batch(example, model.seed)
    first = torch.zeros_like(batch.original, dtype=torch.bool)
    first[:, 0] = True
    losses = []
    for labels in (batch.original, batch.change(first, opposite=True), batch.change(~first, opposite=True)):
        arguments = example.arguments.with_keyword(keyword, example.axes.from_standard(labels))
        if (returned := model.try_run(replace(example, arguments=arguments))) is None:
            return False
        losses.append([leaf.item() for leaf in returned.leaves.values() if isinstance(leaf, Tensor) and not leaf.ndim])
    return losses[0] == losses[1] != losses[2]


def _as_classes(example: Example, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return inputs and labels as [row, position] of numbers that are equal where they are, and which labels count."""
    inputs = example.values.cpu()
    size = inputs.shape[:2]
    targets = labels.reshape(*size, -1).double()
    inputs = inputs.reshape(*size, -1).double()
    if is_one_hot(inputs):
        inputs = _argmax(inputs)
    counted = (targets != IGNORED).all(-1)
    if inputs.shape[2] == 1 < targets.shape[2]:
        counted = targets.any(-1)
        targets = _argmax(targets)
    elif targets.shape[2] == 1 < inputs.shape[2]:  # features can't be a class, but their largest can name it
        inputs = _argmax(inputs)
    elif inputs.shape != targets.shape:
        inputs = _argmax(inputs)
        targets = _argmax(targets)
    both = torch.stack([inputs, targets]).flatten(0, 2)
    if both.shape[1] == 1:
        _, numbers = both[:, 0].unique(return_inverse=True)
    else:
        _, numbers = both.unique(dim=0, return_inverse=True)
    first, second = numbers.reshape(2, *size)
    return first, second, counted


def _argmax(values: Tensor) -> Tensor:
    return values.argmax(-1, keepdim=True).double()
