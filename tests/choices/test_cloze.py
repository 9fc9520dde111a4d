"""Whole words, each item's own candidates, and cloze norms."""

import io
import itertools
import re

import numpy as np
import oracle
import pandas as pd
import pytest
import tiny
import torch
from numpy.testing import assert_allclose
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import logprobe as lp
from logprobe.engine.protocol import Backend
from logprobe.inputs.tokens.vocabulary import Vocabulary

ITEMS = pd.DataFrame({"frame": ["She drank", "The old"], "expected": ["tea", "man"], "odd": ["dog ", None]})
NORMS = (
    "Question\tAnswer_1\tAnswer_2\tAnswer_3\tPercent_of_Responses_1\tPercent_of_Responses_2\tPercent_of_Responses_3\n"
    "She drank __________.\ttea\tNo Response\ttea \t0.7\t0.2\t0.1\n"
    "The old __________.\tman\tsea dog\t\t0.6\t0.4\t\n"
)


def few_letters(pieces):
    """So few tokens that every word of up to six letters can be tried."""
    space = "Ġ" if pieces is pre_tokenizers.ByteLevel else "▁"
    merges = [(space, "a"), ("a", "b"), (f"{space}a", "a"), ("'", "b")]
    tokens = ["<s>", "</s>", space, "a", "b", "'", ".", *map("".join, merges)]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    if pieces is pre_tokenizers.ByteLevel:
        backend.pre_tokenizer = pieces(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    else:
        backend.pre_tokenizer = pieces()
        backend.decoder = decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    enders = tokenizer.convert_tokens_to_ids(["<s>", "</s>", ".", space, f"{space}a", f"{space}aa"])
    return lp.load(tiny.module("gpt2", vocab_size=len(tokens)), tokenizer=tokenizer), enders


def by_brute_force(model, enders, lead):
    spellings = ("".join(letters) for n in range(1, 7) for letters in itertools.product("ab'", repeat=n))
    n_lead = len(model.tokenizer(lead.strip()).input_ids)
    found = {}
    for word in (each for each in spellings if re.fullmatch("[ab]+('[ab]+)*", each)):
        ids = [0, *model.tokenizer(lead + word).input_ids]
        logprobs = oracle.logits_of(model.module, torch.tensor(ids)).log_softmax(-1)
        own = sum(logprobs[i, ids[i + 1]] for i in range(n_lead, len(ids) - 1))
        found[word] = (own + logprobs[-1, enders].logsumexp(0)).item()
    return pd.Series(found).sort_values(ascending=False)


@pytest.mark.parametrize("pieces", [pre_tokenizers.ByteLevel, pre_tokenizers.Metaspace])
@pytest.mark.parametrize("lead", ["ab b ", ""])
def test_the_search_finds_what_trying_every_word_does(pieces, lead):
    model, enders = few_letters(pieces)
    expected = by_brute_force(model, enders, lead)[:12]
    found = lp.predict(model, lead.strip(), unit="word", k=12)
    assert found.word.tolist() == expected.index.tolist()
    assert found.n_tokens.max() > 1
    assert_allclose(found.logprob, expected, atol=1e-4)
    weighed = lp.predict(model, lead.strip(), unit="word", candidates=found.word)
    assert_allclose(weighed.logprob, expected, atol=1e-4)


def test_the_search_looks_past_the_first_tokens_that_it_reads(causal):
    """Few of a random model's likeliest tokens begin a word."""
    words = sorted({word.strip(".,") for word in tiny.STORY.split()})
    found = lp.predict(causal, ["She drank ___.", "", "The old"], unit="word", k=5, temperature=0.7)
    assert found.text_id.tolist() == [0] * 5 + [1] + [2] * 5
    for text, own in zip(["She drank", "The old"], (found[:5], found[6:]), strict=True):
        weighed = lp.predict(causal, text, unit="word", candidates=[*own.word, *words], temperature=0.7)
        assert_allclose(weighed.logprob[:5], own.logprob, atol=1e-4)
        assert weighed[~weighed.word.isin(own.word)].logprob.max() < own.logprob.min()


def test_a_search_that_is_cut_short_says_so(causal, monkeypatch):
    monkeypatch.setattr("logprobe.analyses.choices.words._MOST_READS", -48)
    with pytest.warns(lp.LogprobeWarning, match="cut short") as notes:
        lp.predict(causal, "She drank", unit="word", k=1)
    assert (notes[0].message.kind, notes[0].message.count) == ("search cut short", 1)


def test_a_real_model_gives_words_and_not_their_beginnings(distilgpt2):
    texts = ["Barack Obama and Vladimir", "I'm sorry, but I really", "He moved to the Czech"]
    found = lp.predict(distilgpt2, texts, unit="word", k=5)
    assert found.word[0] == "Putin"
    assert "don't" in found.word.tolist()
    assert "don" not in found.word.tolist()
    assert found.word[10] == "Republic"


def test_where_words_cannot_be_searched(causal, masked):
    class TargetOnly(Backend):
        run = identity = None

    blind = lp.Model(TargetOnly(name="blind", vocabulary=Vocabulary(causal.tokenizer), n_logits=1200))
    for model, text, more, message in [
        (masked, "the ___ left", {}, "causal model"),
        (causal, "foot___", {}, "touches a word"),
        (causal, "他喝了", {}, "without spaces"),
        (blind, "She drank", {}, "unit=word needs the whole distribution, and blind gives only"),
        (blind, "She drank", {"candidates": ["tea"]}, "unit=word needs the whole distribution"),
    ]:
        with pytest.raises(lp.LogprobeError, match=message):
            lp.predict(model, text, unit="word", **more)


def test_candidates_may_differ_by_item(causal):
    expected = lp.score(causal, ["tea", "dog", "man"], context=["She drank", "She drank", "The old"]).texts.logprob
    lists = [["tea", "dog"], ["man"]]
    by_columns = lp.predict(causal, lp.read(ITEMS, column="frame"), candidate_column=["expected", "odd"])
    in_cells = lp.predict(causal, lp.read(ITEMS.assign(own=lists), column="frame"), candidate_column="own")
    for found in (lp.predict(causal, ITEMS.frame, candidates=lists), by_columns, in_cells):
        assert (found.text_id.tolist(), found.token.tolist()) == ([0, 0, 1], ["tea", "dog", "man"])
        assert_allclose(found.logprob, expected, atol=1e-4)
    assert by_columns["column"].tolist() == ["expected", "odd", "expected"]
    assert lp.predict(causal, ITEMS.frame, candidates=[[], ["man"]]).logprob.isna().tolist() == [True, False]
    assert lp.predict(causal, ["", ""], candidates=["man"], unit="word").logprob.isna().all()
    with pytest.raises(lp.LogprobeError, match="2 texts but 1 list"):
        lp.predict(causal, ITEMS.frame, candidates=lists[:1])


def test_candidates_that_are_names_of_columns_are_refused(cli):
    ITEMS.to_csv("items.csv", index=False)
    ran = cli("predict", "items.csv", "-c", "frame", "--candidates", "expected,odd")
    assert "'expected', 'odd' are also names" in ran.err
    assert ran.status == 2
    assert "--candidate-column" in ran.err


@pytest.mark.parametrize(
    "saved_as", [str, lambda text: text.replace("0.", "0,"), lambda t: re.sub(r"0\.(.)", r"\g<1>0%", t)]
)
def test_published_norms_go_in_as_they_are(cli, causal, saved_as):
    ran = cli("predict", "-", "-c", "Question", "--norms", "--unit", "word", stdin=saved_as(NORMS).encode())
    found = pd.read_csv(io.StringIO(ran.out), sep="\t")
    assert list(found) == ["Question", "text_id", "rank", "word", "share", "n_tokens", "logprob", "probability"]
    assert found.word.tolist() == ["tea", "man", "sea dog"]
    assert_allclose(found.share, [0.8, 0.6, 0.4])
    expected = lp.predict(causal, ["She drank", "The old"], unit="word", candidates=[["tea"], ["man", "sea dog"]])
    assert_allclose(found.logprob, expected.logprob, atol=1e-4)
    assert "'No Response' are no words" in ran.err
    assert f"Pearson {np.corrcoef(found.share, found.probability)[0, 1]:.3f}" in ran.err


def test_a_table_that_is_no_norms(causal):
    with pytest.raises(lp.LogprobeError, match="no pairs of columns"):
        lp.predict(causal, lp.read(ITEMS, column="frame"), norms=True)


def test_the_sentences_are_found_among_answers_of_several_words():
    answers = {f"Answer_{n}": ["cup of tea"] for n in range(1, 13)}
    assert list(lp.read(pd.DataFrame({"Question": ["She drank a ____."]} | answers))) == ["She drank a ____."]
