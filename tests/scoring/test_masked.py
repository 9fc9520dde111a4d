import math

import numpy as np
import oracle
import pytest
import torch
from numpy.testing import assert_allclose
from tiny import STORY

import logprobe as lp
from logprobe.engine.plans import sampling

TEXT = STORY[:94]


@pytest.mark.parametrize("method", ["original", "word-l2r", "whole-word"])
@pytest.mark.parametrize(("window", "stride"), [(256, 128), (16, 8), (11, 9)])
@pytest.mark.filterwarnings("ignore:A special token is typed")
def test_methods_at_any_length(masked, method, window, stride):
    scores = lp.score(masked, [TEXT, "go", "a [MASK] b"], method=method, window=window, stride=stride)
    for i, text in enumerate(scores.texts.text):
        wanted = oracle.masked(masked.module, masked.tokenizer, text, method, window, stride)
        assert_allclose(oracle.logprobs(scores, i), wanted, atol=1e-4)
    assert masked.tokenizer.mask_token_id not in set(scores.tokens.token_id)


def test_a_context_is_seen_and_not_scored(masked):
    scores = lp.score(masked, "football", context="she left the")
    wanted = oracle.masked(masked.module, masked.tokenizer, "she left the football")[-2:]
    assert_allclose(scores.tokens.logprob, wanted, atol=1e-4)
    assert scores.tokens.token.tolist() == ["foot", "ball"]
    assert scores.tokens.context_length.tolist() == [5, 6]


def test_a_sample_depends_on_the_seed_and_the_text_alone(masked):
    def analysed(texts, text_id, **options):
        return set(np.flatnonzero(np.isfinite(oracle.logprobs(lp.score(masked, texts, **options), text_id))))

    few = analysed(TEXT, 0, mask_probability=0.2)
    assert len(few) == math.ceil(0.2 * len(oracle.ids_of(masked.tokenizer, TEXT)))
    assert few == analysed(["the sea", TEXT], 1, mask_probability=0.2)
    assert few < analysed(TEXT, 0, mask_probability=0.6)
    assert few != analysed(TEXT, 0, mask_probability=0.2, seed=1)


def test_a_sampled_run_says_what_it_rests_on(masked):
    text = "the ferry left at sea and she left"
    scores, full = lp.score(masked, text, mask_probability=0.3, rank=True), lp.score(masked, text, mask_probability=1)
    chosen = scores.tokens.logprob.notna()
    assert "3/8 tokens analysed" in repr(scores)
    assert_allclose(scores.tokens.logprob[chosen], full.tokens.logprob[chosen], atol=1e-4)
    assert scores.tokens["rank"].notna().equals(chosen)
    assert scores.words.logprob.notna().equals(chosen)
    assert scores.summary["perplexity_low"] < scores.summary["perplexity"] < scores.summary["perplexity_high"]
    assert scores.texts.perplexity_high[0] == pytest.approx(scores.summary["perplexity_high"])
    assert scores.texts[["bits_per_byte", "word_perplexity"]].isna().all(axis=None)
    assert scores.summary["bits_per_byte"] is None
    assert full.summary["bits_per_byte"] > 0


@pytest.mark.parametrize("share", [None, 0.04, 0.6])
def test_random_masking_averages_a_tokens_draws(masked, share):
    ids = torch.tensor(masked.tokenizer(TEXT).input_ids)
    n = len(ids) - 2
    token, draw = sampling.draw_masks([TEXT], np.array([0, n]), np.ones(n, bool), share or 0.15, seed=5)
    found = [[] for _ in range(n)]
    for number in range(10):
        hidden = token[draw == number] + 1
        row = ids.clone()
        row[hidden] = masked.tokenizer.mask_token_id
        whole = oracle.logits_of(masked.module, row).log_softmax(-1)
        for i in hidden:
            found[i - 1].append(whole[i, ids[i]].item())
    scores = lp.score(masked, TEXT, method="random", mask_probability=share, seed=5, top_k=2)
    assert_allclose(scores.tokens.logprob, [np.mean(draws) if draws else np.nan for draws in found], atol=1e-4)


def test_content_selection_takes_words_of_several_pieces_first_and_punctuation_last(masked):
    scores = lp.score(masked, "the, the zebra.", mask_probability=0.5, select="content")
    assert "".join(scores.tokens.dropna().token) == "zebra"
    assert set(scores.tokens.nlargest(2, "selection_order").token) == {",", "."}
    assert (scores.summary["representative"], scores.summary["perplexity_low"]) == (False, None)
    assert "not representative" in repr(scores)


@pytest.mark.parametrize("select", ["content", "adaptive"])
def test_an_uneven_choice_only_adds_tokens_and_keeps_their_scores(masked, select):
    few = lp.score(masked, ["go", TEXT], mask_probability=0.2, select=select).tokens.query("text_id == 1")
    many = lp.score(masked, TEXT, mask_probability=0.6, select=select).tokens
    assert few.selection_order.tolist() == many.selection_order.tolist()
    chosen = few.logprob.notna().to_numpy()
    assert_allclose(few.logprob[chosen], oracle.logprobs(lp.score(masked, TEXT))[chosen], atol=1e-4)


def test_adaptive_selection_finds_the_hard_tokens(masked):
    hard = lp.score(masked, STORY, mask_probability=0.2, select="adaptive").summary["cross_entropy"]
    assert hard > lp.score(masked, STORY).tokens.logprob.mul(-1).quantile(0.75)


def test_unknown_tokens_and_dropped_characters_are_counted(masked):
    with pytest.warns(lp.LogprobeWarning, match=r"2 texts \(the first is text 1\)") as caught:
        scores = lp.score(masked, ["the café", "🦊 🐻 🐼", "the \x00 sea\u200b"])
    assert scores.texts.n_unknown.tolist() == [0, 3, 2]
    assert scores.words.logprob.isna().tolist() == [False] * 6 + [True, False]
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "l2r"}, "word-l2r, original"),
        ({"mask_probability": 0}, "above 0"),
        ({"mask_probability": 15}, "at most 1"),
        ({"window": 2}, "from 3 to 256"),
        ({"window": 16, "stride": 15}, "1 to 14"),
        ({"word_boundary": True}, "for causal models"),
        ({"eos": True}, "for causal models"),
        ({"select": "best"}, "select must be"),
        ({"select": "content"}, "Give mask_probability"),
    ],
)
def test_bad_options_name_the_cause(masked, options, message):
    with pytest.raises(lp.LogprobeError, match=message):
        lp.score(masked, TEXT, **options)


def test_adaptive_selection_is_the_same_at_every_scale_of_a_bias(masked):
    options = {"mask_probability": 0.3, "select": "adaptive", "bias": "output"}
    plain, scaled = (lp.score(masked, TEXT, bias_scale=scale, **options).tokens for scale in (1, -5))
    assert plain.selection_order.equals(scaled.selection_order)
