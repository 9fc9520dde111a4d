"""Find the shortcuts that are exact for a model.

Its config and structure rule out those that would fail only on long input. A short trial against the reference
decides on the rest.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from logprobe.backends.protocol import Wanted
from logprobe.backends.torch import architecture
from logprobe.backends.torch.anatomy import anatomy_of
from logprobe.backends.torch.batches import Budget
from logprobe.backends.torch.forward import rounding_noise
from logprobe.backends.torch.fused import slow_modules
from logprobe.backends.torch.fused_head import exact_tiling
from logprobe.backends.torch.head import output_layer
from logprobe.backends.torch.reference import reference_logits
from logprobe.backends.torch.runner import read_statistics
from logprobe.backends.torch.shortcuts import Shortcuts
from logprobe.plans.causal import plan_causal
from logprobe.plans.masks import Framing, plan_words
from logprobe.plans.plan import Plan
from logprobe.plans.trees import Packing
from logprobe.ragged import bounds_of

_SMALLEST_TREE = 32  # a model whose attention spans less gains nothing from trees, and the trial wouldn't fit
_LARGEST_TREE = 2048  # of those that run in one pass: the mask is quadratic
_SMALLEST_STAGE = 16

if TYPE_CHECKING:
    from logprobe.backends.torch.backend import TorchBackend


def exact_shortcuts(model: "TorchBackend") -> Shortcuts:
    shortcuts = _probe(replace(model, shift=None))
    return replace(shortcuts, tiling=exact_tiling(model)) if shortcuts.head == "chunked" else shortcuts


def for_window(shortcuts: Shortcuts, module: nn.Module, window: int) -> Shortcuts:
    """Those that still hold in windows of this length."""
    steady = architecture.steady_length(module)
    if shortcuts.batching == "padded" and steady is not None and window > steady:
        return replace(shortcuts, batching="equal", packing=Packing(), max_keys=0)
    return shortcuts


def _probe(model: "TorchBackend") -> Shortcuts:
    plain = _trial(model, Shortcuts())
    logits = reference_logits(model, plain)
    expected = logits.log_softmax(-1)[np.arange(len(logits)), plain.reads.target].numpy()
    noise = rounding_noise(logits, model.dtype)

    def agrees(shortcuts: Shortcuts) -> bool:
        usual = Budget.for_device(model.device)
        budgets = [usual, replace(usual, stage=13)] if shortcuts.max_keys else [usual]
        tried = replace(model, shortcuts=shortcuts)
        found = (read_statistics(tried, _trial(model, shortcuts), Wanted(), budget=budget) for budget in budgets)
        return _holds(lambda: all(np.abs(each["logprob"] - expected).mean() <= noise for each in found))

    candidates = _candidates(model)
    everything = Shortcuts()
    for change in candidates:
        everything = replace(everything, **change)
    if agrees(everything):
        return everything
    shortcuts = Shortcuts()
    for change in candidates:
        tried = replace(shortcuts, **change)
        if (tried.batching == "padded" or not tried.packing.max_path) and agrees(tried):
            shortcuts = tried
    return shortcuts


def _holds(check: Callable[[], bool]) -> bool:
    try:
        return check()
    except Exception:  # however a model rejects a shortcut, the answer is to go without it
        return False


def _trial(model: "TorchBackend", shortcuts: Shortcuts) -> Plan:
    """Two sequences with a common beginning. Tokens that are not read leave gaps in a narrowed layer, and padding."""
    vocabulary = model.vocabulary
    longest = min(12, (model.context_length or 16) - len(vocabulary.prefix) - len(vocabulary.suffix) - 1)
    rows = np.sort(vocabulary.arbitrary_ids(2, longest), 0)  # so that the longer comes first in a tree
    rows[1, : longest // 3] = rows[0, : longest // 3]
    ids, bounds = rows.ravel(), bounds_of([longest, longest])
    if model.kind == "causal":
        wanted = (np.arange(len(ids)) % 3 != 0) & (np.arange(len(ids)) < len(ids) - longest // 4)
        packing = shortcuts.packing_if_padded
        return plan_causal(ids, bounds, wanted, packing, window=16, stride=8, start_id=vocabulary.anchor_id)
    assert vocabulary.mask_id is not None
    framing = Framing(32, 8, vocabulary.prefix, vocabulary.suffix, vocabulary.mask_id)
    word = np.arange(len(ids)) // 4
    return plan_words(ids, bounds, np.flatnonzero(word % 3 == 1), word, "whole-word", framing)


def _candidates(model: "TorchBackend") -> list[dict[str, Any]]:
    """Changes to `Shortcuts` that are worth a trial. A later one may build on an earlier."""
    module, anatomy = model.module, anatomy_of(model)
    changes: list[dict[str, Any]] = [{"batching": "equal"}]
    if output_layer(module) is not None:
        changes.append({"head": "chunked" if anatomy.linear_head else "own"})
    if slow_modules(module):
        changes.append({"fused": True})
    if getattr(module, "_supports_sdpa", False) and anatomy.late_layers:
        changes.append({"narrowed": anatomy.late_layers})
    if model.kind == "masked":
        return changes

    changes.append({"batching": "padded"})
    context = model.context_length or sys.maxsize
    span = architecture.attention_span(module) or sys.maxsize
    if architecture.mixes_by_attention_alone(module) and min(span, context) >= _SMALLEST_TREE:
        largest = min(span, context, _LARGEST_TREE)
        changes.append({"packing": Packing(max_path=largest, max_nodes=largest)})
        # A model that keeps its causal mask in a buffer can attend to no more keys than that is wide.
        buffered = any(buffer.ndim > 1 and buffer.shape[-1] >= context for buffer in module.buffers())
        keys = min(span, context) if buffered else span
        changes.append({"packing": Packing(keys - _SMALLEST_STAGE, sys.maxsize), "max_keys": min(keys, 2**40)})
    return changes
