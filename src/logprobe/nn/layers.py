"""Layers in which no position reads a later one, and the checks of the sizes and axes that users give them."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from logprobe.core.errors import LogprobeError
from logprobe.core.options import whole_number


class CausalLinear(nn.Module):
    """output[t] = bias[t] + the sum of weight[t, s] × input[s] over s ≤ t, for each feature alike.

    The weights above the diagonal are dropped in every forward pass, so no optimiser, weight decay or checkpoint
    can make the layer leak. The output has the input's shape.

    Args:
        max_length: The most positions that an input may have.
        groups: Cut the last axis into this many equal parts, each with a matrix of its own.
        time_dim: The axis of positions: 1 for [batch, time, …], 0 for [time, batch, …].
        bias: Add a learned number at each position.
    """

    def __init__(self, max_length: int, *, groups: int = 1, time_dim: int = 1, bias: bool = True) -> None:
        super().__init__()
        check_sizes(max_length=max_length, groups=groups)
        self.max_length = max_length
        self.groups = groups
        self.time_dim = time_dim
        self.weight = nn.Parameter(torch.empty(groups, max_length, max_length))
        self.bias = nn.Parameter(torch.empty(groups, max_length)) if bias else None
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialise the weights as nn.Linear does, with each position's own number of inputs."""
        fan_in = torch.arange(1, self.max_length + 1, device=self.weight.device)
        self.weight.uniform_(-1, 1).mul_(fan_in[:, None] ** -0.5).tril_()
        if self.bias is not None:
            self.bias.zero_()

    def forward(self, inputs: Tensor) -> Tensor:
        time = check_axis("time_dim", self.time_dim, inputs)
        length = inputs.shape[time]
        shape = list(inputs.shape)
        if not inputs.is_floating_point():
            raise LogprobeError(f"CausalLinear takes floats, not {inputs.dtype}. Embed the ids first.")
        if length > self.max_length:
            raise LogprobeError(
                f"The input {shape} has {length} positions on axis {time}, and max_length is {self.max_length}. "
                "Check time_dim, shorten the input, or build the model with a larger max_length."
            )
        if self.groups > 1 and (time == inputs.ndim - 1 or shape[-1] % self.groups):
            raise LogprobeError(
                f"groups={self.groups} needs a last axis of features that it divides, but the input is {shape} "
                f"with time on axis {time}. Change groups.",
                kind="bad value",
                option="groups",
            )
        grouped = inputs.unflatten(-1, (self.groups, -1)) if self.groups > 1 else inputs[..., None, None]
        weight = self.weight[:, :length, :length].tril()
        mixed = torch.einsum("gts,...sgf->...tgf", weight, grouped.movedim(time, -3))
        if self.bias is not None:
            mixed = mixed + self.bias[:, :length].T[..., None].to(mixed.dtype)
        return mixed.movedim(-3, time).reshape(shape)

    def extra_repr(self) -> str:
        return f"{self.max_length}, groups={self.groups}, time_dim={self.time_dim}, bias={self.bias is not None}"


def mask_future(model: Callable[..., Any], *, time_dim: int = 1, fill: float = 0) -> nn.Module:
    """Return a module whose output at position t is `model`'s when every input after t is replaced by `fill`.

    It shares the model's weights and can be trained. T positions cost T forward passes, and in training the memory
    of all of them. It returns one tensor: the model's logits, or its first output. Only the first argument is
    hidden; any others reach the model as they are.

    Args:
        model: A module or function whose output has time on the same axis as its input.
        time_dim: 1 for [batch, time, …], 0 for [time, batch, …].
        fill: What stands for a hidden input. For ids, best one that no text uses, such as the mask token's.
    """
    if not callable(model):
        raise LogprobeError(
            f"mask_future takes a torch module or a function, not {type(model).__name__}. "
            "For what logprobe.load returns, pass its .module."
        )
    return FutureMasked(model, time_dim, fill)


class FutureMasked(nn.Module):
    def __init__(self, model: Callable[..., Any], time_dim: int, fill: float) -> None:
        super().__init__()
        self.model = model
        self.time_dim = time_dim
        self.fill = fill

    def forward(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        time = check_axis("time_dim", self.time_dim, inputs)
        length = inputs.shape[time]
        kept = []
        if not length:
            raise LogprobeError(f"The input {list(inputs.shape)} has no positions on axis {time}. Check time_dim.")
        # A pass each: in one batch, a BatchNorm would carry the future from the longer copies to the shorter.
        for position in range(length):
            hidden = inputs.index_fill(time, torch.arange(position + 1, length, device=inputs.device), self.fill)
            output = main_tensor(self.model(hidden, *args, **kwargs))
            if output is None or output.shape[time : time + 1] != (length,):
                found = "no tensor" if output is None else list(output.shape)
                raise LogprobeError(
                    f"The input {list(inputs.shape)} has {length} positions on axis {time}, but the output is {found}. "
                    "Check time_dim, and have the model return an output for each position, on that axis."
                )
            kept.append(output.select(time, position).clone())  # a view would keep the whole output alive
        return torch.stack(kept, time)

    def extra_repr(self) -> str:
        return f"time_dim={self.time_dim}, fill={self.fill}"


def check_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        whole_number(name, size, 1)


def check_axis(name: str, dim: Any, tensor: Tensor) -> int:
    """Return the axis `dim` of the input `tensor`, counted from the front."""
    if not isinstance(dim, Integral) or not -tensor.ndim <= int(dim) < tensor.ndim:
        raise LogprobeError(
            f"{name}={dim!r} is not an axis of the input, whose shape is {list(tensor.shape)}. "
            "Use time_dim=1 for [batch, time, …] and time_dim=0 for [time, batch, …].",
            kind="bad value",
            option=name,
        )
    return int(dim) % tensor.ndim


def main_tensor(output: Any) -> Tensor | None:
    """Return the logits in a module's output if it names them, or else its first tensor that is not a scalar loss."""
    if isinstance(output, Tensor):
        return output if output.ndim else None
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if isinstance(logits, Tensor):
        return logits
    if isinstance(output, Mapping):
        output = list(output.values())
    elif is_dataclass(output):
        output = [getattr(output, field.name) for field in fields(output)]
    if not isinstance(output, tuple | list):
        return None
    return next((part for part in map(main_tensor, output) if part is not None), None)
