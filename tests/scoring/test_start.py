"""A causal model sees what its tokenizer puts before a text."""

import oracle
import pytest
import tiny
from numpy.testing import assert_allclose
from tiny import STORY

import logprobe as lp


@pytest.mark.parametrize("start", [["</s>"], ["<mask>", "<pad>"]])
def test_in_every_window_and_in_generation(start):
    tokenizer = tiny.starting_with(start)
    ids = tokenizer.convert_tokens_to_ids(start)
    module = tiny.module("llama")
    model = lp.load(module, tokenizer=tokenizer)
    scores = lp.score(model, STORY, window=20, stride=19)
    expected = oracle.causal(module, tokenizer, STORY, start=ids, window=20, stride=20 - len(ids))
    assert_allclose(oracle.logprobs(scores), expected, atol=2e-4)
    assert scores.tokens.context_length[0] == len(ids)
    assert (scores.settings["start_token"], scores.settings["start_token_source"]) == ("".join(start), "tokenizer")
    first = oracle.logits_of(module, ids)[-1].argmax().item()
    assert lp.predict(model, "", k=1).token_id[0] == first
    written = lp.generate(model, "", temperature=0, max_new_tokens=1).continuations
    assert written == [tokenizer.decode([first] if first < len(tokenizer) else [])]


def test_a_causal_model_with_berts_tokenizer_starts_with_cls():
    module, tokenizer = tiny.module("gpt2"), tiny.masked_tokenizer()
    scores = lp.score(lp.load(module, tokenizer=tokenizer), "the ferry left")
    assert_allclose(oracle.logprobs(scores), oracle.causal(module, tokenizer, "the ferry left"), atol=2e-4)
    assert scores.settings["start_token"] == "[CLS]"


def test_a_start_token_beyond_the_embeddings():
    tokenizer = tiny.causal_tokenizer()
    model = lp.load(tiny.module("gpt2", vocab_size=len(tokenizer)), tokenizer=tokenizer)
    tokenizer.add_special_tokens({"bos_token": "<new>"})
    for verb in (lp.score, lp.predict, lp.generate):
        with pytest.raises(lp.LogprobeError, match="start token '<new>' has the id"):
            verb(model, "The")
    assert lp.score(model, "The ferry", bos=False).summary["n_scored"] == 1
