"""Run a plan in llama.cpp's cache, where each leaf of a prefix tree is a sequence and shares its ancestors' tokens."""

import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import psutil

from logprobe.core.arrays import Bools, Ints, ranges
from logprobe.core.errors import LogprobeError
from logprobe.engine.gguf.library import LlamaModel, last_error
from logprobe.engine.plans.plan import Plan
from logprobe.engine.protocol import LogitRows

BATCH = 512  # tokens in a pass, as in llama.cpp's own programs
_SEQUENCES = 64  # the most that every supported release allows

# A branch is the slots from where a leaf's path leaves that of the leaf before it, to the leaf. It is given as its
# first slot, its length, and the number of tokens that it shares with the path before.
Branch = tuple[int, int, int]


@dataclass(frozen=True)
class Group:
    """Branches that are in the cache together. The token in `slots[i]` is in sequences `first[i]` to `last[i]`."""

    slots: Ints
    positions: Ints
    first: Ints
    last: Ints
    inherited: list[int]  # for each sequence, how many tokens it takes from the last sequence of the group before


class Context:
    """A context of llama.cpp, with its cache and its batch. It serves one run at a time."""

    def __init__(self, model: LlamaModel, cells: int, is_exact: bool) -> None:
        self._cells = cells
        self._model = model
        self._llama = llama = model.llama
        self._n_sequences = 1 if model.has_state else _SEQUENCES
        parameters = llama.llama_context_default_params()
        parameters.n_ctx = cells
        parameters.n_batch = parameters.n_ubatch = BATCH
        parameters.n_seq_max = self._n_sequences
        parameters.n_threads = parameters.n_threads_batch = _n_threads()
        parameters.kv_unified = parameters.swa_full = True
        parameters.offload_kqv = parameters.op_offload = model.offload.n_layers > 0
        if is_exact:  # float32 and no flash attention, in place of llama.cpp's defaults
            parameters.type_k = parameters.type_v = llama.GGML_TYPE_F32
            parameters.flash_attn_type = parameters.flash_attn = 0  # the later name and the earlier
        self._pointer = llama.llama_init_from_model(model.pointer, parameters)
        if not self._pointer and parameters.offload_kqv:  # the host may have room for the cache
            parameters.offload_kqv = False
            self._pointer = llama.llama_init_from_model(model.pointer, parameters)
        if not self._pointer:
            raise LogprobeError(
                f"llama.cpp can't hold {cells:,} tokens ({last_error()}). Use a smaller window.",
                kind="out of memory",
                option="window",
            )
        self._memory = llama.llama_get_memory(self._pointer)
        self._batch = llama.llama_batch_init(BATCH, 0, self._n_sequences)
        weakref.finalize(self, _free, model, self._pointer, self._batch)

    def logits(self, plan: Plan) -> Iterator[LogitRows]:
        slot = plan.starts[plan.reads.row] + plan.reads.column
        by_slot = np.argsort(slot, kind="stable")
        slot = slot[by_slot]
        rows = np.unique(plan.reads.row)
        rows = rows[np.argsort(-plan.lengths[rows], kind="stable")].tolist()
        last_sequence = 0
        for group in group_sequences(plan, rows, sequences=self._n_sequences, tokens=BATCH, cells=self._cells):
            self._inherit(last_sequence, group.inherited)
            last_sequence = len(group.inherited) - 1
            for at in range(0, len(group.slots), BATCH):
                part = slice(at, at + BATCH)
                first = np.searchsorted(slot, group.slots[part])
                counts = np.searchsorted(slot, group.slots[part], "right") - first
                self._decode(plan.pool[group.slots[part]], group, part, counts > 0)
                yield from self._results(by_slot[ranges(first, counts)], counts[counts > 0])

    def _inherit(self, source: int, lengths: list[int]) -> None:
        """Give each sequence the first tokens of `source`, and drop all else. The first takes the most."""
        llama = self._llama
        memory = self._memory
        if not lengths[0]:
            llama.llama_memory_clear(memory, self._model.has_state)
            return
        llama.llama_memory_seq_keep(memory, source)
        llama.llama_memory_seq_rm(memory, source, lengths[0], -1)
        for sequence, length in enumerate(lengths):
            if sequence != source and length:
                llama.llama_memory_seq_cp(memory, source, sequence, 0, length)
        llama.llama_memory_seq_rm(memory, source, lengths[source] if source < len(lengths) else 0, -1)

    def _decode(self, ids: Ints, group: Group, part: slice, is_read: Bools) -> None:
        batch = self._batch
        batch.n_tokens = len(ids)
        counts = group.last[part] - group.first[part] + 1
        columns = [batch.token, batch.pos, batch.n_seq_id, batch.logits]
        for pointer, values in zip(columns, [ids, group.positions[part], counts, is_read], strict=True):
            np.ctypeslib.as_array(pointer, (len(ids),))[:] = values
        for i, (first, count) in enumerate(zip(group.first[part].tolist(), counts.tolist(), strict=True)):
            sequences = batch.seq_id[i]
            for place in range(count):
                sequences[place] = first + place
        if self._llama.llama_decode(self._pointer, batch):
            raise LogprobeError(f"llama.cpp failed on a batch ({last_error()}). Try a smaller window.")

    def _results(self, reads: Ints, counts: Ints) -> Iterator[LogitRows]:
        """Yield the last batch's logits. `counts` says how many of the reads are at each position that has logits."""
        if not len(reads):
            return
        rows = np.ctypeslib.as_array(self._llama.llama_get_logits(self._pointer), (len(counts), self._model.n_tokens))
        if len(reads) == len(counts):
            yield reads, rows
            return
        position = np.repeat(np.arange(len(counts)), counts)
        for at in range(0, len(reads), BATCH):
            yield reads[at : at + BATCH], rows[position[at : at + BATCH]]


def _free(model: LlamaModel, context: object, batch: object) -> None:
    """Free a context. This function holds the model, which must outlive it."""
    model.llama.llama_batch_free(batch)
    model.llama.llama_free(context)


def _n_threads() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked):
        return int(asked)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count()
    return int(min(allowed, psutil.cpu_count(logical=False) or allowed))


def group_sequences(plan: Plan, rows: list[int], *, sequences: int, tokens: int, cells: int) -> Iterator[Group]:
    """Yield groups of at most so many `sequences`, which stop growing at `tokens` new ones and fit into `cells`."""
    branches: list[Branch] = []
    size = 0
    for start, length, n_shared in (each for row in rows for each in _branches(plan, row)):
        if branches and (len(branches) == sequences or size + length > min(tokens, cells - branches[0][2])):
            yield _group(branches)
            branches = []
            size = 0
        branches.append((start, length, n_shared))
        size += length
    if branches:
        yield _group(branches)


def _branches(plan: Plan, row: int) -> list[Branch]:
    start = int(plan.starts[row])
    stop = start + int(plan.lengths[row])
    if plan.trees is None:
        return [(start, stop - start, 0)]
    depth = plan.trees.depth
    firsts = (start + np.flatnonzero(np.diff(depth[start:stop], prepend=0) != 1)).tolist()
    return [(first, end - first, int(depth[first])) for first, end in zip(firsts, [*firsts[1:], stop], strict=True)]


def _group(branches: list[Branch]) -> Group:
    starts, lengths, shared = np.array(branches).T
    positions = ranges(shared, lengths)
    first = np.repeat(np.arange(len(branches)), lengths)
    last = first.copy()
    for number in range(1, len(branches)):
        last[(last == number - 1) & (positions < shared[number])] = number
    return Group(ranges(starts, lengths), positions, first, last, np.minimum.accumulate(shared).tolist())
