"""Put back whatever a forward pass changes: modules' attributes and tensors, and the random state."""

import copy
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from logprobe.errors import LogprobeError

Restore = Callable[[], None]

_REGISTERS = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")


def remember(roots: Iterable[nn.Module], *, weights: bool) -> Restore:
    """A function that puts the modules back as they are now. With `weights`, it holds a copy of those on the CPU."""
    steps: list[Callable[[], Any]] = []
    tensors: dict[int, Tensor] = {}
    for module in dict.fromkeys(module for root in roots for module in root.modules()):
        steps.append(partial(_refill, vars(module), dict(vars(module))))
        for name, value in vars(module).items():
            if isinstance(value, torch.Generator):
                steps.append(partial(value.set_state, value.get_state()))
            elif name in _REGISTERS and isinstance(value, dict | set):
                steps.append(partial(_refill, value, copy.copy(value)))
            elif isinstance(value, dict | list):
                steps.append(partial(_refill_cache, value, copy.copy(value)))
        own = [*module.parameters(recurse=False), *module.buffers(recurse=False), *vars(module).values()]
        tensors |= {id(tensor): tensor for tensor in own if isinstance(tensor, Tensor)}
    for tensor in tensors.values():
        if nn.parameter.is_lazy(tensor):
            raise LogprobeError("The model has lazy layers, which the audit would initialise. Call it once first.")
        is_weight = isinstance(tensor, nn.Parameter)
        if tensor.layout == torch.strided and not tensor.is_meta and (weights or not is_weight):
            steps.append(partial(_reset, tensor, tensor.detach().to("cpu" if is_weight else tensor.device, copy=True)))

    def restore() -> None:
        for step in steps:
            step()

    return restore


def _refill(container: Any, saved: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(saved)


def _refill_cache(container: Any, saved: Any) -> None:
    """Containers without tensors, such as those of hooks, are not the model's memory of its inputs."""
    if container and any(isinstance(leaf, Tensor) for leaf in tree_leaves(container)):
        _refill(container, saved)


def _reset(tensor: Tensor, saved: Tensor) -> None:
    """Through `.data`, so that a backward pass which the caller has yet to run sees no change."""
    saved = saved.to(tensor.device)
    if tensor.shape != saved.shape or tensor.dtype != saved.dtype:
        tensor.data = saved.clone()
    elif not torch.equal(tensor, saved):
        tensor.data.copy_(saved)


def accelerators(devices: Iterable[torch.device]) -> set[torch.device]:
    """Those of `devices` that have a random state of their own, and the GPU that a function might move to."""
    current = [torch.device("cuda", torch.cuda.current_device())] if torch.cuda.is_initialized() else []
    return {device for device in [*devices, *current] if device.type not in ("cpu", "meta")}


@contextmanager
def seeded(seed: int, devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """The same draws from torch, NumPy and `random` in every such block, and the caller's own again after it."""
    backends = {device: torch.get_device_module(device) for device in accelerators(devices)}
    on_devices = {device: backend.get_rng_state(device) for device, backend in backends.items()}
    on_cpu, of_numpy, of_python = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        torch.default_generator.manual_seed(seed)  # torch.manual_seed would reach every GPU, even one started later
        np.random.seed(seed)
        random.seed(seed)
        for device, backend in backends.items():
            backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield
    finally:
        torch.set_rng_state(on_cpu)
        np.random.set_state(of_numpy)
        random.setstate(of_python)
        for device, backend in backends.items():
            backend.set_rng_state(on_devices[device], device)
