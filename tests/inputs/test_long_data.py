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


SENTENCES = ["The keys are here.", "The keys is here."]
VERSIONS = pd.DataFrame({"item": 1, "kind": ["good", "bad"], "word": map(str.split, SENTENCES)}).explode("word")


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (LONG, {"group": "item"}, "row 15 .*'zone' is 1 a second time"),
        (ONCE.assign(story=1), {"group": "story"}, "second time"),
        (LONG.sort_values(["item", "zone"]), {"group": "item"}, "group=reader"),
        (LONG[["item", "word"]], {"group": "item"}, "repeats itself"),
        (VERSIONS, {"group": "item"}, "group=kind"),
        (VERSIONS.assign(n=range(8)), {"group": "item", "order": "n"}, "group=kind"),
        (VERSIONS.assign(kind=["Good", *["good"] * 3, *["bad"] * 4]), {"group": ["item", "kind"]}, "'Good' and 'good'"),
        (ONCE.drop(index=[2, 3]), {"group": "item", "order": "zone"}, "row 3 .*'zone' lacks 3 to 4"),
        (ONCE.drop(index=3), {"group": "item"}, "lacks 4"),
        (ONCE.drop(index=9), {"group": "item", "order": "zone"}, "row 10 .*'zone' lacks 1"),
        (ONCE.query("zone > 1"), {"group": "item", "order": "zone"}, "and 1 more: 'zone' lacks 1"),
        (ONCE.drop(index=11), {"order": ["item", "zone"]}, "'zone' lacks 3 "),
        (ONCE, {}, "group=item"),
        (ONCE.sample(frac=1, random_state=0), {}, "group=item"),
        (ONCE.drop(columns="zone"), {}, "group=item"),
        (pd.DataFrame({"word": ["The", "cat", "sat.", "It", "slept."]}), {}, "running text"),
        (pd.DataFrame({"word": ["我", "喜欢", "寿司", "。"]}), {}, "running text"),
    ],
)
def test_rows_that_make_other_texts_are_refused(table, options, message):
    with pytest.raises(lp.LogprobeError, match=f"{message}.*as_typed"):
        lp.read(table, column="word", **options)
    assert " ".join(lp.read(table, column="word", as_typed=True, **options))


@pytest.mark.parametrize("zone", [ONCE.zone, ONCE.zone - 1, ONCE.zone * 10, range(14)])
def test_words_are_sorted_by_a_column_that_is_plainly_their_position(causal, zone):
    table = ONCE.assign(zone=zone).iloc[[*range(8, -1, -1), 11, 9, 13, 12, 10]]
    s = lp.score(causal, lp.read(table, column="word", group="item"))
    assert s.texts.text.tolist() == [" ".join(WORDS[:9]), " ".join(WORDS[9:])]
    assert s.regions.region.tolist() == ONCE.zone.tolist()
    assert "in the order of 'zone'" in repr(s)


@pytest.mark.parametrize(
    ("table", "options", "n_texts"),
    [
        (LONG, {"group": ["reader", "item"]}, 6),
        (ONCE.assign(zone=ONCE.zone * 10), {"group": "item", "order": "zone"}, 2),
        (ONCE.assign(zone=range(14)), {"group": "item", "order": "zone"}, 2),
        (ONCE.assign(zone=range(14)).query("item == 2"), {"group": "item", "order": "zone"}, 1),
        (ONCE.assign(story=1), {"group": "story", "order": ["item", "zone"]}, 1),
        (VERSIONS.rename(columns={"kind": "sentence_id"}), {"group": "item"}, 1),
        (pd.DataFrame({"word_id": [1, 2, 3, 4], "word": ["cat", "dog", "house", "tree"]}), {}, 4),
        (pd.DataFrame({"word": ["cat", "etc.", "house", "tree"]}), {}, 4),
        (pd.DataFrame({"item": [1, 1, 1, 2, 2, 2], "condition": [*"abcabc"], "word": WORDS[:6]}), {}, 6),
        (pd.DataFrame({"word": ["Yes.", "No.", "Why?"]}), {}, 3),
        (pd.DataFrame({"word": ["我喜欢吃寿司。", "他们都在学校里", "今天的天气很好"]}), {}, 3),
        (pd.DataFrame({"item": 1, "word": ["the", "dog", "that", "the", "dog", "bit", "ran"]}), {"group": "item"}, 1),
    ],
)
def test_a_clean_table_is_read(table, options, n_texts):
    assert len(lp.read(table, column="word", **options)) == n_texts


def test_a_words_number_in_a_vocabulary_is_no_position():
    table = pd.DataFrame({"item": 1, "token_id": [464, 8251, 389, 994], "word": SENTENCES[0].split()})
    assert list(lp.read(table, column="word", group="item")) == SENTENCES[:1]


def test_studies_get_the_word_boundary_correction_where_the_model_can_give_it(causal, masked):
    def is_corrected(table, model=causal, word_boundary=None, **options):
        rows = lp.score(model, lp.read(table, **options), word_boundary=word_boundary).rows
        return any(name.endswith("surprisal_corrected_bits") for name in rows)

    words = {"column": "word", "group": "item"}
    assert is_corrected(ONCE, **words)
    assert is_corrected(pd.DataFrame({"set": [1, 1, 2, 2], "kind": [*"abab"], "sentence": SENTENCES * 2}))
    assert is_corrected(pd.DataFrame({"a": SENTENCES, "b": SENTENCES}), column=["a", "b"])
    assert not is_corrected(ONCE, masked, **words)
    assert not is_corrected(ONCE, word_boundary=False, **words)
    assert not is_corrected(pd.DataFrame({"id": [1, 2], "text": SENTENCES}))
