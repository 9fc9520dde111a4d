"""Which axes are time. A size can equal the length by chance, so the model is asked: it is given one position less."""

from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor

from logprobe.lab.audit.example import Axes, Example
from logprobe.lab.audit.subject import Returned, Subject

UNCLEAR = "unclear which axis is time, since the model takes one length only"
_MOST_ATTEMPTS = 16


@dataclass(frozen=True)
class Shorter:
    """A pass with one position less."""

    shapes: dict[str, torch.Size]  # of the outputs
    fixed: tuple[str, ...]  # inputs that had to keep their size


def shorter_pass(subject: Subject, example: Example) -> Shorter | None:
    """None if the model takes one length only."""
    cut = {example.name: without_last(example.tensor, example.axes.time)}
    others = {}
    for name, tensor in example.arguments.tensors.items():
        if name != example.name and example.length in tensor.shape:
            others[name] = _shortened(tensor, example)
    choices = [fixed for count in range(3) for fixed in combinations(others, count)]
    for fixed in choices[:_MOST_ATTEMPTS]:
        changed = {name: tensor for name, tensor in others.items() if name not in fixed}
        if (returned := subject.attempt(example.with_tensors(cut | changed))) is not None:
            return Shorter(_shapes(returned), fixed)
    return None


def no_time_axis(example: Example) -> str:
    return f"no time axis of {example.length} positions"


def without_last(tensor: Tensor, axis: int) -> Tensor:
    return tensor.narrow(axis, 0, tensor.shape[axis] - 1)


def axes_like(example: Example, tensor: Tensor) -> Axes | None:
    """The axes of another input, by their sizes. One that all rows share has no batch axis."""
    n_rows = len(example.values)
    times = [axis for axis, size in enumerate(tensor.shape) if size == example.length]
    times.sort(key=lambda axis: (axis != example.axes.time, axis != example.axes.packed().time))
    for time in times:
        batches = [axis for axis, size in enumerate(tensor.shape[: max(time, 2)]) if size == n_rows and axis != time]
        if batches and example.axes.batch is not None:
            return Axes(time, min(batches, key=lambda axis: axis != example.axes.batch))
    if times:
        return Axes(times[0], None)
    return None


def is_usual_for_time(axis: int, part: Tensor, example: Example) -> bool:
    """Where the input has it; or it is the only axis that could be, after the rows and before or after the features."""
    if axis in (example.axes.time, example.axes.packed().time):
        return part.ndim < 4 or part.shape[-2:] != (example.length, example.length)
    return part.shape.count(example.length) == 1 and part.shape[0] == len(example.values) != part.shape[1]


def is_square_mask(tensor: Tensor, example: Example) -> bool:
    """Positions against positions, with two values at most."""
    is_square = tensor.shape[-2:] == (example.length, example.length)
    return is_square and not tensor.is_complex() and len(tensor.cpu().unique()) <= 2


def _shortened(tensor: Tensor, example: Example) -> Tensor:
    if is_square_mask(tensor, example):
        return tensor[..., :-1, :-1]
    axes = axes_like(example, tensor)
    assert axes is not None
    return without_last(tensor, axes.time)


def _shapes(returned: Returned) -> dict[str, torch.Size]:
    return {name: part.shape for name, part in returned.parts.items() if isinstance(part, Tensor)}
