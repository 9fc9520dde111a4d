"""A linear layer over positions, in which no position reads a later one."""

import torch
from torch import Tensor, nn

from logprobe.core.errors import LogprobeError
from logprobe.nn.shapes import check_axis, check_sizes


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
        """As in nn.Linear, with each position's own number of inputs."""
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
                f"with time on axis {time}. Change groups."
            )
        grouped = inputs.unflatten(-1, (self.groups, -1)) if self.groups > 1 else inputs[..., None, None]
        weight = self.weight[:, :length, :length].tril()
        mixed = torch.einsum("gts,...sgf->...tgf", weight, grouped.movedim(time, -3))
        if self.bias is not None:
            mixed = mixed + self.bias[:, :length].T[..., None].to(mixed.dtype)
        return mixed.movedim(-3, time).reshape(shape)

    def extra_repr(self) -> str:
        return f"{self.max_length}, groups={self.groups}, time_dim={self.time_dim}, bias={self.bias is not None}"
