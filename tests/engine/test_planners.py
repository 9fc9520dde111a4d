"""Planners against their definitions, by what each read would see. No model is involved."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from oracle import home_window

from logprobe.core.arrays import bounds_of
from logprobe.engine.plans import sampling
from logprobe.engine.plans.causal import Packing, pack_trees, plan_windows
from logprobe.engine.plans.masks import Framing, plan_draws, plan_words

START, END, MASK = 700, 701, 702
SEQUENCES = st.lists(st.lists(st.sampled_from([1, 2, 256]), max_size=24), max_size=10)


def flat(sequences):
    return np.array([i for s in sequences for i in s], np.int64), bounds_of([len(s) for s in sequences])


def some(data, n):
    return np.array(data.draw(st.lists(st.booleans(), min_size=n, max_size=n)), bool)


def seen_by(plan, read):
    """The tokens that a causal read attends to, in order of position."""
    row, column = plan.reads.row[read], plan.reads.column[read]
    slots = plan.starts[row] + np.arange(column + 1)
    if plan.trees is not None:
        slots = slots[plan.trees.reach[slots] > column]
        assert plan.trees.depth[slots].tolist() == list(range(len(slots)))
    return plan.pool[slots].tolist()


@given(SEQUENCES, st.integers(2, 12), st.booleans(), st.booleans(), st.data())
def test_each_wanted_token_is_read_once_in_the_first_window_that_holds_it(sequences, window, bos, whole, data):
    ids, bounds = flat(sequences)
    stride, wanted = data.draw(st.integers(1, window - 1)), some(data, len(ids))
    plan = plan_windows(ids, bounds, wanted, window=window, stride=stride, start=(START,) * bos, whole=whole)

    expected = {}
    for sequence, first in zip(sequences, bounds, strict=False):
        for i in range(0 if bos else 1, len(sequence)):
            begin = next(b for b in range(0, i + 1, stride) if i - b + 1 + bos <= window)
            if wanted[first + i]:
                expected[first + i] = [START] * bos + sequence[begin:i]
    assert plan.reads.token.tolist() == list(expected)
    assert [seen_by(plan, read) for read in range(len(expected))] == list(expected.values())
    assert plan.reads.visible.tolist() == [len(seen) for seen in expected.values()]
    assert plan.reads.target.tolist() == ids[list(expected)].tolist()
    assert (plan.lengths <= window - (not whole)).all()


@given(SEQUENCES, st.builds(Packing, st.integers(0, 30), st.integers(0, 60), st.integers(1, 40), st.integers(1, 9)))
def test_a_tree_shows_each_read_what_its_own_row_did(sequences, packing):
    ids, bounds = flat(sequences)
    rows = plan_windows(ids, bounds, np.ones(len(ids), bool), window=20, stride=7, start=(START,))
    trees = pack_trees(rows, packing)

    reads = range(len(ids))
    assert [seen_by(trees, read) for read in reads] == [seen_by(rows, read) for read in reads]
    assert trees.lengths.sum() <= rows.lengths.sum()
    for row in np.flatnonzero(trees.branched()):
        assert trees.lengths[row] <= packing.max_nodes
        assert trees.trees.depth[trees.slots(row[None])].max() < packing.max_path


@given(SEQUENCES)
def test_an_unbounded_tree_holds_each_prefix_once(sequences):
    ids, bounds = flat(sequences)
    rows = plan_windows(ids, bounds, np.ones(len(ids), bool), window=99, stride=9, start=(START,))
    prefixes = {tuple(sequence[:i]) for sequence in sequences for i in range(len(sequence))}
    assert pack_trees(rows, Packing(999, 999, 999)).lengths.sum() == len(prefixes)


def layouts(data):
    window = data.draw(st.integers(3, 14))
    return Framing(window, data.draw(st.integers(1, window - 2)), (START,), (END,), MASK)


def assert_copy(plan, read, sequences, bounds, layout, is_hidden):
    token = plan.reads.token[read]
    s = np.searchsorted(bounds, token, "right") - 1
    span = home_window(token - bounds[s], len(sequences[s]), layout.room, layout.stride)
    row = [START, *(MASK if is_hidden(bounds[s] + j) else sequences[s][j] for j in span), END]
    assert plan.ids(plan.reads.row[[read]])[0].tolist() == row
    assert plan.reads.column[read] == 1 + token - bounds[s] - span[0]
    assert plan.reads.visible[read] == len(row) - row.count(MASK)


@given(SEQUENCES, st.sampled_from(["original", "word-l2r", "whole-word"]), st.data())
def test_a_masked_token_is_read_in_the_nearest_window_with_the_right_tokens_hidden(sequences, method, data):
    ids, bounds = flat(sequences)
    layout, tokens = layouts(data), np.flatnonzero(some(data, len(ids)))
    word = np.cumsum(some(data, len(ids)) | np.isin(np.arange(len(ids)), bounds))
    plan = plan_words(ids, bounds, tokens, word, method, layout)

    assert plan.reads.token.tolist() == tokens.tolist()
    for read, i in enumerate(tokens):
        same = np.flatnonzero(word == word[i])
        hidden = {"original": [i], "word-l2r": same[same >= i], "whole-word": same}[method]
        assert_copy(plan, read, sequences, bounds, layout, list(hidden).__contains__)


@given(SEQUENCES, st.floats(0.01, 1), st.data())
def test_a_draw_hides_its_share_at_once(sequences, share, data):
    ids, bounds = flat(sequences)
    layout = layouts(data)
    token, draw = sampling.draw_masks([str(s) for s in sequences], bounds, np.ones(len(ids), bool), share, seed=3)
    plan = plan_draws(ids, bounds, token, draw, layout)

    assert len(set(zip(token, draw, strict=True))) == len(token) == len(plan.reads.token)
    assert len(token) == 10 * sum(math.ceil(round(share * len(s), 9)) for s in sequences)
    for read, number in list(enumerate(np.sort(draw)))[::7]:
        assert_copy(plan, read, sequences, bounds, layout, set(token[draw == number]).__contains__)


def test_texts_that_differ_in_one_token_share_the_copy_that_hides_it():
    ids, bounds = flat([[1, 2, 3], [1, 9, 3]])
    plan = plan_words(ids, bounds, np.arange(6), np.arange(6), "original", Framing(9, 4, (START,), (END,), MASK))
    assert plan.reads.row.tolist() == [0, 1, 2, 3, 1, 5]


def test_a_share_is_not_rounded_up_by_floating_point():
    assert sampling.first_share(np.arange(100), np.array([0, 100]), 0.07).sum() == 7
