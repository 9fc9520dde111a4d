"""Faster layers that compute the same function as a model's own: fused activations and norms, and oneDNN's products.

oneDNN is much faster than torch's default on some CPUs, such as AMD's Zen 5. torch holds it, but reaches its products
on packed weights only through two private operators.
"""

import math
import os
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import activations
from transformers.pytorch_utils import Conv1D

from logprobe.core.options import one_of
from logprobe.engine.identity import cached_on_disk
from logprobe.engine.torch.digests import processor
from logprobe.engine.torch.modules import is_hooked
from logprobe.engine.torch.numerics import fixed_noise

_TANH_GELUS = (activations.NewGELUActivation, activations.FastGELUActivation, activations.GELUTanh)
_SLOPE = 2 * math.sqrt(2 / math.pi)
_IN_CACHE = 2**17  # numbers
_QUERIES_AT_ONCE = 64
_BLOCKED_LENGTHS = range(192, 641)

_USUAL_ROWS = 1024  # for which weights are packed
_FEWEST_ROWS = 64  # that make up for packing a weight that is not kept
_MOST_KEPT = 2**30  # bytes of packed weights. Those of a larger model are packed for each product, and let go.
_WORTHWHILE = 1.2  # times as fast
_TRIAL_SHAPES = ((2048, 768), (768, 2048))  # of weights
_TRIAL_ROWS, _TRIAL_TURNS = 512, 5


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


def blocked_causal_attention(length: int) -> AbstractContextManager[Any]:
    """Return the context for a pass in float32 on a CPU, over rows of this length."""
    return _CausalBlocks() if length in _BLOCKED_LENGTHS else nullcontext()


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
    return None


class PackedWeights:
    """The weights that one run has packed for oneDNN. They go when it ends, so none can be older than the model."""

    def __init__(self) -> None:
        self._packed: dict[Hashable, Tensor] = {}
        self._room = min(_MOST_KEPT, psutil.virtual_memory().available // 4)
        self._lock = threading.Lock()

    def linear(self, inputs: Tensor, key: Hashable, weight: Callable[[], Tensor], bias: Tensor | None) -> Tensor:
        """Compute torch's `linear`. `weight` is called only if none is kept under that key."""
        packed = self._packed.get(key)
        if packed is None:
            plain = weight()
            if plain.nbytes > self._room and inputs.numel() < _FEWEST_ROWS * inputs.shape[-1]:
                return nn.functional.linear(inputs, plain, bias)
            packed = _pack(plain)
            with self._lock:
                if key not in self._packed and plain.nbytes <= self._room:
                    self._packed[key] = packed
                    self._room -= plain.nbytes
        return _product(inputs, packed, bias)

    def patch_layers(self, module: nn.Module) -> None:
        """Route the plain linear layers through oneDNN, in place. The module must be a `shared_copy`."""
        layer: Any
        for layer in module.modules():
            if type(layer) in (nn.Linear, Conv1D) and "forward" not in vars(layer) and _is_plain(layer.weight):
                weight = layer.weight.T if type(layer) is Conv1D else layer.weight
                vars(layer)["forward"] = partial(self._forward, weight, layer.bias)

    def _forward(self, weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
        if inputs.dtype != weight.dtype or not inputs.numel():
            return nn.functional.linear(inputs, weight, bias)
        return self.linear(inputs, weight_key(weight), lambda: weight, bias)


def weight_key(weight: Tensor) -> Hashable:
    """Return a key that is equal for the same weight in two copies of a model, or in two models that share it."""
    return weight.data_ptr(), weight.shape, weight.stride(), weight.dtype


def use_onednn(dtype: torch.dtype) -> bool:
    """Return whether to multiply through oneDNN on this machine. LOGPROBE_PRODUCTS overrules the timed trial."""
    asked = one_of("LOGPROBE_PRODUCTS", os.environ.get("LOGPROBE_PRODUCTS") or None, (None, "torch", "onednn"))
    if asked == "torch" or not _works(dtype):
        return False
    return asked == "onednn" or _speedup(dtype) >= _WORTHWHILE


def _is_plain(weight: object) -> bool:
    return type(weight) is nn.Parameter and weight.is_cpu and weight.layout == torch.strided and _works(weight.dtype)


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), _USUAL_ROWS)


def _product(inputs: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")


@cache
def _works(dtype: torch.dtype) -> bool:
    """Return whether this build of torch has the operators, and they compute what they should."""
    if dtype not in (torch.float32, torch.bfloat16):
        return False
    values = fixed_noise(3, 40, 24).to(dtype)
    weight = values[0]
    bias = values[1, :, 0].contiguous()
    try:
        found = _product(values, _pack(weight), bias)
    except Exception:  # they are absent, or have other arguments now, or this CPU lacks the instructions
        return False
    expected = nn.functional.linear(values, weight, bias)
    return found.shape == expected.shape and torch.allclose(found, expected, atol=200 * torch.finfo(dtype).eps)


@cache
def _speedup(dtype: torch.dtype) -> float:
    key = ["products", *processor(), torch.__version__, str(dtype)]
    return float(cached_on_disk(key, partial(_measure_speedup, dtype)))


def _measure_speedup(dtype: torch.dtype) -> float:
    """Time both ways in turns. Each one's best time counts, so that other work on the machine sways it little."""
    usual = onednn = 0.0
    for shape in _TRIAL_SHAPES:
        weight = fixed_noise(*shape).to(dtype)
        inputs = fixed_noise(_TRIAL_ROWS, shape[1]).to(dtype)
        ways = [partial(nn.functional.linear, inputs, weight), partial(_product, inputs, _pack(weight), None)]
        seconds = [list(map(_seconds, ways)) for _ in range(_TRIAL_TURNS)]
        usual += min(turn[0] for turn in seconds)
        onednn += min(turn[1] for turn in seconds)
    return usual / onednn


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
