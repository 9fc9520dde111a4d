"""Faster modules that compute the same function as a model's own."""

import math

import torch
from torch import Tensor, nn
from transformers import activations

_TANH_GELUS = (activations.NewGELUActivation, activations.FastGELUActivation, activations.GELUTanh)
_SLOPE = 2 * math.sqrt(2 / math.pi)


class TanhGelu(nn.Module):
    """GPT-2's GELU, which transformers computes in eight passes over fresh memory."""

    def forward(self, x: Tensor) -> Tensor:
        if x.device.type != "cpu" or x.dtype != torch.float32:
            return nn.functional.gelu(x, approximate="tanh")
        # (1 + tanh u) / 2 = sigmoid 2u, and torch's sigmoid is much faster on a CPU than its tanh.
        return torch.addcmul(x.new_tensor(_SLOPE), x, x, value=0.044715 * _SLOPE).mul_(x).sigmoid_().mul_(x)


def slow_modules(module: nn.Module) -> list[str]:
    return [
        name
        for name, child in module.named_modules()
        if type(child) in _TANH_GELUS and not child._forward_hooks and not child._forward_pre_hooks
    ]


def fuse(module: nn.Module) -> None:
    """Swap the slow modules in place, so give it a twin."""
    for name in slow_modules(module):
        module.set_submodule(name, TanhGelu())
