"""Intervals are checked by how often they cover the truth in simulation."""

import math

import numpy as np
import pyarrow as pa
import pytest
from tiny import STORY

import logprobe as lp
from logprobe.results.summary import TokenCosts, Totals


def summary_of(text, nats, n_tokens, sampling="none"):
    counts = dict.fromkeys(("n_tokens", "n_unknown", "n_words", "n_bytes"), n_tokens)
    texts = dict(counts | {"n_scored": np.bincount(text)})
    ones = np.ones(len(text), np.int64)
    return Totals.of(texts, TokenCosts(text, nats, ones, 4 * ones, 4 * ones), sampling).summary()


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


@pytest.mark.parametrize("sampling", ["none", "tokens"])
@pytest.mark.parametrize(
    "lengths", [[5, 0, 7], [3000, *[4] * 30], [20] * 40, [30_000] * 40, [1_200_000, 9, 9], [1_100_000, *[20] * 9000]]
)
def test_the_totals_of_batches_add_up_to_those_of_the_whole(lengths, sampling):
    random, lengths = np.random.default_rng(0), np.array(lengths)
    text = np.repeat(np.arange(len(lengths)), lengths)
    nats, rank, size = random.gamma(2, 2, len(text)), *random.integers(1, 9, (2, len(text)))

    def totals(first, stop):
        own = (first <= text) & (text < stop)
        texts = dict.fromkeys(("n_tokens", "n_scored", "n_unknown", "n_words", "n_bytes"), lengths[first:stop])
        costs = TokenCosts(text[own] - first, nats[own], size[own] // 4, size[own], size[own])
        return Totals.of(texts, costs, sampling, pa.array(rank[own]))

    added = (totals(0, 1) + totals(1, 2) + totals(2, 9999)).summary()
    whole = totals(0, 9999).summary()
    if lengths.max() > 10**6:  # whose blocks are then made of runs of tokens
        assert added["cross_entropy"] == pytest.approx(whole["cross_entropy"], rel=1e-12)
        assert added["cross_entropy_se"] == pytest.approx(whole["cross_entropy_se"], rel=0.05)
        assert added["errors_over"] == whole["errors_over"]
    else:
        assert added == {name: pytest.approx(v, rel=1e-9) if type(v) is float else v for name, v in whole.items()}
