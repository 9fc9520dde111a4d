import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from tiny import STORY

import logprobe as lp
from logprobe.engine.torch.pretrained import load_pretrained_tokenizer
from logprobe.inputs.tokens.encoding import encode_gaps
from logprobe.inputs.tokens.vocabulary import Vocabulary


def at_first_mask(model, text):
    ids = model.tokenizer(text, return_tensors="pt").input_ids[0]
    return oracle.logits_of(model.module, ids)[ids == model.tokenizer.mask_token_id][0].log_softmax(-1)


@pytest.mark.parametrize(
    ("text", "prompt"),
    [("The keys", "The keys"), ("The keys ___.", "The keys"), ("", ""), (STORY * 6,) * 2],
    ids=range(4),
)
def test_next_tokens(causal, text, prompt):
    best = oracle.predictions(causal.module, [*oracle.ids_of(causal.tokenizer, prompt)[-254:], 0])[-1].topk(4)
    found = lp.predict(causal, text, k=4)
    assert found.token_id.tolist() == best.indices.tolist()
    assert_allclose(found.logprob, best.values, atol=1e-4)


def test_fillers_of_a_blank(masked):
    best = at_first_mask(masked, "the [MASK] left.").topk(3)
    found = lp.predict(masked, ["", "the ___ left."], k=3)
    assert (found.text_id.tolist(), found.token_id.tolist()) == ([0, 1, 1, 1], [pd.NA, *best.indices.tolist()])
    assert_allclose(found.logprob[1:], best.values, atol=1e-4)


@pytest.mark.parametrize("word_boundary", [False, True])
def test_candidates_of_any_length(causal, word_boundary):
    candidates = ["tea", "zebra milk", ","]
    found = lp.predict(causal, "She drank", candidates=candidates, word_boundary=word_boundary)
    words = lp.score(causal, candidates, context="She drank", word_boundary=True).words
    assert found.token.tolist() == candidates
    assert_allclose(
        found.logprob, words.groupby("text_id")["logprob_corrected" if word_boundary else "logprob"].sum(), atol=1e-4
    )
    assert found["rank"][1] == 3


def test_a_masked_candidate_does_not_see_its_own_later_tokens(masked):
    the, light, house = masked.tokenizer.convert_tokens_to_ids(["the", "light", "##house"])
    steps = [("at [MASK] [MASK] [MASK].", the), ("at the [MASK] [MASK].", light), ("at the light [MASK].", house)]
    with pytest.warns(lp.LogprobeWarning, match="can't spell '🦊'"):
        found = lp.predict(masked, "at ___.", candidates=["the lighthouse", "🦊"])
    assert found.logprob[0] == pytest.approx(sum(at_first_mask(masked, text)[i].item() for text, i in steps), abs=1e-4)
    assert pd.isna(found.logprob[1])


def test_a_tables_columns_follow_along(causal):
    table = pd.DataFrame({"item": ["a", "b"], "before": ["Go.", ""], "prompt": ["She drank", "The"]})
    found = lp.predict(causal, lp.read(table, column="prompt", context_column="before"), k=2)
    assert found.item.tolist() == list("aabb")
    assert_allclose(found.logprob, lp.predict(causal, ["Go. She drank", "The"], k=2).logprob, atol=1e-4)


def test_prompts_that_a_model_cannot_answer(causal, masked):
    for model, text, message in [(causal, "The ___ left", "masked model"), (masked, "the sea", "Mark one with ___")]:
        with pytest.raises(lp.LogprobeError, match=message):
            lp.predict(model, text)
    with pytest.warns(lp.LogprobeWarning, match="ends with a line break"):
        lp.predict(causal, "The\n")


@pytest.mark.parametrize("prompt", ["She drank", "She drank ___", "She drank "])
def test_a_candidate_gets_one_space_or_none_as_it_is_due(causal, prompt):
    found = lp.predict(causal, prompt, candidates=["tea", " tea", ","], context="Go.", joiner="\n")
    expected = lp.score(causal, ["tea", "tea", ","], context="Go.\nShe drank").texts.logprob
    assert_allclose(found.logprob, expected, atol=1e-4)


def test_an_empty_text_continues_its_context(causal):
    found = lp.predict(causal, ["", "", "Go"], context=["She drank", "", ""], k=1)
    assert found.logprob.isna().tolist() == [False, True, False]
    assert found.logprob[0] == pytest.approx(lp.predict(causal, "She drank", k=1).logprob[0], abs=1e-4)


def test_sentencepiece_puts_no_space_after_a_blank():
    tokenizer = load_pretrained_tokenizer("FacebookAI/xlm-roberta-base", None, False)
    encoded = encode_gaps(Vocabulary(tokenizer), ["It is"], [", he said"])
    assert encoded.ids.tolist() == tokenizer("It is a, he said", add_special_tokens=False).input_ids


@pytest.mark.parametrize("end", [" ", "  ", "\xa0", " ____.", " _"])
def test_a_space_or_a_blank_at_the_end_belongs_to_what_follows(causal, end):
    for options in ({"k": 3}, {"candidates": ["tea", "the sea"]}):
        assert lp.predict(causal, "She drank the" + end, **options).equals(
            lp.predict(causal, "She drank the", **options)
        )
    typed, bare = (lp.generate(causal, "She drank the" + own, max_new_tokens=4).continuations for own in (end, ""))
    assert typed == bare
