"""Find the time and batch axes of a model's output, and how many rows to run at once."""

from contextlib import suppress

import torch
from torch import Tensor

from logprobe.core.errors import LogprobeError
from logprobe.lab.audit.changes import draw_rows
from logprobe.lab.audit.example import Axes, Example
from logprobe.lab.audit.probes import Bench, Measured
from logprobe.lab.audit.subject import Subject

_MOST_OUTPUTS = 2**25  # numbers in one pass


def output_axes(subject: Subject, example: Example, output: Tensor) -> Axes:
    """The input's own axes where the sizes allow, else the first that have those sizes."""
    n_rows, length = example.values.shape[:2]
    times = [axis for axis, size in enumerate(output.shape) if size == length]
    if example.can_resize and (len(times) > 1 or times == [output.ndim - 1]):
        with suppress(LogprobeError):  # the model takes one length only
            # A size can be the length by chance, such as the number of classes. The time axis follows the input's.
            shorter = subject.output(example.with_values(example.values[:2, :-1]), None)
            if shorter.ndim == output.ndim:
                times = [axis for axis in times if shorter.shape[axis] == length - 1]
    for time in sorted(times, key=lambda axis: axis != example.axes.time):
        if example.axes.batch is None:
            return Axes(time, None)
        if batches := [axis for axis, size in enumerate(output.shape) if size == n_rows and axis != time]:
            return Axes(time, min(batches, key=lambda axis: axis != example.axes.batch))
    missing = "batch" if times else "time"
    raise LogprobeError(
        f"The input has shape {example.shape}, with {length} positions on axis {example.axes.time}, but the output "
        f"has shape {list(output.shape)}, with no {missing} axis to match. Check time_dim and "
        "batch_dim. If the model pools or flattens its positions, audit a function that returns an output for each."
    )


def make_bench(subject: Subject, example: Example, name: str | None, axes: Axes, size: int) -> tuple[Bench, Tensor]:
    """A bench for an output that has `size` numbers, and that output for the bench's batch.

    The batch is small, because the passes that measure noise and rows' independence repeat it.
    """
    given, length = example.values.shape[:2]
    if example.can_resize and axes.batch is not None:
        affordable = _MOST_OUTPUTS * given // size
        n_rows = max(2, min(max(4, length // 16), 16, affordable))
        if n_rows == length:  # the two axes could not be told apart
            n_rows += 1
        rows = draw_rows(example.values, n_rows, subject.seed)
        with suppress(LogprobeError):  # the model takes one size of batch only
            bench = Bench(subject, example, name, axes, rows)
            return bench, bench.run(rows.original)
    bench = Bench(subject, example, name, axes, draw_rows(example.values, given, subject.seed))
    return bench, bench.run(bench.rows.original)


def check_axes(measured: Measured) -> None:
    """Swapped axes give shapes that fit. They show as a model that mixes rows and never positions, and that is causal
    along the rows or takes only one number of them."""
    if not measured.leaks("batch") or measured.mixes_time:
        return
    example = measured.bench.example
    values = example.values
    time = example.axes.time
    batch = example.axes.batch
    if not measured.reads_later_rows or (
        not _takes(measured.bench, torch.cat([values, values[:1]])) and _takes(measured.bench, values[:, :-1])
    ):
        raise LogprobeError(
            f"Time seems to run along axis {batch} of the input, whose shape is {example.shape}: outputs depend on "
            f"other places along it, and on no other place along axis {time}. Use time_dim={batch}, "
            f"batch_dim={time}. If axis {time} really is time, a layer has the wrong batch_first."
        )


def _takes(bench: Bench, values: Tensor) -> bool:
    return bench.subject.attempt(bench.example.with_values(values)) is not None
