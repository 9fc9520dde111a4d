"""Calling a module of any make, and judging how closely two calls agree."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from logprobe.engine.torch.precision import float32_products
from logprobe.engine.torch.twin import unwrap_module


def device_and_dtype(module: nn.Module) -> tuple[torch.device, torch.dtype]:
    """The device that takes the module's input, and the coarsest floating-point type that it computes in."""
    weights = [weight for weight in module.parameters() if weight.is_floating_point()]
    device = next((weight.device for weight in weights if not weight.is_meta), torch.device("cpu"))
    dtypes = {weight.dtype for weight in weights if weight.dtype.itemsize > 1}  # 8 bits are only for storing
    coarsest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)
    return device, coarsest


def forward_arguments(module: nn.Module) -> set[str]:
    """The arguments that the forward pass names. It would swallow others without using them."""
    inner: Any = module
    if hasattr(inner, "get_base_model"):  # peft's wrapper
        inner = unwrap_module(inner.get_base_model())
    function = vars(inner).get("_old_forward", inner.forward)  # the one behind a device map's hook
    return set(inspect.signature(function).parameters)


def n_virtual_tokens(module: nn.Module) -> int:
    """How many positions prompt or prefix tuning puts before the text."""
    if getattr(module, "_adapters_disabled", False) or not hasattr(module, "prompt_encoder"):
        return 0
    return int(getattr(module.active_peft_config, "num_virtual_tokens", 0))


def is_hooked(layer: nn.Module) -> bool:
    """Whether someone has hooked into this layer's forward pass, or replaced it."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer))


def forward(module: nn.Module, ids: Tensor, **inputs: Any) -> Tensor | None:
    """The logits for `ids` [batch, time], or None if the module returns none."""
    logits = call(module, ids, **inputs)
    return None if logits is None else at_positions_of(module, logits, ids)


def at_positions_of(module: nn.Module, states: Tensor, ids: Tensor) -> Tensor:
    """Of an array [batch, positions, …], the positions of `ids`."""
    if n_virtual_tokens(module):
        return states[:, -ids.shape[1] :]
    if type(module).__name__ == "PerceiverForMaskedLM":  # which predicts at all the positions that it could have
        return states[:, : ids.shape[1]]
    return states


def call(module: nn.Module, ids: Tensor, **inputs: Any) -> Tensor | None:
    """What the module returns as logits."""
    named = forward_arguments(module)
    if "attention_mask" in named:
        inputs.setdefault("attention_mask", torch.ones_like(ids))
    if "use_cache" in named:
        inputs.setdefault("use_cache", False)
    if "input_ids" in named and "inputs" not in named:
        return _logits_in(module(input_ids=ids, **inputs))
    if "targets" in named:  # without them nanoGPT predicts at the last position alone
        logits = _logits_in(module(ids, targets=torch.zeros_like(ids), **inputs))
        if logits is not None and logits.ndim == 3:  # with them others return their loss alone
            return logits
    return _logits_in(module(ids, **inputs))


def _logits_in(output: Any) -> Tensor | None:
    if isinstance(output, dict):
        output = output.get("logits")
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    logits = getattr(output, "logits", output)
    return logits if isinstance(logits, Tensor) else None


@contextmanager
def exact_inference(*devices: torch.device) -> Iterator[None]:
    """No gradients, and no lower precision leaking in from the caller's autocast block or TF32 switch."""
    _settle_vector_math()
    with torch.inference_mode(), float32_products, ExitStack() as stack:
        for kind in {device.type for device in devices}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@cache
def _settle_vector_math() -> None:
    """Call MKL's vector functions once on one thread. When threads race for the first call, one of them can get a
    low-accuracy kernel, which moved GPT-2's logits by 1e-3: https://github.com/pytorch/pytorch/issues/188792"""
    for dtype in (torch.float32, torch.float64):
        for function in (torch.cos, torch.erf, torch.exp, torch.log, torch.sin, torch.sqrt, torch.tanh):
            function(torch.ones(1, dtype=dtype, device="cpu"))


def rounding_noise(logits: Tensor, dtype: torch.dtype) -> float:
    """The mean difference that rounding alone may put between two ways to compute these logits."""
    roundings = 1 if torch.finfo(dtype).bits < 32 else 64  # half precision accumulates its sums in float32
    epsilon = max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps)
    largest = logits[logits.abs() < 1e4].abs().max().item()  # a head may rule tokens out with a huge negative logit
    return float(roundings * epsilon * max(largest, 1.0))
