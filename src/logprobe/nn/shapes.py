"""Sizes, axes and outputs as users give them, checked."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from numbers import Integral
from typing import Any

from torch import Tensor

from logprobe.core.errors import LogprobeError
from logprobe.core.options import whole_number


def check_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        whole_number(name, size, 1)


def check_axis(name: str, dim: Any, tensor: Tensor) -> int:
    """The axis `dim` of the input `tensor`, counted from the front."""
    if not isinstance(dim, Integral) or not -tensor.ndim <= int(dim) < tensor.ndim:
        raise LogprobeError(
            f"{name}={dim!r} is not an axis of the input, whose shape is {list(tensor.shape)}. "
            "Use time_dim=1 for [batch, time, …] and time_dim=0 for [time, batch, …]."
        )
    return int(dim) % tensor.ndim


def main_tensor(output: Any) -> Tensor | None:
    """The tensor in what a module returns: its logits if it names them, else the first that is not a scalar loss."""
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
