"""Make any model causal by never showing it the future."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from logprobe.core.errors import LogprobeError
from logprobe.nn.shapes import check_axis, main_tensor


def mask_future(model: Callable[..., Any], *, time_dim: int = 1, fill: float = 0) -> nn.Module:
    """A module whose output at position t is `model`'s when every input after t is replaced by `fill`.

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
