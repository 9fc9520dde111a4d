"""Repack a causal plan so that rows which begin alike share the work on their common prefix."""

from dataclasses import astuple, dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from logprobe.core.arrays import Bools, Ints, bounds_of, owners, ranges
from logprobe.engine.plans.plan import Plan, Trees


@dataclass(frozen=True)
class Packing:
    """How large a tree may grow. With the defaults no row branches, but a row still absorbs its own prefixes."""

    max_path: int = 0  # the longest sequence that the model runs exactly inside a tree
    max_nodes: int = 0  # the largest tree that it runs exactly
    nodes: int = 160  # attention is quadratic in a tree's size, so trees stop here…
    long_prefix: int = 32  # …unless the next sequence shares this much, which would be dearer to run again


def common_packing(each: list[Packing | None]) -> Packing | None:
    """One that suits them all."""
    packings = [packing for packing in each if packing is not None]
    if len(packings) < len(each):
        return None
    return Packing(min(own.max_path for own in packings), min(own.max_nodes for own in packings))


def pack_trees(plan: Plan, packing: Packing) -> Plan:
    """The same reads, in the same order, on rows that are prefix trees."""
    if not len(plan.lengths):
        return plan
    order = _lexical_order(plan)
    lengths = plan.lengths[order]
    ids = plan.pool[ranges(plan.starts[order], lengths)]
    bounds = bounds_of(lengths)
    sequence = owners(lengths)
    depth = ranges(0, lengths)

    shared = _shared_prefixes(ids, lengths, sequence, depth)
    firsts = _first_of_each_tree(lengths.tolist(), shared.tolist(), packing)
    if len(firsts) == len(lengths):  # such as the windows of a long text
        return plan
    shared[firsts] = 0
    is_node = depth >= shared[sequence]
    node = _nodes(is_node, depth)

    starts = node[bounds[firsts]]
    sizes = np.diff(starts, append=is_node.sum())
    tree = owners(sizes)
    reach = np.zeros(len(tree), np.int64)
    np.maximum.at(reach, node, node[bounds[1:] - 1][sequence] + 1)

    read = node[bounds[np.argsort(order)[plan.reads.row]] + plan.reads.column]
    reads = replace(plan.reads, row=tree[read], column=read - starts[tree[read]])
    return Plan(ids[is_node], starts, sizes, reads, trees=Trees(depth[is_node], reach - starts[tree]))


def _lexical_order(plan: Plan) -> Ints:
    """Of rows that lie end to end in the pool. Big-endian bytes sort as their numbers do."""
    buffers = [None, pa.py_buffer(4 * bounds_of(plan.lengths)), pa.py_buffer(plan.pool.astype(">u4"))]
    rows = pa.Array.from_buffers(pa.large_binary(), len(plan.lengths), buffers)
    return pc.sort_indices(rows).to_numpy().astype(np.int64)


def _shared_prefixes(ids: Ints, lengths: Ints, sequence: Ints, depth: Ints) -> Ints:
    """How many leading tokens each sequence has in common with the one before it."""
    previous = np.concatenate([[0], lengths[:-1]])[sequence]
    same = (depth < previous) & (ids == ids[np.arange(len(ids)) - previous])
    return np.minimum.reduceat(np.where(same, lengths[sequence], depth), bounds_of(lengths)[:-1])


def _first_of_each_tree(lengths: list[int], shared: list[int], packing: Packing) -> Ints:
    firsts = [0]
    size = longest = lengths[0]
    max_path, max_nodes, nodes, long_prefix = astuple(packing)
    for i, length, common in zip(range(1, len(lengths)), lengths[1:], shared[1:], strict=True):
        grown = size + length - common
        if length > longest:
            longest = length
        pays = grown <= nodes or grown == size or common >= long_prefix
        is_exact = longest <= max_path and grown <= max_nodes
        if common == size or (pays and is_exact):  # in the first case the tree doesn't branch
            size = grown
        else:
            firsts.append(i)
            size = longest = length
    return np.array(firsts)


def _nodes(is_node: Bools, depth: Ints) -> Ints:
    """The node of each token: its own, or else the latest node at its depth."""
    by_depth = np.argsort(depth.astype(np.min_scalar_type(depth.max())), kind="stable")  # a radix sort, up to 16 bits
    latest = np.maximum.accumulate(np.where(is_node[by_depth], np.arange(len(depth)), 0))
    node = np.empty(len(depth), np.int64)
    node[by_depth] = (np.cumsum(is_node) - 1)[by_depth[latest]]
    return node
