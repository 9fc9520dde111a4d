"""Intervals are checked by how often they cover the truth in simulation."""

import math

import numpy as np
import pytest
from tiny import STORY

import logprobe as lp
from logprobe.results.summary import TokenCosts, summarise


def summary_of(text, nats, n_tokens, sampling="none"):
    counts = dict.fromkeys(("n_tokens", "n_unknown", "n_words", "n_bytes"), n_tokens)
    texts = dict(counts | {"n_scored": np.bincount(text)})
    ones = np.ones(len(text), np.int64)
    return summarise(texts, TokenCosts(n_tokens, text, nats, ones, 4 * ones, 4 * ones), None, sampling)


def coverage(summaries, truth):
    return np.mean([s["perplexity_low"] <= math.exp(truth) <= s["perplexity_high"] for s in summaries])


def test_texts_that_differ_in_difficulty():
    random, lengths = np.random.default_rng(0), np.arange(5, 45)
    text = np.repeat(np.arange(40), lengths)
    draws = (random.normal(5, 1, 40)[text] + random.normal(0, 1, len(text)) for _ in range(500))
    assert 0.92 < coverage([summary_of(text, nats, lengths) for nats in draws], 5) < 0.98


def test_one_text_whose_neighbouring_tokens_are_correlated():
    random, text = np.random.default_rng(0), np.zeros(4000, np.int64)
    draws = (5 + np.convolve(random.normal(size=4007), np.ones(8) / 3, "valid") for _ in range(500))
    assert 0.92 < coverage([summary_of(text, nats, np.array([4000])) for nats in draws], 5) < 0.98


@pytest.mark.parametrize("n", [60, 300])
def test_a_sample_of_tokens(n):
    random = np.random.default_rng(0)
    nats = random.gamma(2, 2, 400)
    samples = (random.choice(nats, n, replace=False) for _ in range(500))
    summaries = [summary_of(np.zeros(n, np.int64), sample, np.array([400]), "tokens") for sample in samples]
    assert 0.92 < coverage(summaries, nats.mean()) < 0.98


def test_a_small_sample_of_skewed_surprisals():
    random = np.random.default_rng(0)
    samples = (random.gamma(0.35, 4, 7) for _ in range(1000))
    summaries = [summary_of(np.zeros(7, np.int64), sample, np.array([10**6]), "tokens") for sample in samples]
    assert coverage(summaries, 1.4) > 0.86  # a symmetric interval covers about 0.81


@pytest.mark.parametrize("sampling", ["none", "tokens", "draws"])
def test_one_token_has_no_error_bar(sampling):
    summary = summary_of(np.zeros(1, np.int64), np.array([2.0]), np.array([5]), sampling)
    assert (summary["cross_entropy"], summary["cross_entropy_se"], summary["perplexity_low"]) == (2.0, None, None)


def test_word_perplexity_has_an_interval_on_the_log_scale(causal):
    scores = lp.score(causal, [STORY] * 3)
    low, value, high = (scores.summary[f"word_perplexity{end}"] for end in ("_low", "", "_high"))
    assert 1 < low < value < high
    assert value / low == pytest.approx(high / value)
    assert "±" not in next(line for line in repr(scores).splitlines() if "word perplexity" in line)
