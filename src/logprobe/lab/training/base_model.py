"""The model that someone else's training began with, found without touching the one that is trained."""

import copy
from typing import Any

import torch
from torch import nn

from logprobe.engine.torch.modules import shared_copy

# peft's other ways to start an adapter, such as PiSSA and LoftQ, may take it out of the base's weights.
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


def without_adapter(module: Any) -> nn.Module | None:
    """A twin with its peft adapters switched off. None if it has none, or if what is left is not the base."""
    configs = getattr(module, "peft_config", None)
    if not configs:
        return None
    if any(getattr(config, "is_prompt_learning", False) for config in configs.values()):
        base = shared_copy(module.get_base_model())
    else:
        base = shared_copy(module)
        if not _switch_off(base):
            return None
    starts = [getattr(config, "init_lora_weights", True) for config in configs.values()]
    if any(start not in _STARTS_THAT_KEEP_THE_BASE for start in starts):
        return None
    trained = [name for name, weight in base.named_parameters() if weight.requires_grad]
    if any(configs.keys().isdisjoint(name.split(".")) for name in trained):  # such as the biases, with bias="all"
        return None
    return base


def _switch_off(module: nn.Module) -> bool:
    """Say whether that could be done. peft's own switch would freeze the weights, which the original shares."""
    layers: list[Any] = [layer for layer in module.modules() if hasattr(layer, "_disable_adapters")]
    for layer in layers:
        layer._disable_adapters = True
    # A layer that is switched off takes a merged adapter out of the weights, in place.
    return bool(layers) and not any(getattr(layer, "merged_adapters", None) for layer in layers)


def snapshot(module: nn.Module) -> nn.Module:
    """A copy that training leaves as it is. Under an adapter the frozen weights are shared."""
    shared = {}
    if hasattr(module, "peft_config"):
        shared = {id(weight): weight for weight in module.parameters() if not weight.requires_grad}
    return copy.deepcopy(shared_copy(module), shared)


def have_same_weights(one: nn.Module, other: nn.Module) -> bool:
    pairs = zip(one.parameters(), other.parameters(), strict=True)
    return all(torch.equal(ours, theirs.to(ours.device)) for ours, theirs in pairs)
