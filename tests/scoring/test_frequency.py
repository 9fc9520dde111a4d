import math

import oracle
import pytest
from numpy.testing import assert_allclose
from tiny import STORY

import logprobe as lp


def test_slor_norm_lp_and_pen_lp(causal):
    corpus, ids = (oracle.ids_of(causal.tokenizer, text) for text in (STORY, "The keys are zebras"))
    unigram = sum(math.log((5 * corpus.count(i) + 1) / (5 * len(corpus) + len(causal.tokenizer))) for i in ids)
    texts = lp.score(causal, ["The keys are zebras", ""], unigrams=lp.unigrams(causal, [STORY] * 5)).texts
    logprob, n = texts.logprob[0], len(ids)
    expected = [[(logprob - unigram) / n, -logprob / unigram, logprob / ((5 + n) / 6) ** 0.8], [math.nan] * 3]
    assert_allclose(texts[["slor", "norm_lp", "pen_lp"]], expected)


@pytest.mark.parametrize("criterion", ["slor", "norm_lp", "pen_lp"])
def test_as_the_criterion_of_pairs(causal, criterion):
    unigrams, texts = lp.unigrams(causal, [STORY] * 5), ["Zebra quiz", "The"]
    good, bad = lp.score(causal, texts, unigrams=unigrams).texts[criterion]
    table = lp.pairs(causal, *texts, criterion=criterion, unigrams=unigrams).table
    assert (table.difference[0], table.correct[0]) == (pytest.approx(good - bad, abs=1e-4), good > bad)


def test_counts_that_will_not_do(causal, masked):
    with pytest.raises(lp.LogprobeError, match="too few"):
        lp.unigrams(causal, "The keys")
    with pytest.raises(lp.LogprobeError, match="another tokenizer"):
        lp.score(causal, "Go", unigrams=lp.unigrams(masked, [STORY] * 5))
    with pytest.raises(lp.LogprobeError, match="needs word frequencies"):
        lp.pairs(causal, "a", "b", criterion="slor")
