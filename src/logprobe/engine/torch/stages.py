"""Feed the rows of a plan to the network: a batch in one pass, or one large tree in stages."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from logprobe.core.arrays import Ints, owners
from logprobe.engine.plans.plan import Plan
from logprobe.engine.torch.batches import Batch
from logprobe.engine.torch.forward import forward_arguments
from logprobe.engine.torch.network import Network


class Pass(NamedTuple):
    reads: Ints  # those that it serves
    position: Ints  # of each read, among the features
    features: Tensor
    slots: int  # how many were run


def passes_of(network: Network, plan: Plan, batch: Batch, stage: int) -> Iterator[Pass]:
    if batch.staged:
        return _in_stages(network, plan, batch.rows[0], batch.reads, stage)
    return _at_once(network, plan, batch)


def _at_once(network: Network, plan: Plan, batch: Batch) -> Iterator[Pass]:
    rows = batch.rows
    ids = plan.ids(rows)
    inputs: dict[str, Any] = {}
    if batch.branched:
        assert plan.trees is not None
        slots = plan.slots(rows)
        columns = np.arange(ids.shape[1])
        # A padding slot sees itself alone: a row of the mask that hides everything would give NaN.
        reach = np.maximum(plan.trees.reach[slots], columns + 1)
        inputs = _tree_inputs(network, plan.trees.depth[slots], columns, columns, reach)
    row = owners(batch.n_reads)
    position, features = _features(network, ids, row, plan.reads.column[batch.reads], inputs)
    yield Pass(batch.reads, position, features, int(plan.lengths[rows].sum()))


def _in_stages(network: Network, plan: Plan, row: int, reads: Ints, stage: int) -> Iterator[Pass]:
    """Run a tree `stage` nodes at a time. The cache keeps only the nodes that later ones descend from."""
    assert plan.trees is not None
    slots = slice(plan.starts[row], plan.starts[row] + plan.lengths[row])
    ids = plan.pool[slots]
    depth = plan.trees.depth[slots]
    reach = plan.trees.reach[slots]
    reads = reads[np.argsort(plan.reads.column[reads], kind="stable")]
    columns = plan.reads.column[reads]
    cache = DynamicCache()
    kept = np.empty(0, np.int64)
    first = 0
    keyword = "cache" if "cache" in forward_arguments(network.module) else "past_key_values"
    while first < len(ids):
        stop = min(len(ids), first + stage, first + network.shortcuts.max_keys - len(kept))
        nodes = np.arange(first, stop)
        keys = np.concatenate([kept, nodes])
        inputs = _tree_inputs(network, depth[None, nodes], nodes, keys, reach[None, keys])
        here = slice(*np.searchsorted(columns, [first, stop]))
        column = columns[here] - first
        inputs |= {keyword: cache, "use_cache": True}
        position, features = _features(network, ids[None, nodes], np.zeros_like(column), column, inputs)
        yield Pass(reads[here], position, features, len(nodes))

        needed = np.flatnonzero(reach[keys] > stop)
        if len(needed) < len(keys):
            for layer in cache.layers:
                layer.keys = layer.keys[:, :, needed]
                layer.values = layer.values[:, :, needed]
        kept = keys[needed]
        first = stop


def _features(network: Network, ids: Ints, row: Ints, column: Ints, inputs: dict[str, Any]) -> tuple[Ints, Tensor]:
    slot = row * ids.shape[1] + column
    is_read = np.zeros(ids.size, bool)
    is_read[slot] = True
    position = np.cumsum(is_read)[slot] - 1
    rows, columns = np.divmod(np.flatnonzero(is_read), ids.shape[1])
    tensors = [torch.from_numpy(array).to(network.device) for array in (ids, rows, columns)]
    return position, network.features(*tensors, **inputs)


def _tree_inputs(network: Network, depth: Ints, queries: Ints, keys: Ints, reach: Ints) -> dict[str, Any]:
    """Position ids, and a mask [batch, 1, queries, keys]. It is additive: eager attention misreads a boolean one."""

    def sent(array: Ints) -> Tensor:
        return torch.from_numpy(array).to(network.device)

    query = sent(queries)[:, None]
    hidden = (query < sent(keys)) | (query >= sent(reach)[:, None, None, :])
    mask = torch.zeros(hidden.shape, dtype=network.dtype, device=network.device)
    return {
        "attention_mask": mask.masked_fill_(hidden, torch.finfo(network.dtype).min),
        "position_ids": sent(depth) + network.first_position,
    }
