"""Put back whatever a forward pass changes in modules: their attributes and tensors."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from logprobe.core.errors import LogprobeError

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
            device = "cpu" if is_weight else tensor.device
            steps.append(partial(_reset, tensor, tensor.detach().to(device, copy=True)))
        if tensor.grad_fn is None:
            steps.append(partial(_leave_graph, tensor))

    def restore() -> None:
        for step in steps:
            step()

    return restore


def _refill(container: Any, saved: Any) -> None:
    container.clear()
    if isinstance(container, list):
        container.extend(saved)
    else:
        container.update(saved)


def _refill_cache(container: Any, saved: Any) -> None:
    """Containers without tensors, such as those of hooks, are not the model's memory of its inputs."""
    if container and any(isinstance(leaf, Tensor) for leaf in tree_leaves(container)):
        _refill(container, saved)


def _leave_graph(tensor: Tensor) -> None:
    """A buffer that is written to with gradients on would tie the caller's next backward pass to ours."""
    if tensor.grad_fn is not None and not tensor._is_view():
        tensor.detach_()


def _reset(tensor: Tensor, saved: Tensor) -> None:
    """Through `.data`, so that a backward pass which the caller has yet to run sees no change."""
    saved = saved.to(tensor.device)
    if tensor.shape != saved.shape or tensor.dtype != saved.dtype:
        tensor.data = saved.clone()
    elif not torch.equal(tensor, saved):
        tensor.data.copy_(saved)
