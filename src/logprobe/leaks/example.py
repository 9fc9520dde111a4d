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

    def packed(self) -> "Axes":
        """The same order in a tensor that has no axis before these, such as labels or a mask."""
        return Axes(0, None) if self.batch is None else Axes(int(self.time > self.batch), int(self.batch > self.time))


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
        arguments = {
            key: value.clone(memory_format=torch.contiguous_format) if isinstance(value, Tensor) else value
            for key, value in (self.arguments | {self.key: self.axes.as_given(values)}).items()
        }
        named = {key: value for key, value in arguments.items() if isinstance(key, str)}
        return lambda: model(*(value for key, value in arguments.items() if key not in named), **named)


def read_example(example: Any, time_dim: int, batch_dim: int | None, device: torch.device | None) -> Example:
    arguments: dict[int | str, Any]
    if isinstance(example, Mapping):
        arguments = dict(example)
    else:
        arguments = dict(enumerate(example if isinstance(example, tuple) else [example]))
    if not arguments:
        raise LogprobeError("The example is empty. Give a tensor that the model takes.")
    key = next(key for key in ("input_ids", "inputs_embeds", *arguments) if key in arguments)
    arguments[key] = as_tensor(arguments[key], "example")
    if device is not None:
        arguments = {key: value.to(device) if isinstance(value, Tensor) else value for key, value in arguments.items()}
    tensor = arguments[key]
    shape = list(tensor.shape)
    time = axis("time_dim", time_dim, tensor)
    if batch_dim is not None and time == axis("batch_dim", batch_dim, tensor):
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
    axes = Axes(time, None if batch_dim is None else batch_dim % tensor.ndim)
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
    for key, mask in arguments.items():
        if not isinstance(mask, Tensor) or mask.ndim != 1 + (axes.batch is not None):
            continue
        if key == "attention_mask":  # transformers: 0 at padding
            real = axes.packed().arranged(mask != 0)
            real = real if real.shape == size else real.T
        elif str(key).endswith("key_padding_mask"):  # torch: set at padding, and batch first in either layout
            real = torch.atleast_2d(mask == 0)
        else:
            continue
        if real.shape == size and not real.all():
            if real.sum(1).max() < 2:
                raise LogprobeError(f"{key} leaves no row with two positions that aren't padding. Is it inverted?")
            return real.cpu()
    return None
