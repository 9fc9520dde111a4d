import math

import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import logprobe as lp

PARTS = [
    "The",
    "keys",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "\u00a0",
    "🦊",
    "寿司",
    "を",
    "नमस्ते",
    "cafe\u0301",
    ",",
    "\0",
    "<s>",
]


@settings(max_examples=60)
@pytest.mark.filterwarnings("ignore:A special token is typed")
@given(st.lists(st.lists(st.sampled_from(PARTS), max_size=8).map("".join) | st.text(max_size=8), max_size=4))
def test_tokens_go_to_the_word_of_their_first_solid_character(causal, texts):
    scores = lp.score(causal, texts)
    for i, text in enumerate(texts):
        tokens, words = scores.tokens.query("text_id == @i"), scores.words.query("text_id == @i")
        spans = list(zip(words.start, words.end, strict=True))
        assert "".join(words.word) == "".join(text.split())
        assert [text[a:b] for a, b in spans] == list(words.word)
        for token in tokens.itertuples():
            solid = next((j for j in range(token.start, len(text)) if not text[j].isspace()), spans[-1][0])
            assert spans[token.word_index][0] <= solid < spans[token.word_index][1]
            assert token.token == text[token.start : token.end]
        if spans:
            assert words.logprob.sum() == pytest.approx(scores.texts.logprob[i])
        assert scores.texts.n_bytes[i] == len(text.encode())


def test_a_token_that_reaches_into_the_next_word_leaves_it_null(causal):
    tokenizer = tiny.causal_tokenizer()
    tokenizer.add_tokens(["New York"])
    scores = lp.score(lp.load(causal.module, tokenizer=tokenizer), "New York tea")
    assert scores.tokens.straddles.tolist() == [True, False]
    assert scores.words.logprob.isna().tolist() == [False, True, False]
    assert scores.words.straddles.tolist() == [True, True, False]


def test_a_word_with_an_unscored_token_is_null(causal):
    assert lp.score(causal, "Xyz keys", bos=False).words.logprob.isna().tolist() == [True, False]


def test_the_summary_pools_sums_before_it_divides(causal):
    texts = ["Go.", "", "The keys are here, é 寿司."]
    scores = lp.score(causal, texts)
    nats, summary = -scores.tokens.logprob.sum(), scores.summary
    assert summary["cross_entropy"] == pytest.approx(nats / len(scores.tokens))
    assert summary["perplexity"] == pytest.approx(math.exp(nats / len(scores.tokens)))
    assert summary["word_perplexity"] == pytest.approx(math.exp(nats / len(scores.words)))
    assert summary["bits_per_byte"] == pytest.approx(nats / math.log(2) / len("".join(texts).encode()))
    assert summary["bits_per_character"] == pytest.approx(nats / math.log(2) / len("".join(texts)))
    np.testing.assert_allclose(scores.tokens.surprisal_bits, -scores.tokens.logprob / math.log(2))


def test_an_overflowing_perplexity_is_infinite_and_its_log_is_kept(causal):
    summary = lp.score(causal, "The keys are here.", temperature=0.001).summary
    assert summary["perplexity"] == math.inf
    assert 709 < summary["cross_entropy"] < math.inf


def test_settings_record_the_run(causal):
    settings = lp.score(causal, "tea", context="She drank", window=20).settings
    expected = {"dtype": "float32", "window": 20, "stride": 10, "start_token": "<s>", "method": "causal"}
    assert settings.items() >= (expected | {"context": "She drank"}).items()
    assert settings["versions"]["logprobe"] == lp.__version__
