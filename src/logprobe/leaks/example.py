"""The user's example: the tensor to change, its axes, the arguments that go with it, and its padding."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from logprobe.errors import LogprobeError, first_line
from logprobe.nn.shapes import axis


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
    values: Tensor  # [row, position, …]
    axes: Axes
    arguments: dict[int | str, Any]  # by position or by name
    key: int | str  # the argument that is changed
    real: Tensor | None  # [row, position], false at padding; None if nothing is padded

    @property
    def shape(self) -> list[int]:
        return list(self.arguments[self.key].shape)

    @property
    def can_resize(self) -> bool:
        """Other tensors might have to match its size, along axes that only the model knows."""
        return sum(isinstance(value, Tensor) for value in self.arguments.values()) == 1

    def given_to(self, model: Callable[..., Any], values: Tensor) -> Callable[[], Any]:
        """The call with `values` in the example's place. It gets copies, because a model may write to its input."""
        arguments = self.arguments | {self.key: self.axes.as_given(values)}
        for key, value in arguments.items():
            if isinstance(value, Tensor):
                arguments[key] = value.clone(memory_format=torch.contiguous_format)
        named = {key: value for key, value in arguments.items() if isinstance(key, str)}
        positional = [value for key, value in arguments.items() if key not in named]
        return lambda: model(*positional, **named)


def read_example(example: Any, time_dim: int, batch_dim: int | None, device: torch.device | None) -> Example:
    arguments: dict[int | str, Any]
    if isinstance(example, Mapping):
        arguments = dict(example)
    elif isinstance(example, tuple):
        arguments = dict(enumerate(example))
    else:
        arguments = {0: example}
    if not arguments:
        raise LogprobeError("The example is empty. Give a tensor that the model takes.")
    key = next(key for key in ("input_ids", "inputs_embeds", *arguments) if key in arguments)
    arguments[key] = as_tensor(arguments[key], "example")
    if device is not None:
        arguments |= {name: value.to(device) for name, value in arguments.items() if isinstance(value, Tensor)}
    tensor = arguments[key]
    shape = list(tensor.shape)
    time = axis("time_dim", time_dim, tensor)
    batch = None if batch_dim is None else axis("batch_dim", batch_dim, tensor)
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
    if tensor.is_complex() or not tensor.isfinite().all():
        raise LogprobeError("The example holds NaN, infinite or complex values. Give ids or finite floats.")
    axes = Axes(time, batch)
    values = axes.arranged(tensor)
    return Example(values, axes, arguments, key, _real(arguments, axes, values.shape[:2]))


def as_tensor(value: Any, name: str) -> Tensor:
    try:
        return torch.as_tensor(value).detach()
    except (RuntimeError, TypeError, ValueError) as error:
        raise LogprobeError(
            f"The {name} must be a tensor, not {type(value).__name__} ({first_line(error)}). "
            "For a text, use what tokenizer(text, return_tensors='pt') returns."
        ) from error


def _real(arguments: dict[int | str, Any], axes: Axes, size: torch.Size) -> Tensor | None:
    ndim = 1 if axes.batch is None else 2
    for key, mask in arguments.items():
        if not isinstance(mask, Tensor) or mask.ndim != ndim:
            continue
        if key == "attention_mask":  # transformers: 0 at padding
            real = axes.packed().arranged(mask != 0)
            if real.shape != size:
                real = real.T
        elif str(key).endswith("key_padding_mask"):  # torch: set at padding, and batch first in either layout
            real = torch.atleast_2d(mask == 0)
        else:
            continue
        if real.shape == size and not real.all():
            if real.sum(1).max() < 2:
                raise LogprobeError(f"{key} leaves no row with two positions that aren't padding. Is it inverted?")
            return real.cpu()
    return None
