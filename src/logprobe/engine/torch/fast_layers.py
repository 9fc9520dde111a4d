"""Faster layers that compute the same function as a model's own: fused activations and norms, and attention."""

import math
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from transformers import activations

from logprobe.engine.torch.modules import is_hooked

_TANH_GELUS = (activations.NewGELUActivation, activations.FastGELUActivation, activations.GELUTanh)
_SLOPE = 2 * math.sqrt(2 / math.pi)
_IN_CACHE = 2**17  # numbers
_QUERIES_AT_ONCE = 64
_BLOCKED_LENGTHS = range(192, 641)


class TanhGelu(nn.Module):
    """GPT-2's GELU, which transformers computes in eight passes over fresh memory."""

    def forward(self, x: Tensor) -> Tensor:
        if x.device.type != "cpu" or x.dtype != torch.float32:
            return nn.functional.gelu(x, approximate="tanh")
        # (1 + tanh u) / 2 = sigmoid 2u, and torch's sigmoid is much faster on a CPU than its tanh.
        result = x.new_empty(x.shape)
        for part, out in zip(x.reshape(-1).split(_IN_CACHE), result.view(-1).split(_IN_CACHE), strict=True):
            torch.mul(part, part, out=out).mul_(0.044715 * _SLOPE).add_(_SLOPE).mul_(part).sigmoid_().mul_(part)
        return result


class RmsNorm(nn.Module):
    """Llama's norm, which transformers computes in eight kernels, mostly in float32. On CUDA torch has it as one."""

    def __init__(self, weight: Tensor, epsilon: float) -> None:
        super().__init__()
        self.weight = weight
        self.epsilon = epsilon

    def forward(self, x: Tensor) -> Tensor:
        if x.device.type != "cpu" or not x.dtype == self.weight.dtype == torch.float32 or self.weight.ndim != 1:
            return nn.functional.rms_norm(x, self.weight.shape, self.weight, self.epsilon)
        mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1])
        return (x * mean_square.add_(self.epsilon).rsqrt_()).mul_(self.weight)


class GatedMlp(nn.Module):
    """Llama's MLP, in place. It then holds two of its wide activations at once, and not three."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = layer.gate_proj, layer.up_proj, layer.down_proj

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(nn.functional.silu(self.gate_proj(x), inplace=True).mul_(self.up_proj(x)))


class _CausalBlocks(TorchFunctionMode):
    """Skips the future in rows that are too short for torch, whose CPU attention skips it in steps of 512 keys."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        is_causal = func is nn.functional.scaled_dot_product_attention and options.get("is_causal")
        if not is_causal or len(args) != 3 or options.get("attn_mask") is not None:
            return func(*args, **options)
        queries, keys, values = args
        length = queries.shape[-2]
        future = queries.new_full((length, keys.shape[-2]), -math.inf).triu_(1)
        blocks = []
        for first in range(0, length, _QUERIES_AT_ONCE):
            stop = min(length, first + _QUERIES_AT_ONCE)
            own = options | {"is_causal": False, "attn_mask": future[first:stop, :stop]}
            blocks.append(func(queries[..., first:stop, :], keys[..., :stop, :], values[..., :stop, :], **own))
        return torch.cat(blocks, -2)


class _RepeatedKeys(TorchFunctionMode):
    """Gives each query head its own keys. In float32, CUDA takes shared ones only in a kernel that holds all scores."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func is nn.functional.scaled_dot_product_attention and options.get("enable_gqa") and len(args) >= 3:
            repeated = (each.repeat_interleave(args[0].shape[-3] // each.shape[-3], -3) for each in args[1:3])
            args, options = (args[0], *repeated, *args[3:]), options | {"enable_gqa": False}
        return func(*args, **options)


def attention_kernels(
    device: torch.device, dtype: torch.dtype, length: int, fused: bool
) -> AbstractContextManager[Any]:
    """Return the context for a pass over rows of this length. cuDNN is left out: it builds a graph for each shape."""
    if device.type != "cuda":
        may_block = fused and device.type == "cpu" and dtype == torch.float32 and length in _BLOCKED_LENGTHS
        return _CausalBlocks() if may_block else nullcontext()
    stack = ExitStack()
    stack.enter_context(sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]))
    if dtype == torch.float32:
        stack.enter_context(_RepeatedKeys())
    return stack


def has_slow_layers(module: nn.Module) -> bool:
    return any(_faster_layer(child) is not None for child in module.modules())


def fuse_layers(module: nn.Module) -> None:
    """Swap the slow layers in place. The module must be a `shared_copy`."""
    for name, child in list(module.named_modules()):
        if (faster := _faster_layer(child)) is not None:
            module.set_submodule(name, faster)


def _faster_layer(layer: Any) -> nn.Module | None:
    """Guess a replacement from the layer's class. The probe then tries it."""
    if is_hooked(layer):
        return None
    if type(layer) in _TANH_GELUS:
        return TanhGelu()
    if type(layer).__name__.endswith("RMSNorm") and hasattr(layer, "variance_epsilon") and hasattr(layer, "weight"):
        return RmsNorm(layer.weight, layer.variance_epsilon)
    return GatedMlp(layer) if _is_llamas_mlp(layer) else None


def _is_llamas_mlp(layer: Any) -> bool:
    """Return whether it has Llama's very code. Others add a clamp or the like, which a short trial may not reach."""
    if not isinstance(getattr(layer, "act_fn", None), nn.SiLU | activations.SiLUActivation):
        return False
    from transformers.models.llama.modeling_llama import LlamaMLP

    own, llamas = (getattr(each.forward, "__code__", None) for each in (type(layer), LlamaMLP))
    is_same = all(getattr(own, part, None) == getattr(llamas, part) for part in ("co_code", "co_names"))
    is_watched = any(part._forward_hooks or part._forward_pre_hooks for part in layer.modules())
    return is_same and not is_watched
