"""Choose the outputs to watch: all that have one value, or one vector, for each position."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from logprobe.core.errors import LogprobeError
from logprobe.lab.audit import roles
from logprobe.lab.audit.axes import output_axes
from logprobe.lab.audit.changes import draw_rows
from logprobe.lab.audit.example import Axes, Example
from logprobe.lab.audit.inputs import Inputs
from logprobe.lab.audit.lengths import UNCLEAR, Shorter, is_usual_for_time, no_time_axis
from logprobe.lab.audit.parts import is_cache, words
from logprobe.lab.audit.precision import distance
from logprobe.lab.audit.subject import Returned, Subject


@dataclass(frozen=True)
class Output:
    name: str
    is_main: bool
    axes: Axes
    size: int  # its count of numbers


def find_outputs(
    subject: Subject, inputs: Inputs, returned: Returned, shorter: Shorter | None
) -> tuple[list[Output], dict[str, str]]:
    """The outputs to watch, with the main one first, and for each of the rest the reason why not."""
    example = inputs.lead
    outputs = []
    untried = {}
    for name, part in returned.parts.items():
        if name == returned.main_name or part is None or isinstance(part, str | int | float):
            continue
        found = _why_unread(name, part, inputs) or _axes_or_reason(subject, example, name, part, shorter)
        if isinstance(found, str):
            untried[name] = found
        else:
            outputs.append(Output(name, False, found, part.numel()))
    try:
        axes = output_axes(subject, example, returned.main)
    except LogprobeError:
        if not outputs:
            raise
        return outputs, {returned.main_name: no_time_axis(example)} | untried
    return [Output(returned.main_name, True, axes, returned.main.numel()), *outputs], untried


def _why_unread(name: str, part: Any, inputs: Inputs) -> str | None:
    if is_cache(part):
        return roles.A_CACHE
    if inputs.sources and words(name) & roles.ENCODER:
        return roles.A_SOURCE
    if reason := roles.why_unread(name):
        return reason
    if not isinstance(part, Tensor) or part.is_nested or part.layout != torch.strided:
        return "not a plain tensor"
    return None


def _axes_or_reason(subject: Subject, example: Example, name: str, part: Tensor, shorter: Shorter | None) -> Axes | str:
    times = [axis for axis, size in enumerate(part.shape) if size == example.length]
    if shorter is not None and len(shape := shorter.shapes.get(name, ())) == part.ndim:
        times = [axis for axis in times if shape[axis] == example.length - 1]
        if len(times) > 1:
            return "two time axes, as attention weights have"
    elif times:
        times = [axis for axis in times if is_usual_for_time(axis, part, example)]
        if not times:
            return UNCLEAR
    if not times or not part.numel():
        return no_time_axis(example)
    time = min(times, key=lambda axis: axis != example.axes.time)
    if _weighs_positions(part, time, example):
        return "adds up to 1 over time, as attention weights do"
    if example.axes.batch is None:
        return Axes(time, None)
    batches = [axis for axis, size in enumerate(part.shape) if size == len(example.values) and axis != time]
    if not batches:
        return "no batch axis"
    return Axes(time, _batch_axis(subject, example, name, batches))


def _weighs_positions(part: Tensor, time: int, example: Example) -> bool:
    if not part.is_floating_point() or part.numel() != len(example.values) * example.length:
        return False
    return bool((part >= 0).all() and ((part.float().sum(time) - 1).abs() < 0.01).all())


def _batch_axis(subject: Subject, example: Example, name: str, candidates: list[int]) -> int:
    """The axis along which a change to the first row stays in the first place. Layers can be as many as rows."""
    candidates = sorted(candidates, key=lambda axis: axis != example.axes.batch)
    if len(candidates) == 1 or len(example.values) == 1:
        return candidates[0]
    rows = draw_rows(example.values, len(example.values), subject.seed)
    changed = torch.cat([rows.opposite[:1], rows.original[1:]])
    before = subject.output(example.with_values(rows.original), name)
    after = subject.output(example.with_values(changed), name)
    if before.shape != after.shape:
        return candidates[0]
    moved = distance(before, after)
    return min(candidates, key=lambda axis: float(moved.movedim(axis, 0)[1:].max()))
