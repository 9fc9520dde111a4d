"""Change some inputs, and measure the outputs that must not move."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter

import torch
from torch import Tensor, nn

from logprobe.core.errors import LogprobeError
from logprobe.lab.audit.example import Batch, Example
from logprobe.lab.audit.model import AuditedModel
from logprobe.lab.audit.modes import without_fast_path
from logprobe.lab.audit.routes import Output, distance, magnitude

Movement = Callable[[Tensor], Tensor]  # from a changed batch to how far each output [row, position] has moved

_MARGIN = 4  # times the largest difference between two runs on one input
_ROUNDING = {64: 65536, 32: 256}  # by a float's bits: how many epsilons rounding may move an output. Otherwise 4
_FAINT = 1e-3  # of the largest output: a smaller movement is measured again in float64, as is any in half precision
_CHANGE = attrgetter("change")


@dataclass(frozen=True)
class Experiment:
    """One input and one output of the model, and the batch that they are tried on."""

    model: AuditedModel
    example: Example
    output: Output
    batch: Batch
    in_float64: bool = False
    cuts: tuple[int, ...] | None = None  # the positions from which a long row is changed; None for all

    @property
    def unpadded(self) -> Tensor:
        """Return [row, position], false at padding."""
        if self.example.unpadded is None:
            return torch.ones(self.batch.original.shape[:2], dtype=torch.bool, device="cpu")
        return self.example.unpadded

    def run(self, values: Tensor | None = None) -> Tensor:
        """Return the output as [row, position, feature], by default for the original batch."""
        example = self.example.with_values(self.batch.original if values is None else values)
        output = self.model.output(example, None if self.output.is_main else self.output.name, self.in_float64)
        axes = self.output.axes if example.axes.batch is not None else replace(self.output.axes, batch=None)
        size = self.batch.original.shape[:2]
        if not axes.fits(output, size):
            raise LogprobeError(
                f"The output's shape changed to {list(output.shape)}, for {size[0]} rows of {size[1]} positions. "
                "Audit a function that always returns an output for each position.",
                kind="changing output shape",
            )
        return axes.to_standard(output).reshape(*size, -1)

    def movement(self, output: Tensor, base: Tensor) -> Tensor:
        """Return the most that any feature has moved, as [row, position]. Outputs at padding count as still."""
        if output.shape != base.shape:
            raise LogprobeError(
                f"The output's size at a position changed with the input's values, from {base.shape[2]} to "
                f"{output.shape[2]}. Audit a function whose output has a fixed shape, as with num_classes in one_hot.",
                kind="changing output shape",
            )
        moved = (output - base).abs().amax(-1) if output.is_floating_point() else None
        if moved is None or not moved.isfinite().all():
            moved = distance(output, base).amax(-1)
        return moved.cpu().double().masked_fill(~self.unpadded, 0)


@dataclass(frozen=True)
class Intervention:
    """A changed batch, and how far it moved outputs that must not move."""

    change: float
    inputs: Tensor
    along: int  # 0 for rows, 1 for positions
    protected: Tensor  # those of them whose outputs must not move


@dataclass(frozen=True)
class Measurement:
    """The outcome of all checks in one experiment and one mode."""

    experiment: Experiment
    noise: float  # the largest difference between runs on one input
    scale: float  # the largest output
    tolerance: float
    strongest: dict[str, Intervention]  # by check: future, batch, padding, documents
    reach: int
    dependence: Tensor | None  # [output position, input position], with NaN for an input that was not tried
    reads_later_rows: bool

    @property
    def mixes_time(self) -> bool:
        return self.dependence is None or self.reach > 0 or bool(self.dependence.tril(-1).any())

    def leaks(self, check: str) -> bool:
        return check in self.strongest and self.strongest[check].change > self.tolerance


def measure(experiment: Experiment, base: Tensor, *, with_dependence: bool) -> Measurement:
    """Make every check against the output `base`, and all again in float64 if a movement might be rounding.

    Later inputs can change how earlier outputs are rounded, in a convolution by FFT or a mixture of experts. In float64
    that shrinks to nothing, and a leak keeps its size.
    """
    found = _make_checks(experiment, base, with_dependence)
    dtype = experiment.model.coarsest_dtype(base, experiment.example.tensor)
    most = (_FAINT if torch.finfo(dtype).bits >= 32 else math.inf) * found.scale
    is_faint = any(_MARGIN * found.noise < each.change <= most for each in found.strongest.values())
    if is_faint and experiment.model.has_float64 and not _leaks_on_fast_path_alone(found):
        exact = replace(experiment, in_float64=True)
        with suppress(LogprobeError):  # some kernels have no float64
            return _make_checks(exact, exact.run(), with_dependence)
    return found


def _leaks_on_fast_path_alone(found: Measurement) -> bool:
    """Say whether a leak needs torch's fast path. A run in float64 leaves that, and would take it for rounding."""
    experiment = found.experiment
    if not any(isinstance(layer, nn.MultiheadAttention) for layer in experiment.model.modules()):
        return False
    for leak in (each for each in found.strongest.values() if each.change > found.tolerance):
        with without_fast_path():
            moved = experiment.movement(experiment.run(leak.inputs), experiment.run())
        if not moved.movedim(leak.along, 0)[leak.protected].any():
            return True
    return False


def _make_checks(experiment: Experiment, base: Tensor, with_dependence: bool) -> Measurement:
    def movement(values: Tensor) -> Tensor:
        return experiment.movement(experiment.run(values), base)

    batch, unpadded = experiment.batch, experiment.unpadded
    noise = float(movement(batch.original).max())
    if noise:
        noise = max(noise, *(float(movement(batch.original).max()) for _ in range(3)))
    scale = magnitude(base)
    tolerance = max(_MARGIN * noise, _rounding(experiment, base) * scale)

    across_rows = _change_other_rows(movement, batch, unpadded)
    # Each row can take a cut of its own, unless rows reach one another or the cut might fall in the row's padding.
    cut_per_row = bool(unpadded.all()) and all(each.change <= tolerance for each in across_rows)
    positions = torch.arange(unpadded.shape[1], device="cpu")
    cuts = positions if experiment.cuts is None else positions[list(experiment.cuts)]
    onward = positions >= cuts[:, None]  # [cut, position]
    alone = positions == cuts[:, None]

    def sweep(patterns: Tensor, *, opposite: bool) -> Tensor:
        """Return the movement [output position, pattern] when the positions of each pattern are changed."""
        if not cut_per_row:
            changed = (batch.change(unpadded & pattern, opposite=opposite) for pattern in patterns)
            return torch.stack([movement(inputs).amax(0) for inputs in changed], 1)
        columns = []
        for some in patterns.split(len(unpadded)):
            where = torch.zeros_like(unpadded)
            where[: len(some)] = some
            columns.append(movement(batch.change(where, opposite=opposite))[: len(some)])
        return torch.cat(columns).T

    def strongest_cut(moved: Tensor, patterns: Tensor, *, opposite: bool) -> Intervention:
        earlier = patterns.cumsum(1) == 0
        change, cut = moved.masked_fill(~earlier.T, 0).amax(0).max(0)
        return Intervention(float(change), batch.change(unpadded & patterns[cut], opposite=opposite), 1, earlier[cut])

    by_cut = torch.zeros_like(alone.T, dtype=torch.float64)  # [output position, cut]
    by_cut[:, cuts > 0] = sweep(onward[cuts > 0], opposite=True)
    future = strongest_cut(by_cut, onward, opposite=True)
    dependence = None
    if with_dependence or future.change > tolerance:
        by_input = sweep(alone, opposite=False)
        future = max(future, strongest_cut(by_input, alone, opposite=False), key=_CHANGE)
        by_cut = by_cut.maximum(by_input)
        dependence = by_cut.new_full((len(positions), len(positions)), torch.nan)
        dependence[:, cuts] = by_input.masked_fill(by_input <= tolerance, 0)
    reach = int((cuts - positions[:, None])[by_cut > tolerance].clamp(min=0).max()) if future.change > tolerance else 0

    strongest = {"future": future}
    if across_rows:
        strongest["batch"] = max(across_rows, key=_CHANGE)
    if not unpadded.all():
        strongest["padding"] = _change_within_rows(movement, batch, ~unpadded, unpadded)
    if (documents := experiment.example.documents) is not None:
        strongest["documents"] = _change_other_documents(movement, batch, documents, experiment.example.separator)
    reads_later_rows = bool(across_rows) and across_rows[0].change > tolerance
    return Measurement(experiment, noise, scale, tolerance, strongest, reach, dependence, reads_later_rows)


def _rounding(experiment: Experiment, base: Tensor) -> float:
    """Return the share of the largest output by which rounding alone is allowed to move another."""
    if not (base.is_floating_point() or base.is_complex()):
        return 0
    dtype = torch.float64 if experiment.in_float64 else experiment.model.coarsest_dtype(base, experiment.example.tensor)
    limits = torch.finfo(dtype)
    return float(limits.eps * _ROUNDING.get(limits.bits, 4))


def _change_other_rows(movement: Movement, batch: Batch, unpadded: Tensor) -> list[Intervention]:
    """Keep the first row and change the others; then keep the last; then every second one."""
    if len(unpadded) == 1:
        return []
    number = torch.arange(len(unpadded), device="cpu")
    choices = [number == 0, number == number[-1], number % 2 == 1]
    found = []
    for turn, kept in enumerate(choices[: len(unpadded)]):
        inputs = batch.change(unpadded & ~kept[:, None], opposite=turn < 2)
        found.append(Intervention(float(movement(inputs)[kept].max()), inputs, 0, kept))
    return found


def _change_other_documents(movement: Movement, batch: Batch, documents: Tensor, separator: int | None) -> Intervention:
    """Keep the first document of each row and change the others; then keep the second, and so on."""
    if separator is not None:
        batch = batch.protect(separator)
    each_kept = (documents == number for number in range(int(documents.max()) + 1))
    found = [_change_within_rows(movement, batch, ~kept & (documents >= 0), kept) for kept in each_kept]
    return max(found, key=_CHANGE)


def _change_within_rows(movement: Movement, batch: Batch, changed: Tensor, kept: Tensor) -> Intervention:
    """Change some positions of each row, and measure others. Both masks are [row, position]."""
    found = []
    for opposite in (True, False):
        by_row = movement(batch.change(changed, opposite=opposite)).masked_fill(~kept, 0).amax(1)
        row = by_row.masked_fill(~changed.any(1), -1).argmax()  # one row is enough to find the layer
        in_row = torch.zeros_like(changed)
        in_row[row] = changed[row]
        found.append(Intervention(float(by_row.max()), batch.change(in_row, opposite=opposite), 1, kept[row]))
    return max(found, key=_CHANGE)
