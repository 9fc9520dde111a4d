"""Matrix products through oneDNN, on the CPUs where it is much faster than torch's default, such as AMD's Zen 5.

torch holds oneDNN, but reaches its products on packed weights only through two private operators.
"""

import os
import threading
import time
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from logprobe.core.options import one_of
from logprobe.engine.remembered import remembered
from logprobe.engine.torch.chance import fixed_noise
from logprobe.engine.torch.machine import processor

_USUAL_ROWS = 1024  # for which weights are packed
_FEWEST_ROWS = 64  # that pay for packing a weight that is not kept
_MOST_KEPT = 2**30  # bytes of packed weights. Those of a larger model are packed for each product, and let go.
_WORTHWHILE = 1.2  # times as fast
_TRIAL_SHAPES = ((2048, 768), (768, 2048))  # of weights
_TRIAL_ROWS, _TRIAL_TURNS = 512, 5


class Products:
    """The packed weights of one run. They go when it ends, so none can be older than the model."""

    def __init__(self) -> None:
        self._packed: dict[Hashable, Tensor] = {}
        self._room = min(_MOST_KEPT, psutil.virtual_memory().available // 4)
        self._lock = threading.Lock()

    def linear(self, inputs: Tensor, key: Hashable, weight: Callable[[], Tensor], bias: Tensor | None) -> Tensor:
        """As torch's `linear`. `weight` is asked only if none is kept under that key."""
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

    def take_over(self, module: nn.Module) -> None:
        """Its plain linear layers, in place, so give it a twin."""
        layer: Any
        for layer in module.modules():
            if type(layer) in (nn.Linear, Conv1D) and "forward" not in vars(layer) and _is_plain(layer.weight):
                weight = layer.weight.T if type(layer) is Conv1D else layer.weight
                vars(layer)["forward"] = partial(self._forward, weight, layer.bias)

    def _forward(self, weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
        if inputs.dtype != weight.dtype or not inputs.numel():
            return nn.functional.linear(inputs, weight, bias)
        return self.linear(inputs, key_of(weight), lambda: weight, bias)


def key_of(weight: Tensor) -> Hashable:
    """Equal for the same weight in two twins, or in two models that share it."""
    return weight.data_ptr(), weight.shape, weight.stride(), weight.dtype


def use_onednn(dtype: torch.dtype) -> bool:
    """Whether to use these products on this machine. LOGPROBE_PRODUCTS overrules the trial."""
    asked = one_of("LOGPROBE_PRODUCTS", os.environ.get("LOGPROBE_PRODUCTS") or None, (None, "torch", "onednn"))
    if asked == "torch" or not _works(dtype):
        return False
    return asked == "onednn" or _gain(dtype) >= _WORTHWHILE


def _is_plain(weight: object) -> bool:
    return type(weight) is nn.Parameter and weight.is_cpu and weight.layout == torch.strided and _works(weight.dtype)


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), _USUAL_ROWS)


def _product(inputs: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")


@cache
def _works(dtype: torch.dtype) -> bool:
    """Whether this build of torch has the operators, and they compute what they did."""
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
def _gain(dtype: torch.dtype) -> float:
    key = ["products", *processor(), torch.__version__, str(dtype)]
    return float(remembered(key, partial(_timed_gain, dtype)))


def _timed_gain(dtype: torch.dtype) -> float:
    """The two take turns, and each one's best time counts, so that other work on the machine sways it little."""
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
