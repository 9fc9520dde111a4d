"""Find the time and batch axes of a model's output, and how many rows to run at once."""

from contextlib import suppress

import torch
from torch import Tensor

from logprobe.errors import LogprobeError
from logprobe.leaks.changes import Rows, draw_rows
from logprobe.leaks.example import Axes
from logprobe.leaks.probes import Measured
from logprobe.leaks.subject import Subject

_MOST_OUTPUTS = 2**25  # numbers in one pass


def output_axes(subject: Subject, output: Tensor) -> Axes:
    """The input's own axes where the sizes allow, else the first that have those sizes."""
    example = subject.example
    n_rows, length = example.values.shape[:2]
    times = [axis for axis, size in enumerate(output.shape) if size == length]
    if example.can_resize and (len(times) > 1 or times == [output.ndim - 1]):
        with suppress(LogprobeError):  # the model takes one length only
            # A size can be the length by chance, such as the number of classes. The time axis follows the input's.
            shorter = subject.output(example.values[:2, :-1])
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


def choose_rows(subject: Subject, axes: Axes, output: Tensor) -> tuple[Rows, Tensor]:
    """A batch, and its output. It is small, because the passes that measure noise and rows' independence repeat it."""
    example = subject.example
    given, length = example.values.shape[:2]
    if example.can_resize and axes.batch is not None:
        affordable = _MOST_OUTPUTS * given // output.numel()
        n_rows = max(2, min(max(4, length // 16), 16, affordable))
        if n_rows == length:  # the two axes could not be told apart
            n_rows += 1
        rows = draw_rows(example.values, n_rows, subject.seed)
        with suppress(LogprobeError):  # the model takes one size of batch only
            resized = subject.output(rows.original)
            if resized.ndim == output.ndim and axes.fits(resized, rows.original.shape[:2]):
                return rows, resized
    rows = draw_rows(example.values, given, subject.seed)
    return rows, subject.output(rows.original)


def check_axes(measured: Measured) -> None:
    """Swapped axes give shapes that fit. They show as a model that mixes rows and never positions, and that is causal
    along the rows or takes only one number of them."""
    if not measured.leaks("batch") or measured.mixes_time:
        return
    subject = measured.bench.subject
    example = subject.example
    values = example.values
    time = example.axes.time
    batch = example.axes.batch
    if not measured.reads_later_rows or (
        not _takes(subject, torch.cat([values, values[:1]])) and _takes(subject, values[:, :-1])
    ):
        raise LogprobeError(
            f"Time seems to run along axis {batch} of the input, whose shape is {example.shape}: outputs depend on "
            f"other places along it, and on no other place along axis {time}. Use time_dim={batch}, "
            f"batch_dim={time}. If axis {time} really is time, a layer has the wrong batch_first."
        )


def _takes(subject: Subject, values: Tensor) -> bool:
    try:
        subject.output(values)
    except LogprobeError:
        return False
    return True
