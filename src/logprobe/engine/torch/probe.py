"""Find the shortcuts that are exact for a model.

Its config and structure rule out those that would fail only on long input. A short trial against the reference
decides on the rest.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from logprobe.core.arrays import bounds_of
from logprobe.engine.plans.causal import plan_causal
from logprobe.engine.plans.masks import Framing, plan_words
from logprobe.engine.plans.plan import Plan
from logprobe.engine.plans.trees import Packing
from logprobe.engine.protocol import OutputRequest
from logprobe.engine.torch import architecture
from logprobe.engine.torch.anatomy import anatomy_of
from logprobe.engine.torch.batches import Budget
from logprobe.engine.torch.forward import rounding_noise
from logprobe.engine.torch.fused import slow_modules
from logprobe.engine.torch.fused_head import exact_tiling
from logprobe.engine.torch.head import output_layer
from logprobe.engine.torch.precision import HALF, upcast_copy
from logprobe.engine.torch.reference import reference_logits
from logprobe.engine.torch.runner import read_statistics
from logprobe.engine.torch.shortcuts import Shortcuts

_SMALLEST_TREE = 32  # a model whose attention spans less gains nothing from trees, and the trial wouldn't fit
_LARGEST_TREE = 2048  # of those that run in one pass: the mask is quadratic
_SMALLEST_STAGE = 16
_HALF_LEEWAY = 4  # the trial in half precision has only to show that a shortcut works there too

if TYPE_CHECKING:
    from logprobe.engine.torch.backend import TorchBackend


def exact_shortcuts(backend: "TorchBackend") -> Shortcuts:
    shortcuts = _probe(replace(backend, shift=None))
    if shortcuts.head != "chunked":
        return shortcuts
    return replace(shortcuts, tiling=exact_tiling(backend))


def for_window(shortcuts: Shortcuts, module: nn.Module, window: int) -> Shortcuts:
    """Those that still hold in windows of this length."""
    steady = architecture.steady_length(module)
    if shortcuts.batching == "padded" and steady is not None and window > steady:
        return replace(shortcuts, batching="equal", packing=Packing(), max_keys=0)
    return shortcuts


def _probe(backend: "TorchBackend") -> Shortcuts:
    """In half precision rounding could hide a small fault, so the verdict is that of the same weights in float32."""
    if backend.dtype not in HALF:
        return _fastest(backend, _judge(backend, backend.dtype))
    wide = replace(backend, module=upcast_copy(backend.module))
    try:
        is_exact = _judge(wide, torch.float32)
    except Exception:  # it runs in half precision alone
        return _fastest(backend, _judge(backend, torch.float32))
    works = _judge(backend, backend.dtype, leeway=_HALF_LEEWAY)
    return _fastest(wide, lambda shortcuts: is_exact(shortcuts) and works(shortcuts))


def _judge(backend: "TorchBackend", dtype: torch.dtype, leeway: float = 1) -> Callable[[Shortcuts], bool]:
    """A test of whether shortcuts give the reference's scores, but for the rounding of that type."""
    plain = _trial(backend, Shortcuts())
    logits = reference_logits(backend, plain)
    expected = logits.log_softmax(-1)[np.arange(len(logits)), plain.reads.target].numpy()
    noise = leeway * rounding_noise(logits, dtype)

    def agrees(shortcuts: Shortcuts) -> bool:
        budgets = [Budget.for_device(backend.device)]
        if shortcuts.max_keys:
            budgets.append(replace(budgets[0], stage=13))
        tried = replace(backend, shortcuts=shortcuts)
        try:
            plan = _trial(backend, shortcuts)
            found = (read_statistics(tried, plan, OutputRequest(), budget=budget) for budget in budgets)
            return all(np.abs(each["logprob"] - expected).mean() <= noise for each in found)
        except Exception:  # however a model rejects a shortcut, the answer is to go without it
            return False

    return agrees


def _fastest(backend: "TorchBackend", agrees: Callable[[Shortcuts], bool]) -> Shortcuts:
    candidates = _candidates(backend)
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


def _trial(backend: "TorchBackend", shortcuts: Shortcuts) -> Plan:
    """Two sequences with a common beginning. Tokens that are not read leave gaps in a narrowed layer, and padding."""
    vocabulary = backend.vocabulary
    n_added = len(vocabulary.prefix) + len(vocabulary.suffix) if backend.kind == "masked" else 1
    longest = min(12, (backend.context_length or 16) - n_added)
    rows = np.sort(vocabulary.arbitrary_ids(2, longest), 0)  # so that the longer comes first in a tree
    rows[1, : longest // 3] = rows[0, : longest // 3]
    ids = rows.ravel()
    bounds = bounds_of([longest, longest])
    index = np.arange(len(ids))
    if backend.kind == "causal":
        wanted = (index % 3 != 0) & (index < len(ids) - longest // 4)
        packing = shortcuts.packing_if_padded
        return plan_causal(ids, bounds, wanted, packing, window=16, stride=8, start=(vocabulary.anchor_id,))
    assert vocabulary.mask_id is not None
    framing = Framing(32, 8, vocabulary.prefix, vocabulary.suffix, vocabulary.mask_id)
    word = index // 4
    return plan_words(ids, bounds, np.flatnonzero(word % 3 == 1), word, "whole-word", framing)


def _candidates(backend: "TorchBackend") -> list[dict[str, Any]]:
    """Changes to `Shortcuts` that are worth a trial. A later one may build on an earlier."""
    module = backend.module
    anatomy = anatomy_of(backend)
    changes: list[dict[str, Any]] = [{"batching": "equal"}]
    if output_layer(module) is not None:
        changes.append({"head": "chunked" if anatomy.linear_head else "own"})
    if slow_modules(module) and not architecture.selects_keys(module):
        changes.append({"fused": True})
    if getattr(module, "_supports_sdpa", False) and anatomy.late_layers:
        changes.append({"narrowed": anatomy.late_layers})
    if backend.kind == "masked":
        return changes

    changes.append({"batching": "padded"})
    context = backend.context_length or sys.maxsize
    span = architecture.attention_span(module) or sys.maxsize
    if architecture.mixes_by_attention_alone(module) and min(span, context) >= _SMALLEST_TREE:
        largest = min(span, context, _LARGEST_TREE)
        changes.append({"packing": Packing(max_path=largest, max_nodes=largest)})
        # A model that keeps its causal mask in a buffer can attend to no more keys than that is wide.
        buffered = any(buffer.ndim > 1 and buffer.shape[-1] >= context for buffer in module.buffers())
        keys = min(span, context) if buffered else span
        packing = Packing(max_path=keys - _SMALLEST_STAGE, max_nodes=sys.maxsize)
        changes.append({"packing": packing, "max_keys": min(keys, 2**40)})
    return changes
