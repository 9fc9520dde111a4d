"""The user's example: the tensor to change, its axes, the arguments that go with it, its padding and documents."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from logprobe.core.errors import LogprobeError
from logprobe.lab.audit.arguments import Arguments, as_tensor
from logprobe.nn.layers import check_axis


@dataclass(frozen=True)
class Axes:
    """Where a tensor has its rows and positions. The audit itself works on [row, position, …]."""

    time: int
    batch: int | None

    def arranged(self, tensor: Tensor) -> Tensor:
        if self.batch is None:
            return tensor.movedim(self.time, 0)[None]
        return tensor.movedim((self.batch, self.time), (0, 1))

    def as_given(self, tensor: Tensor) -> Tensor:
        if self.batch is None:
            return tensor[0].movedim(0, self.time)
        return tensor.movedim((0, 1), (self.batch, self.time))

    def fits(self, tensor: Tensor, size: torch.Size) -> bool:
        """Whether the tensor has these axes, with `size` rows and positions on them."""
        return tensor.ndim > max(self.time, self.batch or 0) and self.arranged(tensor).shape[:2] == size

    def packed(self) -> "Axes":
        """The same order in a tensor that has no axis before these, such as labels or a mask."""
        if self.batch is None:
            return Axes(0, None)
        return Axes(0, 1) if self.time < self.batch else Axes(1, 0)


@dataclass(frozen=True)
class Example:
    arguments: Arguments
    name: str  # of the tensor that is changed
    axes: Axes
    real: Tensor | None = None  # [row, position], false at padding; None if nothing is padded
    documents: Tensor | None = None  # [row, position], numbered from 0 in each row; -1 for none
    separator: int | None = None  # the id that ends a document
    may_be_source: bool = False  # nothing shows that its positions are those of the output

    @property
    def tensor(self) -> Tensor:
        return self.arguments.tensors[self.name]

    @property
    def values(self) -> Tensor:
        """[row, position, …]."""
        return self.axes.arranged(self.tensor)

    @property
    def shape(self) -> list[int]:
        return list(self.tensor.shape)

    @property
    def length(self) -> int:
        return self.tensor.shape[self.axes.time]

    @property
    def can_resize(self) -> bool:
        """Other tensors might have to match its size, along axes that only the model knows."""
        return len(self.arguments.tensors) == 1 and self.documents is None

    def with_values(self, values: Tensor) -> "Example":
        return self.with_tensors({self.name: self.axes.as_given(values)})

    def with_tensors(self, tensors: dict[str, Tensor]) -> "Example":
        return replace(self, arguments=self.arguments.with_tensors(tensors))

    def by_position(self, value: Any, name: str, wanted: str) -> Tensor:
        """Something that the user gives for each position, such as labels, as [row, position, …] on the CPU."""
        tensor = as_tensor(value, name).cpu()
        candidates = [self.axes.packed()]
        if tensor.ndim == len(self.shape):
            candidates.insert(0, self.axes)
        for axes in candidates:
            if axes.fits(tensor, self.values.shape[:2]):
                return axes.arranged(tensor)
        raise LogprobeError(f"The {name} have shape {list(tensor.shape)} and the input {self.shape}. {wanted}")


def read_example(arguments: Arguments, name: str, time_dim: int, batch_dim: int | None) -> Example:
    tensor = arguments.tensors[name]
    shape = list(tensor.shape)
    time = check_axis("time_dim", time_dim, tensor)
    batch = None if batch_dim is None else check_axis("batch_dim", batch_dim, tensor)
    if time == batch:
        raise LogprobeError(
            f"time_dim and batch_dim are both axis {time} of the input, whose shape is {shape}. For [time, batch, …] "
            "use time_dim=0, batch_dim=1; for an input without a batch, batch_dim=None."
        )
    if shape[time] < 2 or not tensor.numel():
        raise LogprobeError(
            f"The input has shape {shape}, so with time_dim={time_dim} there is no future to change. "
            "Check time_dim, and give at least two positions."
        )
    if not can_change(tensor):
        raise LogprobeError("The example holds NaN, infinite or complex values. Give ids or finite floats.")
    return Example(arguments, name, Axes(time, batch))


def can_change(tensor: Tensor) -> bool:
    return not tensor.is_complex() and bool(tensor.isfinite().all())
