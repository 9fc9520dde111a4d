"""Faster modules that compute the same function as a model's own."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations

from logprobe.backends.torch.forward import is_hooked

_TANH_GELUS = (activations.NewGELUActivation, activations.FastGELUActivation, activations.GELUTanh)
_SLOPE = 2 * math.sqrt(2 / math.pi)


class TanhGelu(nn.Module):
    """GPT-2's GELU, which transformers computes in eight passes over fresh memory."""

    def forward(self, x: Tensor) -> Tensor:
        if x.device.type != "cpu" or x.dtype != torch.float32:
            return nn.functional.gelu(x, approximate="tanh")
        # (1 + tanh u) / 2 = sigmoid 2u, and torch's sigmoid is much faster on a CPU than its tanh.
        return torch.addcmul(x.new_tensor(_SLOPE), x, x, value=0.044715 * _SLOPE).mul_(x).sigmoid_().mul_(x)


class RmsNorm(nn.Module):
    """Llama's norm, which transformers computes in eight kernels, mostly in float32. On CUDA torch has it as one."""

    def __init__(self, weight: Tensor, epsilon: float) -> None:
        super().__init__()
        self.weight = weight
        self.epsilon = epsilon

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.rms_norm(x, self.weight.shape, self.weight, self.epsilon)


def slow_modules(module: nn.Module) -> list[str]:
    return [name for name, child in module.named_modules() if _faster(child) is not None]


def fuse(module: nn.Module) -> None:
    """Swap the slow modules in place, so give it a twin."""
    for name, child in list(module.named_modules()):
        if (faster := _faster(child)) is not None:
            module.set_submodule(name, faster)


def _faster(layer: Any) -> nn.Module | None:
    """A guess by its class, which the probe then tries."""
    if is_hooked(layer):
        return None
    if type(layer) in _TANH_GELUS:
        return TanhGelu()
    if type(layer).__name__.endswith("RMSNorm") and hasattr(layer, "variance_epsilon") and hasattr(layer, "weight"):
        return RmsNorm(layer.weight, layer.variance_epsilon)
    return None
