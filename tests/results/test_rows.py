"""The user's table goes in, and the same rows come out."""

import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from tiny import STORY

import logprobe as lp


def words_of(model, text, **options):
    return lp.score(model, text, **options).words.logprob.to_numpy()


def test_rows_are_joined_in_numeric_order_and_come_back_as_given(causal):
    words = STORY.split()[:12]
    table = pd.DataFrame({"item": ["b"] * 12 + ["a"], "n": [*map(str, range(1, 13)), "1"], "word": [*words, "Cats"]})
    table = table.sample(frac=1, random_state=1)
    rows = lp.score(causal, lp.read(table, group="item", order="n"), word_boundary=True).rows
    pd.testing.assert_frame_equal(rows[list(table)], table)
    expected = lp.score(causal, [" ".join(words), "Cats"], word_boundary=True).words
    assert_allclose(
        rows.sort_index()[["logprob", "logprob_corrected"]], expected[["logprob", "logprob_corrected"]], atol=1e-4
    )


def test_regions_with_a_comma_a_gap_and_stray_spaces(causal):
    table = pd.DataFrame(
        {
            "item": ["1", " 1", "１", 1, 1.0, 1],
            "kind": list("aaaabb"),
            "content": [" She drank ", None, ", the dog", "said", "Go", ""],
        }
    )
    scores = lp.score(causal, lp.read(table, column="content", group=["item", "kind"]))
    assert scores.texts.text.tolist() == ["She drank, the dog said", "Go"]
    assert scores.rows.logprob.isna().tolist() == [False, True, False, False, False, True]
    assert scores.words.word.tolist() == ["She", "drank", ",", "the", "dog", "said", "Go"]
    assert scores.rows.logprob[0] == pytest.approx(words_of(causal, "She drank").sum(), abs=1e-4)
    assert scores.rows.logprob.sum() == pytest.approx(scores.summary["logprob"])


def test_a_token_across_two_rows_leaves_the_second_null(causal):
    scores = lp.score(causal, lp.read(pd.DataFrame({"n": [1, 2, 3], "word": ["The", "y", "x"]}), order="n"), joiner="")
    assert scores.texts.text[0] == "Theyx"
    rows = lp.score(
        causal, lp.read(pd.DataFrame({"n": [1, 2], "word": ["The foot", "ball"]}), order="n"), joiner=""
    ).rows
    assert (rows.logprob.isna().tolist(), rows.straddles.tolist()) == ([False, True], [True, True])


def test_marked_regions(causal):
    table = pd.DataFrame({"id": ["x", "y"], "sentence": ["*我们*喜欢吃*寿司。*", "*She drank * * tea*"]})
    scores = lp.score(causal, lp.read(table, region_marker="*"))
    assert scores.texts.text.tolist() == ["我们喜欢吃寿司。", "She drank tea"]
    assert scores.rows.id.tolist() == ["x", "y"]
    assert scores.regions[["id", "region", "region_text"]].to_numpy().tolist() == [
        ["x", 1, "我们"], ["x", 2, "喜欢吃"], ["x", 3, "寿司。"], ["y", 1, "She drank"], ["y", 2, ""], ["y", 3, "tea"],
    ]  # fmt: skip
    assert_allclose(scores.regions.groupby("id").logprob.sum(), scores.rows.logprob)
    assert scores.regions.logprob[5] == pytest.approx(words_of(causal, "She drank tea")[2], abs=1e-4)


def test_several_text_and_context_columns(causal):
    table = pd.DataFrame({"s1": ["Go. ", ""], "s2": ["She drank", "The"], "a": ["tea", "dog"], "b": [" sea", None]})
    scores = lp.score(causal, lp.read(table, column=["a", "b"], context_column=["s1", "s2"]))
    assert_allclose(
        scores.rows.a_logprob, [words_of(causal, "Go. She drank tea")[-1], words_of(causal, "The dog")[-1]], atol=1e-4
    )
    assert_allclose(scores.rows.b_logprob, [words_of(causal, "Go. She drank sea")[-1], np.nan], atol=1e-4)
    assert scores.texts["column"].tolist() == ["a", "b", "a", "b"]


def test_a_critical_word_for_each_text_column(causal):
    table = pd.DataFrame({"a": ["The old dog", "Go on"], "at_a": ["3", ""], "b": ["The dog", "Go"], "at_b": [2, 1]})
    scores = lp.score(causal, lp.read(table, column=["a", "b"], position=["at_a", "at_b"]))
    assert scores.rows.b_critical_word.tolist() == ["dog", "Go"]
    assert_allclose(scores.rows.a_critical_logprob, [words_of(causal, "The old dog")[2], np.nan], atol=1e-4)
    assert scores.regions.region.tolist() == [-2, -1, 0, -1, 0, 0]
    with pytest.raises(lp.LogprobeError, match="row 1 of the table: the position is 3, but the text has words 1 to 2"):
        lp.score(causal, lp.read(table, column="b", position="at_a"))


def test_the_users_columns_are_never_overwritten(causal):
    table = pd.DataFrame({"text": ["Go", ""], "logprob": ["mine", "too"], "lp_logprob": [1, 2]}, index=[7, 7])
    before = table.copy()
    rows = lp.score(causal, lp.read(table)).rows
    pd.testing.assert_frame_equal(rows.iloc[:, :3], before)
    pd.testing.assert_frame_equal(table, before)
    assert rows.lp_lp_logprob.isna().tolist() == [False, True]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"n": [1, 1.0, 2]}, {}, "row 2 of the table repeats the 'n' of row 1"),
        ({"n": ["1", "two", "3"]}, {}, "row 2 of the table: 'n' holds 'two'"),
        ({"n": [1, None, 3]}, {}, "row 2 of the table: 'n' is empty"),
        ({"item": [1, None, 1]}, {}, "row 2 of the table: 'item' is empty"),
        ({"c": ["x", "", "y"]}, {"context_column": "c"}, "row 3 of the table: 'c' differs"),
        ({}, {"region_marker": "*"}, "Use one"),
    ],
)
def test_rows_that_cannot_be_joined(changes, options, message):
    table = pd.DataFrame({"item": 1, "n": [1, 2, 3], "word": ["a", "b", "c"]} | changes)
    with pytest.raises(lp.LogprobeError, match=message):
        lp.read(table, column="word", group="item", order="n", **options)


def test_a_table_without_rows(causal):
    table = pd.DataFrame({"item": [], "word": []})
    for options in ({}, {"group": "item"}, {"region_marker": "*"}, {"position": "item"}):
        assert lp.score(causal, lp.read(table, column="word", **options)).rows.logprob.tolist() == []


@pytest.mark.parametrize("bos", [True, False])
def test_context_gain(causal, bos):
    scores = lp.score(causal, ["The keys are", ""], context=STORY, context_gain=True, bos=bos)
    gains = (
        words_of(causal, "The keys are", context=STORY, bos=bos) - words_of(causal, "The keys are", bos=bos)
    ) / math.log(2)
    assert_allclose(scores.words.gain_bits, gains, atol=1e-4)
    assert_allclose(scores.texts.gain_bits, [np.nansum(gains), np.nan], atol=1e-4)
    assert scores.summary["gain_bits_per_word"] == pytest.approx(np.nanmean(gains), abs=1e-4)
    with pytest.raises(lp.LogprobeError, match="needs a context"):
        lp.score(causal, "The keys", context_gain=True)
