"""A few small published models, for what random weights can't show."""

import oracle
import pytest
import torch
from numpy.testing import assert_allclose
from tiny import STORY

import logprobe as lp

TEXTS = ["The", "Go.", STORY, "The keys are here.", "The keys is here.", "a 🦊 ate 寿司", "typed <|endoftext|>"]


@pytest.mark.filterwarnings("ignore:A special token is typed")
def test_distilgpt2(distilgpt2):
    scores = lp.score(distilgpt2, TEXTS, rank=True)
    for i, text in enumerate(TEXTS):
        wanted = oracle.causal(distilgpt2.module, distilgpt2.tokenizer, text, start=(50256,))
        assert_allclose(oracle.logprobs(scores, i), wanted, atol=1e-3)
    assert scores.texts.logprob[3] > scores.texts.logprob[4]
    assert scores.summary["top1_accuracy"] == (scores.tokens["rank"] == 1).mean() > 0
    assert scores.summary["top5_accuracy"] == (scores.tokens["rank"] <= 5).mean()
    assert "cached trunks, narrowed last layer, fused layers, chunked head" in scores.settings["engine"]
    assert len(scores.settings["revision"]) == 40


@pytest.mark.filterwarnings("ignore:A special token is typed")
def test_pythia_is_float32_with_its_true_context_length():
    model = lp.load("EleutherAI/pythia-70m")
    assert (model.dtype, model.context_length) == (torch.float32, 2048)
    scores = lp.score(model, [*TEXTS, "cafe\u0301 x"])
    for i, text in enumerate(scores.texts.text):
        assert_allclose(oracle.logprobs(scores, i), oracle.causal(model.module, model.tokenizer, text), atol=1e-2)
    assert "prefix trees" in scores.settings["engine"]
    assert "".join(scores.tokens.token[scores.tokens.text_id == len(TEXTS)]) == "cafe\u0301 x"


def test_a_rare_word_is_cheap_only_when_its_own_pieces_give_it_away():
    model = lp.load("distilbert/distilbert-base-uncased")
    text = "The man is a hooligan."
    default, original = lp.score(model, text), lp.score(model, text, method="original")
    assert_allclose(oracle.logprobs(default), oracle.masked(model.module, model.tokenizer, text), atol=1e-3)
    assert default.words.logprob[4] < original.words.logprob[4] - 5
    assert default.settings["engine"].startswith("equal-length batches, narrowed last layer, chunked head")


def test_a_sentence_encoder_has_no_head():
    with pytest.raises(lp.LogprobeError, match="no complete language-model head"):
        lp.load("sentence-transformers/all-MiniLM-L6-v2")
