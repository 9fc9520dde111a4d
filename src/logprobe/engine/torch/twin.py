"""A stand-in for a module that shares its weights and can be rewired without touching it."""

from functools import partial
from types import MethodType
from typing import Any

from torch import nn

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def shared_copy(module: nn.Module) -> nn.Module:
    """A copy in evaluation mode with its own children, hooks and attributes, and the very same tensors.

    Whatever a forward pass or the engine changes, it changes here: the original keeps its mode, its layers and its
    caches, and two threads can score with one model. The copy runs uncompiled, and without a trainer's autocast.
    """
    originals = list(module.modules())
    copies = {id(original): object.__new__(type(original)) for original in originals}
    for original in originals:
        own = {name: _rebound(value, copies) for name, value in _plain_attributes(original).items()}
        own["_modules"] = {name: copies.get(id(child)) for name, child in original._modules.items()}
        if (inner := _inside(original)) is not None:
            own["forward"] = copies[id(inner)]
        if hasattr(original, "_rescale_layers"):  # RWKV would divide the shared weights in place, for every new twin
            own["_rescale_layers"] = lambda: None
        vars(copies[id(original)]).update(own, training=False, _compiled_call_impl=None)
    return copies[id(module)]


def unwrap_module(module: nn.Module) -> nn.Module:
    """The model inside torch.compile's and data parallelism's wrappers."""
    inner = _inside(module)
    return module if inner is None else unwrap_module(inner)


def _inside(module: nn.Module) -> nn.Module | None:
    if isinstance(module, _WRAPPERS):
        return module.module
    return dict(module.named_children()).get("_orig_mod")


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    """With the `forward` that it had before accelerate gave it mixed precision, or torch.compile replaced it."""
    own = dict(vars(module))
    part = getattr(own.get("forward"), "__self__", module)
    if isinstance(part, nn.Module) and part is not module and own["forward"] == part.forward:
        own["forward"] = partial(_forward_of, part)  # as peft's wrapper has while its virtual tokens are off
    elif "forward" in own:
        forward = own.pop("_original_forward", own["forward"])
        while hasattr(forward, "_torchdynamo_orig_callable"):
            forward = forward._torchdynamo_orig_callable
        own["forward"] = forward
        if forward == MethodType(type(module).forward, module):
            del own["forward"]
    return own


def _forward_of(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return module.forward(*args, **kwargs)


def _rebound(value: Any, copies: dict[int, nn.Module]) -> Any:
    """An attribute for the copy. Libraries such as accelerate and peft store methods that are bound to a module."""
    if isinstance(value, MethodType) and id(value.__self__) in copies:
        return MethodType(value.__func__, copies[id(value.__self__)])
    if isinstance(value, partial) and value.args and id(value.args[0]) in copies:
        return partial(value.func, copies[id(value.args[0])], *value.args[1:], **value.keywords)
    return value.copy() if isinstance(value, dict | set) else value
