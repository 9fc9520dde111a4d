"""Keep a run's arithmetic exact and repeatable: no lowered precision, float32 trials, and seeded random draws."""

import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from logprobe.engine.torch.lazy import LazyTensor, converted, is_plain
from logprobe.engine.torch.modules import shared_copy

HALF = (torch.float16, torch.bfloat16)


@contextmanager
def exact_inference(*devices: torch.device) -> Iterator[None]:
    """Run without gradients, and without lower precision from the caller's autocast block or TF32 switch."""
    _settle_vector_math()
    with torch.inference_mode(), _float32_products, ExitStack() as stack:
        for kind in {device.type for device in devices}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@cache
def _settle_vector_math() -> None:
    """Call MKL's vector functions once on one thread.

    When threads race for the first call, one of them can get a low-accuracy kernel, which moved GPT-2's logits by 1e-3:
    https://github.com/pytorch/pytorch/issues/188792
    """
    for dtype in (torch.float32, torch.float64):
        for function in (torch.cos, torch.erf, torch.exp, torch.log, torch.sin, torch.sqrt, torch.tanh):
            function(torch.ones(1, dtype=dtype, device="cpu"))


def rounding_noise(logits: Tensor, dtype: torch.dtype) -> float:
    """Return the mean difference that rounding alone may put between two ways to compute these logits."""
    roundings = 1 if torch.finfo(dtype).bits < 32 else 64  # half precision accumulates its sums in float32
    epsilon = max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps)
    largest = logits[logits.abs() < 1e4].abs().max().item()  # a head may rule tokens out with a huge negative logit
    return float(roundings * epsilon * max(largest, 1.0))


class _Float32Products:
    """A block in which float32 products use no TF32 or bfloat16.

    The switches hold for the whole process, so the first thread to enter sets them, and the last puts them back.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._n_inside = 0
        self._undo = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._n_inside:
                self._undo.enter_context(_switches_off())
            self._n_inside += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._n_inside -= 1
            if not self._n_inside:
                self._undo.close()


_float32_products = _Float32Products()


@contextmanager
def _switches_off() -> Iterator[None]:
    """Turn off torch's older switches and its newer ones. When they disagree, products and `cudnn.flags` raise."""
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    had_cudnn = False
    if torch.cuda.is_initialized():
        switches += [backends.cudnn.conv, backends.cudnn.rnn]  # these two are on by default
        with suppress(RuntimeError):  # the caller has set the newer ones
            had_cudnn = backends.cudnn.allow_tf32
    before = [switch.fp32_precision for switch in switches]
    older = "highest"
    with suppress(RuntimeError):  # the caller has set the newer ones
        older = torch.get_float32_matmul_precision()
    if older != "highest":
        torch.set_float32_matmul_precision("highest")
    if had_cudnn:
        backends.cudnn.allow_tf32 = False
    for switch in switches:
        if switch.fp32_precision in ("tf32", "bf16"):
            switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        if older != "highest":
            torch.set_float32_matmul_precision(older)
        if had_cudnn:
            backends.cudnn.allow_tf32 = True
        for switch, value in zip(switches, before, strict=True):
            if switch.fp32_precision != value:
                switch.fp32_precision = value


def upcast_copy(module: nn.Module) -> nn.Module:
    """Return a copy that computes in float32, for a trial whose verdict rounding could hide. It takes no gradients."""
    copy = shared_copy(module)
    with torch.inference_mode():
        for layer in copy.modules():
            for own in (layer._parameters, layer._buffers, vars(layer)):
                own.update({name: _upcast_value(value) for name, value in own.items()})
    return copy


def _upcast_value(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value in HALF:  # such as the type in which a quantised layer computes
        return torch.float32
    if not (is_plain(value) or isinstance(value, LazyTensor)) or value.dtype not in HALF:
        return value
    if value.is_meta:  # accelerate converts an offloaded weight to the type of its placeholder
        return nn.Parameter(value.float(), requires_grad=False)
    return converted(value, torch.float32)


def fixed_noise(*shape: int) -> torch.Tensor:
    """Return the same normal draws every time, in float32 on the CPU. No global state is touched."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")


def _accelerators(devices: Iterable[torch.device]) -> set[torch.device]:
    """Return the devices that have a random state of their own, and the GPU that a function might move to."""
    used = set(devices)
    if torch.cuda.is_initialized():
        used.add(torch.device("cuda", torch.cuda.current_device()))
    return {device for device in used if device.type not in ("cpu", "meta")}


@contextmanager
def seeded(seed: int, devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Give the same draws from torch, NumPy and `random` in every such block, and restore the caller's state after."""
    drivers = {device: torch.get_device_module(device) for device in _accelerators(devices)}
    on_devices = {device: driver.get_rng_state(device) for device, driver in drivers.items()}
    on_cpu = torch.get_rng_state()
    of_numpy = np.random.get_state()
    of_python = random.getstate()
    try:
        torch.default_generator.manual_seed(seed)  # torch.manual_seed would reach every GPU, even one started later
        np.random.seed(seed % 2**32)
        random.seed(seed)
        for device, driver in drivers.items():
            driver.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield
    finally:
        torch.set_rng_state(on_cpu)
        np.random.set_state(of_numpy)
        random.setstate(of_python)
        for device, driver in drivers.items():
            driver.set_rng_state(on_devices[device], device)
