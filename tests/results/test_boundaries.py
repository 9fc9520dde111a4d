"""The word-boundary correction and entropy, in the tables of rows."""

import unicodedata

import numpy as np
import oracle
import pandas as pd
import pytest
import tiny
from numpy.testing import assert_allclose

import logprobe as lp


def regions(*texts):
    rows = [(number, region) for number, text in enumerate(texts) for region in text.split("|")]
    return lp.read(pd.DataFrame(rows, columns=["item", "text"]), column="text", group="item")


@pytest.mark.parametrize("kind", [True, "punctuation"])
def test_chinese_gets_no_false_wrap_up(causal, kind):
    rows = lp.score(causal, regions("我|喜欢|，|寿司|。", "猫|在|2020"), word_boundary=kind).rows
    later = rows.groupby("item").cumcount() > 0
    assert_allclose(rows.logprob_corrected[later], rows.logprob[later])


def test_a_chinese_word_at_the_end_of_english_is_corrected(causal):
    words = lp.score(causal, ["We ate 寿司", "We ate 寿司 today"], word_boundary=True).words
    assert words.logprob_corrected[2] == pytest.approx(words.logprob_corrected[5], abs=1e-4)
    assert words.logprob_corrected[2] != pytest.approx(words.logprob[2], abs=1e-4)


def test_a_whole_text_is_corrected_as_its_words_are(causal):
    table = pd.DataFrame({"before": ["The keys are", "", "The"], "text": ["here now", "我喜欢寿司", ""]})
    s = lp.score(causal, lp.read(table, column="text", context_column="before"), word_boundary=True)
    assert_allclose(s.rows.logprob_corrected[:2], s.words.groupby("text_id").logprob_corrected.sum(), atol=1e-9)
    assert np.isnan(s.rows.surprisal_corrected_bits[2])


def test_punctuation_ends_a_word(causal):
    rows = lp.score(causal, regions("The keys|, then", "The keys|then"), word_boundary="punctuation").rows
    assert rows.logprob_corrected[0] == pytest.approx(rows.logprob_corrected[2], abs=1e-4)

    tokenizer = causal.tokenizer
    firsts = {number: tokenizer.decode([number])[0] for number in range(3, len(tokenizer))}
    ending = [n for n, first in firsts.items() if first in " \r\n" or unicodedata.category(first).startswith("P")]
    inside = sorted(set(range(tiny.VOCABULARY)) - set(ending))
    ids = oracle.ids_of(tokenizer, "The keys")
    predicted = oracle.predictions(causal.module, [*ids, 2], window=64, stride=32)
    factor = predicted[len(ids)][[2, *ending]].logsumexp(0) - predicted[0][inside].logsumexp(0)
    assert rows.logprob_corrected[0] == pytest.approx(rows.logprob[0] + factor.item(), abs=1e-4)


def test_entropy_is_that_before_the_first_token(causal):
    s = lp.score(causal, regions("The zebras||graze here"), entropy=True)
    first = s.tokens.groupby("word_index").entropy_bits.first()
    assert_allclose(s.words.entropy_bits, first)
    assert_allclose(s.rows.entropy_bits, [first[0], np.nan, first[2]])
    assert_allclose(s.regions.entropy_bits, s.rows.entropy_bits)
    whole = lp.score(causal, lp.read(pd.DataFrame({"text": ["graze here"]})), context="The zebras", entropy=True)
    assert whole.rows.entropy_bits[0] == pytest.approx(first[2], abs=1e-4)
