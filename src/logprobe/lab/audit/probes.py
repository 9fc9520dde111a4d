"""The interventions: change some inputs, and measure the outputs that must not move."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter

import torch
from torch import Tensor, nn

from logprobe.core.errors import LogprobeError
from logprobe.lab.audit.changes import Rows
from logprobe.lab.audit.example import Axes, Example
from logprobe.lab.audit.modes import without_fast_path
from logprobe.lab.audit.precision import distance, doubt, magnitude, rounding
from logprobe.lab.audit.subject import Subject

_MARGIN = 4  # times the largest difference between two runs on one input
_CHANGE = attrgetter("change")


@dataclass(frozen=True)
class Bench:
    """A model in one mode, one of its inputs and one of its outputs, and the batch that it is tried on."""

    subject: Subject
    example: Example
    output: str | None  # None for the main one
    axes: Axes  # of the output
    rows: Rows
    in_float64: bool = False
    cuts: tuple[int, ...] | None = None  # the only positions to change a long row from; None for all

    @property
    def real(self) -> Tensor:
        """[row, position], false at padding."""
        real = self.example.real
        if real is None:
            return torch.ones(self.rows.original.shape[:2], dtype=torch.bool, device="cpu")
        return real

    def run(self, values: Tensor) -> Tensor:
        return self.by_position(self.subject.output(self.example.with_values(values), self.output, self.in_float64))

    def by_position(self, output: Tensor) -> Tensor:
        """[row, position, feature]."""
        size = self.rows.original.shape[:2]
        if not self.axes.fits(output, size):
            raise LogprobeError(
                f"The output's shape changed to {list(output.shape)}, for {size[0]} rows of {size[1]} positions. "
                "Audit a function that always returns an output for each position."
            )
        return self.axes.arranged(output).reshape(*size, -1)

    def moved(self, output: Tensor, base: Tensor) -> Tensor:
        """[row, position]: the most that any feature has moved. Outputs at padding mean nothing, and count as still."""
        if output.shape != base.shape:
            raise LogprobeError(
                f"The output's size at a position changed with the input's values, from {base.shape[2]} to "
                f"{output.shape[2]}. Audit a function whose output has a fixed shape, as with num_classes in one_hot."
            )
        moved = (output - base).abs().amax(-1) if output.is_floating_point() else None
        if moved is None or not moved.isfinite().all():
            moved = distance(output, base).amax(-1)
        return moved.cpu().double().masked_fill(~self.real, 0)


@dataclass(frozen=True)
class Probe:
    """The intervention of its kind that moved an output most."""

    change: float
    inputs: Tensor
    along: int  # 0 for rows, 1 for positions
    protected: Tensor  # those of them whose outputs must not move


@dataclass(frozen=True)
class Measured:
    bench: Bench
    noise: float  # the largest difference between runs on one input
    scale: float  # the largest output
    tolerance: float
    probes: dict[str, Probe]  # by check: future, batch, padding, documents
    reach: int
    dependence: Tensor | None  # [output position, input position], with NaN for an input that was not tried
    reads_later_rows: bool

    @property
    def mixes_time(self) -> bool:
        return self.dependence is None or self.reach > 0 or bool(self.dependence.tril(-1).any())

    def leaks(self, check: str) -> bool:
        return check in self.probes and self.probes[check].change > self.tolerance


def measure(bench: Bench, base: Tensor, *, with_dependence: bool) -> Measured:
    """Every check, and all of them again in float64 if something moved by so little that it might be rounding."""
    measured = _measure(bench, base, with_dependence)
    least = _MARGIN * measured.noise
    most = doubt(bench.subject.coarsest(base, bench.example.tensor)) * measured.scale
    is_faint = any(least < probe.change <= most for probe in measured.probes.values())
    if is_faint and bench.subject.has_float64 and not _leaks_on_fast_path_alone(measured):
        exact = replace(bench, in_float64=True)
        with suppress(LogprobeError):  # some kernels have no float64
            return _measure(exact, exact.run(bench.rows.original), with_dependence)
    return measured


def _leaks_on_fast_path_alone(measured: Measured) -> bool:
    """A run in float64 leaves that path, and would take such a leak for rounding."""
    bench = measured.bench
    if not any(isinstance(layer, nn.MultiheadAttention) for layer in bench.subject.names()):
        return False
    for probe in (probe for probe in measured.probes.values() if probe.change > measured.tolerance):
        with without_fast_path():
            moved = bench.moved(bench.run(probe.inputs), bench.run(bench.rows.original))
        if not moved.movedim(probe.along, 0)[probe.protected].any():
            return True
    return False


def _measure(bench: Bench, base: Tensor, with_dependence: bool) -> Measured:
    def moved(values: Tensor) -> Tensor:
        return bench.moved(bench.run(values), base)

    rows = bench.rows
    real = bench.real
    noise = float(moved(rows.original).max())
    if noise:
        noise = max(noise, *(float(moved(rows.original).max()) for _ in range(3)))
    scale = magnitude(base)
    dtype = torch.float64 if bench.in_float64 else bench.subject.coarsest(base, bench.example.tensor)
    is_rounded = base.is_floating_point() or base.is_complex()
    from_rounding = rounding(dtype) * scale if is_rounded else 0
    tolerance = max(_MARGIN * noise, from_rounding)

    across = _across_rows(moved, rows, real)
    # Each row can take a cut of its own, unless rows reach one another or the cut might fall in the row's padding.
    packed = bool(real.all()) and all(probe.change <= tolerance for probe in across)
    positions = torch.arange(real.shape[1], device="cpu")
    cuts = positions if bench.cuts is None else positions[list(bench.cuts)]
    onward = positions >= cuts[:, None]  # [cut, position]
    alone = positions == cuts[:, None]

    by_cut = torch.zeros_like(alone.T, dtype=torch.float64)  # [output position, cut]
    by_cut[:, cuts > 0] = _sweep(moved, rows, real, onward[cuts > 0], packed, opposite=True)
    future = _strongest(by_cut, rows, real, onward, opposite=True)
    dependence = None
    if with_dependence or future.change > tolerance:
        by_input = _sweep(moved, rows, real, alone, packed, opposite=False)
        future = max(future, _strongest(by_input, rows, real, alone, opposite=False), key=_CHANGE)
        by_cut = by_cut.maximum(by_input)
        dependence = by_cut.new_full((len(positions), len(positions)), torch.nan)
        dependence[:, cuts] = by_input.masked_fill(by_input <= tolerance, 0)

    probes = {"future": future}
    if across:
        probes["batch"] = max(across, key=_CHANGE)
    if not real.all():
        probes["padding"] = _within_rows(moved, rows, ~real, real)
    if bench.example.documents is not None:
        probes["documents"] = _across_documents(moved, rows, bench.example)
    reach = int((cuts - positions[:, None])[by_cut > tolerance].clamp(min=0).max()) if future.change > tolerance else 0
    reads_later_rows = bool(across) and across[0].change > tolerance
    return Measured(bench, noise, scale, tolerance, probes, reach, dependence, reads_later_rows)


Moved = Callable[[Tensor], Tensor]


def _sweep(moved: Moved, rows: Rows, real: Tensor, patterns: Tensor, packed: bool, *, opposite: bool) -> Tensor:
    """[output position, pattern]: the movement when the positions of each pattern are changed."""
    if not packed:
        return torch.stack([moved(rows.changed(real & one, opposite=opposite)).amax(0) for one in patterns], 1)
    columns = []
    for some in patterns.split(len(real)):
        where = torch.zeros_like(real)
        where[: len(some)] = some
        columns.append(moved(rows.changed(where, opposite=opposite))[: len(some)])
    return torch.cat(columns).T


def _strongest(movement: Tensor, rows: Rows, real: Tensor, patterns: Tensor, *, opposite: bool) -> Probe:
    earlier = patterns.cumsum(1) == 0
    change, cut = movement.masked_fill(~earlier.T, 0).amax(0).max(0)
    inputs = rows.changed(real & patterns[cut], opposite=opposite)
    return Probe(float(change), inputs, 1, earlier[cut])


def _across_rows(moved: Moved, rows: Rows, real: Tensor) -> list[Probe]:
    """Keep the first row and change the others; then the last; then every second one."""
    if len(real) == 1:
        return []
    number = torch.arange(len(real), device="cpu")
    choices = [number == 0, number == number[-1], number % 2 == 1]
    probes = []
    for turn, kept in enumerate(choices[: len(real)]):
        inputs = rows.changed(real & ~kept[:, None], opposite=turn < 2)
        probes.append(Probe(float(moved(inputs)[kept].max()), inputs, 0, kept))
    return probes


def _across_documents(moved: Moved, rows: Rows, example: Example) -> Probe:
    """Keep the first document of each row and change the others; then the second, and so on."""
    documents = example.documents
    assert documents is not None
    if example.separator is not None:
        rows = rows.keeping(example.separator)
    probes = []
    for number in range(int(documents.max()) + 1):
        kept = documents == number
        probes.append(_within_rows(moved, rows, ~kept & (documents >= 0), kept))
    return max(probes, key=_CHANGE)


def _within_rows(moved: Moved, rows: Rows, changed: Tensor, kept: Tensor) -> Probe:
    """Change some positions of each row, and measure others. Both are [row, position]."""
    probes = []
    for opposite in (True, False):
        by_row = moved(rows.changed(changed, opposite=opposite)).masked_fill(~kept, 0).amax(1)
        row = by_row.masked_fill(~changed.any(1), -1).argmax()  # one row is enough to find the layer
        in_row = torch.zeros_like(changed)
        in_row[row] = changed[row]
        probes.append(Probe(float(by_row.max()), rows.changed(in_row, opposite=opposite), 1, kept[row]))
    return max(probes, key=_CHANGE)
