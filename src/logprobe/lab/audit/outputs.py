"""Choose the outputs to watch: all that have one value, or one vector, for each position."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from logprobe.core.errors import LogprobeError
from logprobe.lab.audit.arguments import (
    A_CACHE,
    A_SOURCE,
    ENCODER_WORDS,
    FOR_LOSS,
    is_cache,
    is_named_as_cache,
    leaf_name,
    name_words,
)
from logprobe.lab.audit.example import Axes, Example, axes_of_size, draw_batch
from logprobe.lab.audit.inputs import NO_TIME_AXIS, UNCLEAR_TIME, Inputs, ShorterPass
from logprobe.lab.audit.model import AuditedModel, Returned


@dataclass(frozen=True)
class Output:
    name: str
    is_main: bool
    axes: Axes
    size: int  # its count of numbers


def find_outputs(
    model: AuditedModel, inputs: Inputs, returned: Returned, shorter: ShorterPass | None
) -> tuple[list[Output], dict[str, str]]:
    """Return the outputs to watch, with the main one first, and for each of the rest the reason why not."""
    example = inputs.main
    outputs = []
    untried = {}
    for name, leaf in returned.leaves.items():
        if name == returned.main_name or leaf is None or isinstance(leaf, str | int | float):
            continue
        found = _reason_to_ignore(name, leaf, inputs) or _axes_or_reason(model, example, name, leaf, shorter)
        if isinstance(found, str):
            untried[name] = found
        else:
            outputs.append(Output(name, False, found, leaf.numel()))
    try:
        axes = _main_axes(model, example, returned.main.shape)
    except LogprobeError:
        if not outputs:
            raise
        return outputs, {returned.main_name: NO_TIME_AXIS.format(example.length)} | untried
    return [Output(returned.main_name, True, axes, returned.main.numel()), *outputs], untried


def _main_axes(model: AuditedModel, example: Example, shape: torch.Size) -> Axes:
    """Return the input's own axes where the output's sizes allow, and else the first that have those sizes."""
    times = axes_of_size(shape, example.length, example.axes.time)
    if example.can_resize and (len(times) > 1 or times == [len(shape) - 1]):
        with suppress(LogprobeError):  # the model takes one length only
            # A size can be the length by chance, such as the number of classes. The time axis follows the input's.
            shorter = model.output(example.with_values(example.values[:2, :-1]))
            if shorter.ndim == len(shape):
                times = [dim for dim in times if shorter.shape[dim] == example.length - 1]
    for time in times:
        if example.axes.batch is None:
            return Axes(time, None)
        if batches := example.batch_axes(shape, time):
            return Axes(time, batches[0])
    missing = "batch" if times else "time"
    raise LogprobeError(
        f"The input has shape {example.shape}, with {example.length} positions on axis {example.axes.time}, but the "
        f"output has shape {list(shape)}, with no {missing} axis to match. Check time_dim and batch_dim. "
        "If the model pools or flattens its positions, audit a function that returns an output for each.",
        kind=f"no {missing} axis",
        option=f"{missing}_dim",
    )


def _reason_to_ignore(name: str, leaf: Any, inputs: Inputs) -> str | None:
    """Return why an output is free to move, or None if it is not."""
    if is_cache(leaf):
        return A_CACHE
    if inputs.sources and name_words(name) & ENCODER_WORDS:
        return A_SOURCE
    if name_words(name) & {"loss", "losses"} or leaf_name(name) in ("labels", "targets"):
        return FOR_LOSS
    if is_named_as_cache(name):
        return A_CACHE
    if not isinstance(leaf, Tensor) or leaf.is_nested or leaf.layout != torch.strided:
        return "not a plain tensor"
    return None


def _axes_or_reason(
    model: AuditedModel, example: Example, name: str, tensor: Tensor, shorter: ShorterPass | None
) -> Axes | str:
    times = axes_of_size(tensor.shape, example.length, example.axes.time)
    if shorter is not None and len(shape := shorter.shapes.get(name, ())) == tensor.ndim:
        times = [dim for dim in times if shape[dim] == example.length - 1]
        if len(times) > 1:
            return "two time axes, as attention weights have"
    elif times:
        times = [dim for dim in times if example.is_usual_time_axis(dim, tensor)]
        if not times:
            return UNCLEAR_TIME
    if not times or not tensor.numel():
        return NO_TIME_AXIS.format(example.length)
    time = times[0]
    is_one_a_position = tensor.is_floating_point() and tensor.numel() == example.n_rows * example.length
    if is_one_a_position and (tensor >= 0).all() and ((tensor.float().sum(time) - 1).abs() < 0.01).all():
        return "adds up to 1 over time, as attention weights do"
    if example.axes.batch is None:
        return Axes(time, None)
    if not (batches := example.batch_axes(tensor.shape, time)):
        return "no batch axis"
    return Axes(time, _test_batch_axis(model, example, name, batches))


def _test_batch_axis(model: AuditedModel, example: Example, name: str, candidates: list[int]) -> int:
    """Return the axis along which a change to the first row stays in the first place. Layers can be as many as rows."""
    if len(candidates) == 1 or example.n_rows == 1:
        return candidates[0]
    batch = draw_batch(example, model.seed)
    before = model.output(example.with_values(batch.original), name)
    after = model.output(example.with_values(torch.cat([batch.opposite[:1], batch.original[1:]])), name)
    if before.shape != after.shape:
        return candidates[0]
    moved = distance(before, after)
    return min(candidates, key=lambda dim: float(moved.movedim(dim, 0)[1:].max()))


def distance(one: Tensor, other: Tensor) -> Tensor:
    """Return how far each element has moved. Infinity and NaN equal themselves, and are infinitely far from numbers."""
    same = (one == other) | (one.isnan() & other.isnan())
    return (_as_floats(one) - _as_floats(other)).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def magnitude(values: Tensor) -> float:
    """Return the largest absolute value, but for the huge ones that rule a class out."""
    sizes = _as_floats(values).abs()
    return float(sizes.masked_fill(~(sizes < 1e8), 0).max()) if sizes.numel() else 0.0


def _as_floats(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
