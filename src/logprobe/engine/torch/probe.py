"""Find the shortcuts that are exact for a model.

Its config and structure rule out those that would fail only on long input. A short trial against the reference, which
runs each row alone through the model's own forward pass, decides on the rest.
"""

import os
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from logprobe.core.arrays import Ints, bounds_of
from logprobe.engine.plans.causal import Packing, plan_causal, plan_windows
from logprobe.engine.plans.masks import Framing, plan_words
from logprobe.engine.plans.plan import Plan, Sources
from logprobe.engine.protocol import OutputRequest
from logprobe.engine.torch import architecture
from logprobe.engine.torch.batches import Budget, Shortcuts
from logprobe.engine.torch.fast_layers import has_slow_layers
from logprobe.engine.torch.head import LinearLogits, output_layer
from logprobe.engine.torch.lazy import is_plain
from logprobe.engine.torch.media import whole_row
from logprobe.engine.torch.modules import call_module, forward, may_fail, raise_if_out_of_memory, shared_copy
from logprobe.engine.torch.network import ModuleBackend, padded_sources
from logprobe.engine.torch.numerics import HALF, exact_inference, fixed_noise, rounding_noise, upcast_copy
from logprobe.engine.torch.products import stored_bfloat16, useful_splits
from logprobe.engine.torch.runner import blame_length, run_request

_SMALLEST_TREE = 32  # a model whose attention spans less gains nothing from trees, and the trial wouldn't fit
_LARGEST_TREE = 2048  # in one pass: the mask is quadratic
_SMALLEST_STAGE = 16
_HALF_LEEWAY = 4  # the trial in half precision has only to show that a shortcut works there too
# An indexer or a compressor chooses among the keys of a long row, which a short trial can't show.
_KEY_OR_VALUE = re.compile(r"(?i)(^|[._])(w?k|w?v|kv|key|value|w?qkv|c_attn|in_proj|indexer|compressor)([._]|$)")
_KERNEL_ROWS = 131  # a whole tile and a ragged one
_TRACED_SHAPE = (2, 3)
_HEAD_INPUT_SIZES = [[0, 1, 3], [30, 100, 300]]  # large inputs expose a cap, and zero exposes a second bias


def exact_shortcuts(backend: ModuleBackend) -> Shortcuts:
    """Return the fastest shortcuts that give the reference's scores.

    In half precision rounding could hide a small fault, so the same weights must also pass in float32.
    """
    backend = replace(backend, shift=None)
    if backend.dtype not in HALF:
        is_exact = _make_test(backend, backend.dtype)
        shortcuts = _fastest(backend, is_exact)
        if any(stored_bfloat16(weight) is not None for weight in backend.module.parameters()):
            splits = (replace(shortcuts, terms=terms) for terms in useful_splits(backend.device))
            shortcuts = next(filter(is_exact, splits), shortcuts)
    else:
        upcast = replace(backend, module=upcast_copy(backend.module))
        try:
            is_exact = _make_test(upcast, torch.float32)
        except Exception as error:  # it runs in half precision alone
            raise_if_out_of_memory(error)
            shortcuts = _fastest(backend, _make_test(backend, torch.float32))
        else:
            works = _make_test(backend, backend.dtype, _HALF_LEEWAY)
            shortcuts = _fastest(upcast, lambda tried: is_exact(tried) and works(tried))
    return replace(shortcuts, tiling=exact_tiling(backend.module)) if shortcuts.head == "chunked" else shortcuts


def limit_to_window(shortcuts: Shortcuts, module: nn.Module, window: int) -> Shortcuts:
    """Return the shortcuts that still hold in windows of this length."""
    longest = architecture.max_padded_length(module)
    if shortcuts.batching == "padded" and longest is not None and window > longest:
        return replace(shortcuts, batching="equal", packing=Packing(), max_keys=0)
    return shortcuts


def _fastest(backend: ModuleBackend, passes: Callable[[Shortcuts], bool]) -> Shortcuts:
    """Try all the candidates together, and if they fail, add them one by one."""
    candidates = _candidates(backend)
    everything = Shortcuts(**{name: value for change in candidates for name, value in change.items()})
    if passes(everything):
        return everything
    shortcuts = Shortcuts()
    for change in candidates:
        tried = replace(shortcuts, **change)
        if (tried.batching == "padded" or not tried.packing.max_path) and passes(tried):
            shortcuts = tried
    return shortcuts


def _candidates(backend: ModuleBackend) -> list[dict[str, Any]]:
    """Return the changes to `Shortcuts` that are worth a trial. A later one may build on an earlier."""
    module = backend.module
    has_linear_head, late_layers = _trace(backend)
    changes: list[dict[str, Any]] = [{"batching": "equal"}]
    if has_linear_head or (output_layer(module) is not None and backend.encoder is None):
        changes.append({"head": "chunked" if has_linear_head else "own"})
    if has_slow_layers(module) and not architecture.selects_keys(module):
        changes.append({"fused": True})
    if backend.processor is not None:
        changes.append({"encoded_once": True})
        if architecture.max_padded_length(module) is not None or architecture.selects_keys(module):
            return changes  # a row's length, or its place in a cache, may change its scores
        if getattr(module, "_supports_sdpa", False) and late_layers and backend.encoder is None:
            changes.append({"narrowed": late_layers})
        return [*changes, {"cached_prompts": True}, {"batching": "padded"}]
    if backend.encoder is not None:
        if hasattr(module.config, "expert_capacity"):  # a full batch may crowd a token out
            return changes[1:]
        # Block-sparse attention chooses its pattern by the length of the padded source.
        return changes if architecture.is_block_sparse(module) else [*changes, {"batching": "padded"}]
    if getattr(module, "_supports_sdpa", False) and late_layers:
        changes.append({"narrowed": late_layers})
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


def _trace(backend: ModuleBackend) -> tuple[bool, tuple[str, ...]]:
    """Watch one pass. Return whether the logits are just the output layer's product, and the layers to narrow."""
    module = shared_copy(backend.module)
    head: Any = output_layer(module)
    calls: list[tuple[str, tuple[int, ...]]] = []
    fed: list[Tensor] = []

    def note(name: str, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        calls.append((name, tuple(args[0].shape[:-1]) if args else ()))

    def feed(layer: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        sizes = torch.tensor(_HEAD_INPUT_SIZES, device="cpu")
        fed.append((sizes[..., None] * fixed_noise(args[0].shape[-1])).to(args[0]))
        return fed[-1]

    for name, layer in module.named_modules():
        if layer is head:
            layer.register_forward_pre_hook(feed, prepend=True)
        elif isinstance(layer, nn.Linear | Conv1D):
            layer.register_forward_pre_hook(partial(note, name))
    is_linear = False
    with exact_inference(backend.device), may_fail():  # whatever goes wrong, the model can apply its own head
        ids = torch.full(_TRACED_SHAPE, backend.vocabulary.anchor_id, device=backend.device)
        logits: Any = call_module(module, ids, **backend.trial_source(len(ids)))
        product = nn.functional.linear(fed[0].to(head.weight.device), head.weight, head.bias).float().to(logits.device)
        errors = (logits.float() - product).abs().amax(-1)
        is_linear = bool((errors <= 1e-5 * product.abs().amax(-1)).all())
    return is_linear, _late_layers(calls)


def _late_layers(calls: list[tuple[str, tuple[int, ...]]]) -> tuple[str, ...]:
    """Return the linear layers whose output no other position should see.

    They are the last block's, but for its keys and values, and any later ones. A layer that runs twice, or on
    something other than [batch, time, width], is left alone.
    """
    names = [name for name, _ in calls]
    last = max((i for i, name in enumerate(names) if _KEY_OR_VALUE.search(name)), default=None)
    if last is None or not (block := re.match(r".*?\.\d+\.", names[last])):
        return ()
    return tuple(
        name
        for i, (name, shape) in enumerate(calls)
        if (i > last or name.startswith(block[0]))
        and not _KEY_OR_VALUE.search(name)
        and shape == _TRACED_SHAPE
        and names.count(name) == 1
    )


def _make_test(backend: ModuleBackend, dtype: torch.dtype, leeway: float = 1) -> Callable[[Shortcuts], bool]:
    """Return a test of whether shortcuts give the reference's scores, but for the rounding of that type."""
    plain = _trial_plan(backend, Shortcuts())
    logits = _reference_logits(backend, plain)
    expected = logits.log_softmax(-1)[np.arange(len(logits)), plain.reads.target].numpy()
    noise = leeway * rounding_noise(logits, dtype)

    def passes(shortcuts: Shortcuts) -> bool:
        budgets = [Budget.for_device(backend.device)]
        if shortcuts.max_keys or shortcuts.cached_prompts:  # the second run finds the prompts kept
            budgets.append(replace(budgets[0], stage=13))
        tried = replace(backend, shortcuts=shortcuts)
        with may_fail():
            plan = _trial_plan(backend, shortcuts)
            found = (run_request([tried], plan, OutputRequest(), budget=budget) for budget in budgets)
            return all(np.abs(each["logprob"] - expected).mean() <= noise for each in found)
        return False

    return passes


def _trial_plan(backend: ModuleBackend, shortcuts: Shortcuts) -> Plan:
    """Plan sequences with a common beginning. Tokens that are not read leave gaps in a narrowed layer, and padding."""
    vocabulary = backend.vocabulary
    start = (vocabulary.anchor_id,)
    if backend.processor is not None:  # rows of two lengths after one prompt, and a row after another
        ids, bounds = vocabulary.arbitrary_ids(1, 19)[0], bounds_of([8, 5, 6])
        plan = plan_windows(ids, bounds, np.arange(19) % 4 != 2, window=16, stride=8, start=start)
        prompts = backend.processor.trial_prompts()
        return replace(plan, sources=Sources(ids[:0], bounds_of([0, 0]), np.array([0, 0, 1]), prompts))
    if backend.encoder is not None:  # targets of three lengths, for two sources of which one needs padding
        ids, bounds = vocabulary.arbitrary_ids(1, 42)[0], bounds_of([8, 8, 4, 6])
        plan = plan_windows(ids[:26], bounds, np.ones(26, bool), window=16, stride=8, start=start)
        return replace(plan, sources=Sources(ids[26:], bounds_of([11, 5]), np.array([0, 0, 1, 0])))

    n_added = len(vocabulary.prefix) + len(vocabulary.suffix) if backend.kind == "masked" else 1
    longest = min(12, (backend.context_length or 16) - n_added)
    rows = np.sort(vocabulary.arbitrary_ids(2, longest), 0)  # so that the longer comes first in a tree
    rows[1, : longest // 3] = rows[0, : longest // 3]
    ids = rows.ravel()
    bounds = bounds_of([longest, longest])
    index = np.arange(len(ids))
    if backend.kind == "causal":
        wanted = (index % 3 != 0) & (index < len(ids) - longest // 4)
        return plan_causal(ids, bounds, wanted, shortcuts.packing_if_padded, window=16, stride=8, start=start)
    assert vocabulary.mask_id is not None
    framing = Framing(32, 8, vocabulary.prefix, vocabulary.suffix, vocabulary.mask_id)
    word = index // 4
    return plan_words(ids, bounds, np.flatnonzero(word % 3 == 1), word, "whole-word", framing)


def _reference_logits(backend: ModuleBackend, plan: Plan) -> Tensor:
    """Return the logits behind each read, [reads, vocabulary], from each row alone in the model's own forward pass."""
    assert plan.trees is None
    module = shared_copy(backend.module)
    device = backend.device

    def logits(row: Ints) -> Tensor:
        whole = plan.ids(row)
        source: dict[str, Any] = {}
        if plan.sources and plan.sources.prompts:
            prompt = plan.sources.prompts[plan.sources.of_row[row[0]]]
            whole, source = whole_row(backend, prompt, backend.media_inputs(prompt), whole[0])
        elif plan.sources:
            source = padded_sources(module, plan.sources, plan.sources.of_row[row], device)
        ids = torch.from_numpy(whole).to(device)
        try:
            found = forward(module, ids, **source)
        except Exception as error:
            blame_length(backend, ids.shape[1], error)
            raise
        assert found is not None
        return found[0, -plan.lengths[row[0]] :].cpu()

    with exact_inference(device):
        rows = {row.item(): logits(row[None]) for row in set(plan.reads.row)}
    places = zip(plan.reads.row.tolist(), plan.reads.column.tolist(), strict=True)
    return torch.stack([rows[row][column] for row, column in places]).double()


def exact_tiling(module: nn.Module) -> int | None:
    """Return the kernel's first tiling that compiles here and matches chunked torch on this head, if any does."""
    layer: Any = output_layer(module)
    if not (layer.weight.is_cuda or os.environ.get("TRITON_INTERPRET") == "1") or find_spec("triton") is None:
        return None
    if not is_plain(layer.weight) or layer.weight.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return None
    from logprobe.engine.torch.kernel import TILINGS, normalisers

    with exact_inference(layer.weight.device):
        states = fixed_noise(_KERNEL_ROWS, layer.weight.shape[1])
        logits = LinearLogits.of(layer, states.to(layer.weight), temperature=0.7)
        expected = logits.block(slice(None)).logsumexp(1)
        first = 1 if layer.weight.dtype == torch.float32 else 0  # the largest is for half precision
        for number, tiling in enumerate(TILINGS[first:], first):
            with may_fail():  # too little shared memory, an old GPU or no C compiler: chunked torch serves them all
                if torch.allclose(normalisers(logits, tiling), expected, rtol=1e-5, atol=1e-4):
                    return number
    return None
