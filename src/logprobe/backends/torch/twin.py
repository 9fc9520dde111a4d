"""A stand-in for a module that shares its weights and can be rewired without touching it."""

from functools import partial
from types import MethodType
from typing import Any

from torch import nn


def twin(module: nn.Module) -> nn.Module:
    """A copy in evaluation mode with its own children, hooks and attributes, and the very same tensors.

    Whatever a forward pass or the engine changes, it changes here: the original keeps its mode, its layers and its
    caches, and two threads can score with one model.
    """
    made: dict[int, nn.Module] = {}

    def clone(original: nn.Module) -> nn.Module:
        if id(original) not in made:
            made[id(original)] = new = object.__new__(type(original))
            vars(new).update({name: _rebound(value, original, new) for name, value in vars(original).items()})
            vars(new)["_modules"] = {
                name: None if child is None else clone(child) for name, child in original._modules.items()
            }
            vars(new).update(training=False, _compiled_call_impl=None)  # a compiled call would run the original
        return made[id(original)]

    return clone(module)


def _rebound(value: Any, original: nn.Module, new: nn.Module) -> Any:
    """An attribute for the copy. Libraries such as accelerate store a `forward` that is bound to its module."""
    if isinstance(value, MethodType) and value.__self__ is original:
        return MethodType(value.__func__, new)
    if isinstance(value, partial) and value.args and value.args[0] is original:
        return partial(value.func, new, *value.args[1:], **value.keywords)
    return value.copy() if isinstance(value, dict | set) else value
