"""Feed the rows of a plan to the network: a batch in one pass, or one large tree in stages."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from logprobe.backends.torch.batches import Batch
from logprobe.backends.torch.forward import arguments
from logprobe.backends.torch.network import Network
from logprobe.plans.plan import Plan
from logprobe.ragged import Ints, owners

# The reads that a pass serves, the index of each one's position among the features, the features, and the slots run.
Pass = tuple[Ints, Ints, Tensor, int]


def passes_of(network: Network, plan: Plan, batch: Batch, stage: int) -> Iterator[Pass]:
    if batch.staged:
        return _in_stages(network, plan, batch.rows[0], batch.reads, stage)
    return _at_once(network, plan, batch)


def _at_once(network: Network, plan: Plan, batch: Batch) -> Iterator[Pass]:
    rows, reads, ids = batch.rows, batch.reads, plan.ids(batch.rows)
    inputs: dict[str, Any] = {}
    if batch.branched:
        assert plan.trees is not None
        slots, columns = plan.slots(rows), np.arange(ids.shape[1])
        # A padding slot sees itself alone: a row of the mask that hides everything would give NaN.
        reach = np.maximum(plan.trees.reach[slots], columns + 1)
        inputs = _tree_inputs(network, plan.trees.depth[slots], columns, columns, reach)
    row = owners(batch.n_reads)
    yield reads, *_features(network, ids, row, plan.reads.column[reads], inputs), int(plan.lengths[rows].sum())


def _in_stages(network: Network, plan: Plan, row: int, reads: Ints, stage: int) -> Iterator[Pass]:
    """Run a tree `stage` nodes at a time. The cache keeps only the nodes that later ones descend from."""
    assert plan.trees is not None
    slots = slice(plan.starts[row], plan.starts[row] + plan.lengths[row])
    ids, depth, reach = plan.pool[slots], plan.trees.depth[slots], plan.trees.reach[slots]
    reads = reads[np.argsort(plan.reads.column[reads], kind="stable")]
    columns = plan.reads.column[reads]
    cache, kept, first = DynamicCache(), np.empty(0, np.int64), 0
    keyword = "cache" if "cache" in arguments(network.module) else "past_key_values"
    while first < len(ids):
        stop = min(len(ids), first + stage, first + network.shortcuts.max_keys - len(kept))
        nodes = np.arange(first, stop)
        keys = np.concatenate([kept, nodes])
        inputs = _tree_inputs(network, depth[None, nodes], nodes, keys, reach[None, keys])
        here = slice(*np.searchsorted(columns, [first, stop]))
        column = columns[here] - first
        inputs |= {keyword: cache, "use_cache": True}
        yield reads[here], *_features(network, ids[None, nodes], 0 * column, column, inputs), len(nodes)

        needed = np.flatnonzero(reach[keys] > stop)
        if len(needed) < len(keys):
            for layer in cache.layers:
                layer.keys, layer.values = layer.keys[:, :, needed], layer.values[:, :, needed]
        kept, first = keys[needed], stop


def _features(network: Network, ids: Ints, row: Ints, column: Ints, inputs: dict[str, Any]) -> tuple[Ints, Tensor]:
    slot, is_read = row * ids.shape[1] + column, np.zeros(ids.size, bool)
    is_read[slot] = True
    distinct, position = np.flatnonzero(is_read), np.cumsum(is_read)[slot] - 1
    tensors = (torch.from_numpy(array).to(network.device) for array in (ids, *np.divmod(distinct, ids.shape[1])))
    return position, network.features(*tensors, **inputs)


def _tree_inputs(network: Network, depth: Ints, queries: Ints, keys: Ints, reach: Ints) -> dict[str, Any]:
    """Position ids, and a mask [batch, 1, queries, keys]. It is additive: eager attention misreads a boolean one."""
    position, query, key, stop = (torch.from_numpy(a).to(network.device) for a in (depth, queries, keys, reach))
    hidden = (query[:, None] < key) | (query[:, None] >= stop[:, None, None, :])
    mask = torch.zeros(hidden.shape, dtype=network.dtype, device=network.device)
    return {
        "attention_mask": mask.masked_fill_(hidden, torch.finfo(network.dtype).min),
        "position_ids": position + network.first_position,
    }
