"""A row for each reader and word, and the slips that tables of words invite."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from tiny import STORY

import logprobe as lp

WORDS = STORY.split()[:14]
ONCE = pd.DataFrame({"item": [1] * 9 + [2] * 5, "zone": [*range(1, 10), *range(1, 6)], "word": WORDS})
LONG = pd.concat([ONCE.assign(reader=name, ms=np.arange(14) + 100 * n) for n, name in enumerate("abc")])


def test_each_word_is_scored_once_and_copied(causal):
    table = LONG.reset_index(drop=True).drop(index=[2, 17, 41]).sample(frac=1, random_state=0)
    s = lp.score(causal, lp.read(table, column="word", group="item", order="zone"), word_boundary=True)
    once = lp.score(causal, lp.read(ONCE, column="word", group="item", order="zone"), word_boundary=True)
    pd.testing.assert_frame_equal(s.rows[list(table)], table)
    expected = table.merge(once.rows, on=["item", "zone"])
    assert_allclose(s.rows.logprob_corrected, expected.logprob_corrected, atol=1e-4)
    assert list(s.rows.region) == list(table.zone)
    assert s.summary["n_tokens"] == once.summary["n_tokens"]
    assert len(s.regions) == len(ONCE)
    assert not {"reader", "ms"} & set(s.regions)
    assert s.settings["input"]["copies"] is True


def test_copies_with_two_text_columns_and_a_context(causal):
    table = LONG.assign(other=LONG.word.str.upper(), story=np.where(LONG.reader == "c", "Once", ""))
    roles = {"column": ["word", "other"], "group": "item", "order": "zone"}
    rows = lp.score(causal, lp.read(table, context_column="story", **roles)).rows
    once = lp.score(causal, lp.read(table[table.reader == "a"], **roles), context="Once").rows
    assert_allclose(rows.other_logprob, np.tile(once.other_logprob, 3), atol=1e-4)


def test_another_word_at_the_same_position():
    with pytest.raises(lp.LogprobeError, match=r"row 10 .* repeats the 'zone' of row 1 .* another word"):
        lp.read(ONCE, column="word", order="zone")


def test_several_order_columns(causal, cli):
    table = ONCE.rename(columns={"item": "sentence"}).sample(frac=1, random_state=0)
    s = lp.score(causal, lp.read(table, column="word", order=["sentence", "zone"]))
    assert list(s.texts.text) == [" ".join(WORDS)]
    assert list(s.rows.sort_index().region) == list(range(1, 15))
    table.to_csv("a.csv", index=False)
    assert " ".join(WORDS) in cli("score", "a.csv", "--order", "sentence", "--order", "zone", "--by", "text").out


@pytest.mark.parametrize(
    ("table", "options", "note"),
    [
        (LONG, {"group": "item"}, "repeats itself"),
        (LONG.sort_values(["item", "zone"]), {"group": "item"}, "repeats itself"),
        (LONG.assign(n=range(42)).query("item == 1 and reader < 'c'"), {"order": "n"}, "repeats itself"),
        (ONCE.drop(index=[2, 3]), {"group": "item", "order": "zone"}, "'zone' lacks 3 to 4 before row 3"),
        (ONCE.drop(index=9), {"group": "item", "order": "zone"}, "'zone' lacks 1 before row 10"),
        (ONCE.query("zone > 1"), {"group": "item", "order": "zone"}, "lacks 1 .* 2 such gaps"),
        (ONCE.drop(index=11), {"order": ["item", "zone"]}, "'zone' lacks 3 "),
        (ONCE.sort_values("word"), {"group": "item"}, "'zone' is less .* order="),
        (ONCE, {}, "each is scored alone"),
        (pd.DataFrame({"word": ["The", "cat", "sat.", "It", "slept."]}), {}, "each is scored alone"),
        (pd.DataFrame({"word": ["我", "喜欢", "寿司", "。"]}), {}, "each is scored alone"),
    ],
)
def test_a_slip_gets_one_note(table, options, note):
    with pytest.warns(lp.LogprobeWarning, match=note) as notes:
        lp.read(table, column="word", **options)
    assert len(notes) == 1


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (ONCE, {"group": "item"}),
        (LONG, {"group": ["reader", "item"]}),
        (ONCE.assign(zone=ONCE.zone * 10), {"group": "item", "order": "zone"}),
        (ONCE.assign(zone=range(14)), {"group": "item", "order": "zone"}),
        (ONCE.assign(zone=ONCE.zone - 1), {"group": "item", "order": "zone"}),
        (ONCE.assign(story=1), {"group": "story"}),
        (pd.DataFrame({"word_id": [1, 2, 3, 4], "word": ["cat", "dog", "house", "tree"]}), {}),
        (pd.DataFrame({"word": ["Yes.", "No.", "Why?"]}), {}),
        (pd.DataFrame({"word": ["我喜欢吃寿司。", "他们都在学校里", "今天的天气很好"]}), {}),
        (pd.DataFrame({"item": 1, "word": ["the", "dog", "that", "the", "dog", "bit", "ran"]}), {"group": "item"}),
    ],
)
def test_a_clean_table_gets_none(table, options, recwarn):
    lp.read(table, column="word", **options)
    assert not recwarn
