import math
import re

import numpy as np
import oracle
import pandas as pd
import pytest
import tiny
import torch
from numpy.testing import assert_allclose
from tiny import STORY

import logprobe as lp


def expected(model, text, **options):
    return oracle.causal(model.module, model.tokenizer, text, **options)


@pytest.mark.parametrize("n", [15, 16, 17, 32, 33])
@pytest.mark.parametrize("stride", [1, 8, 15])
@pytest.mark.parametrize("bos", [True, False])
def test_windows_score_each_token_once_and_pool_by_count(causal, n, stride, bos):
    text = causal.tokenizer.decode(oracle.ids_of(causal.tokenizer, STORY)[:n])
    scores = lp.score(causal, text, window=16, stride=stride, bos=bos)
    wanted = expected(causal, text, window=16, stride=stride, start=(0,) * bos)
    assert_allclose(oracle.logprobs(scores), wanted, atol=1e-4)
    assert scores.texts.perplexity[0] == pytest.approx(math.exp(-np.nanmean(wanted)), rel=1e-4)
    assert scores.tokens.context_length.max() == min(15, n - 1 + bos)


def test_a_text_past_the_context_length_is_never_cut(causal):
    scores = lp.score(causal, [STORY * 12 + " tea", STORY * 12 + " sea"])
    first, second = oracle.logprobs(scores, 0), oracle.logprobs(scores, 1)
    assert len(first) > 2 * causal.context_length
    assert_allclose(first, expected(causal, STORY * 12 + " tea"), atol=1e-4)
    assert_allclose(first[:-1], second[:-1], atol=1e-5)
    assert first[-1] != pytest.approx(second[-1])


def test_without_a_start_token_one_token_has_no_perplexity(causal):
    texts = lp.score(causal, ["The", "The ferry left"], bos=False).texts
    assert texts.loc[0, ["logprob", "perplexity", "word_perplexity", "bits_per_byte"]].isna().all()
    assert texts.n_scored.tolist() == [0, 2]
    assert texts.bits_per_byte[1] == pytest.approx(-texts.logprob[1] / math.log(2) / len(" ferry left"))
    assert texts.word_perplexity[1] == pytest.approx(math.exp(-texts.logprob[1] / 2))


@pytest.mark.parametrize(
    ("options", "start", "source"),
    [
        ({"adds_bos": True}, (0,), "bos"),
        ({"bos_token": None}, (2,), "eos"),
        ({"bos_token": None, "eos_token": None}, (), None),
    ],
)
def test_exactly_one_start_token_in_every_window(causal, options, start, source):
    model = lp.load(causal.module, tokenizer=tiny.causal_tokenizer(**options))
    scores = lp.score(model, STORY, window=16)
    assert_allclose(oracle.logprobs(scores), expected(model, STORY, window=16, stride=8, start=start), atol=1e-4)
    assert scores.settings["start_token_source"] == source


def test_the_end_of_a_text_is_a_row_of_no_width(causal):
    scores = lp.score(causal, ["The keys ", "", "Go"], eos=True)
    ids = [*oracle.ids_of(causal.tokenizer, "The keys "), 2]
    last = scores.tokens[scores.tokens.text_id == 0].iloc[-1]
    assert (last.token, last.token_id, last.start, last.end) == ("", 2, 9, 9)
    assert last.logprob == pytest.approx(oracle.predictions(causal.module, ids)[-1][2].item(), abs=1e-4)
    assert scores.texts.logprob.isna().tolist() == [False, True, False]
    assert scores.words.logprob.sum() == pytest.approx(scores.summary["logprob"])


def test_temperature_entropy_rank_and_top_k(causal):
    scores = lp.score(causal, STORY, temperature=0.7, entropy=True, rank=True, top_k=3, window=20, bos=False)
    ids = oracle.ids_of(causal.tokenizer, STORY)
    whole = torch.stack(oracle.predictions(causal.module, ids, (), 20, 10, temperature=0.7)[1:])
    own = whole[np.arange(len(whole)), ids[1:]]
    ranks = 1 + (whole > own[:, None]).sum(1)
    first, tokens = scores.tokens.iloc[0], scores.tokens.iloc[1:]

    assert first[["logprob", "entropy_bits", "rank", "top_tokens", "top_logprobs"]].isna().all()
    assert_allclose(tokens.logprob, own, atol=1e-4)
    assert_allclose(tokens.entropy_bits, -(whole.exp() * whole).sum(1) / math.log(2), atol=1e-4)
    assert tokens["rank"].tolist() == ranks.tolist()
    assert_allclose(np.stack(tokens.top_logprobs), whole.topk(3).values, atol=1e-4)
    for labels, best in zip(tokens.top_tokens, whole.argmax(1).tolist(), strict=True):
        decoded = causal.tokenizer.decode([best]) if best < len(causal.tokenizer) else f"<unused {best}>"
        assert re.sub("<0x..>", "\ufffd", labels[0]) == decoded


@pytest.mark.parametrize("word", ["tea", "寿司"])  # the space before the second is a token by itself
@pytest.mark.parametrize(("context", "space"), [("She drank ", ""), ("She drank", " "), ("She drank", "")])
def test_the_space_at_a_join_may_sit_anywhere(causal, context, space, word):
    scores = lp.score(causal, space + word, context=context)
    assert scores.texts.logprob[0] == pytest.approx(lp.score(causal, f"She drank {word}").words.logprob[2], abs=1e-4)
    assert scores.words.word.tolist() == [word]
    assert not scores.tokens.straddles.any()


def test_a_line_break_that_ends_a_context_is_not_scored(causal):
    assert lp.score(causal, "The", context="Title\n").tokens.token.tolist() == ["The"]


def test_a_token_shared_with_the_context_is_scored_and_flagged(causal):
    tokens = lp.score(causal, "ball", context="The foot", joiner="").tokens
    assert tokens[["token", "start", "end", "straddles"]].to_numpy().tolist() == [["ball", 0, 4, True]]
    assert tokens.logprob[0] == pytest.approx(expected(causal, "The football")[-1], abs=1e-4)


def test_a_context_for_each_text_through_windows(causal):
    with pytest.warns(lp.LogprobeWarning, match="context is cut for 1 text"):
        scores = lp.score(causal, ["tea", ", she said", "Go", ""], context=[STORY, "No", None, "Lost"], window=16)
    for i, joined in enumerate([f"{STORY} tea", "No, she said", "Go"]):
        found = oracle.logprobs(scores, i)
        last = oracle.ids_of(causal.tokenizer, joined)[-15:]
        rows = oracle.predictions(causal.module, last)
        assert_allclose(
            found, [row[token].item() for row, token in zip(rows, last, strict=True)][-len(found) :], atol=1e-4
        )
    assert scores.texts.n_bytes.tolist() == [3, 10, 2, 0]
    assert pd.isna(scores.texts.logprob[3])


@pytest.mark.parametrize("text", ["The keys are", " The keys are", "The keys\nare"])
@pytest.mark.parametrize("window", [3, 64])
def test_word_boundary_correction(causal, text, window):
    tokenizer = causal.tokenizer
    ids = oracle.ids_of(tokenizer, text)
    whole = oracle.predictions(causal.module, [*ids, 2], window=window, stride=window // 2)
    spaced = {i for token, i in tokenizer.get_vocab().items() if token.startswith("Ġ")}
    opening, continuing = sorted(spaced | {2}), sorted(set(range(tiny.VOCABULARY)) - spaced)

    def boundary(at):
        return whole[at][opening].logsumexp(0).item() if at == len(ids) or ids[at] in spaced else 0.0

    scores = lp.score(causal, text, word_boundary=True, window=window)
    edges = np.cumsum([0, *scores.words.n_tokens])
    before = [boundary(0) or whole[0][continuing].logsumexp(0).item(), *map(boundary, edges[1:-1])]
    wanted = scores.words.logprob + list(map(boundary, edges[1:])) - before
    assert_allclose(scores.words.logprob_corrected, wanted, atol=1e-4)
    assert_allclose(oracle.logprobs(scores), expected(causal, text, window=window, stride=window // 2), atol=1e-4)


def test_the_end_token_takes_the_place_of_the_last_boundary(causal):
    words = lp.score(causal, "The keys are", word_boundary=True, eos=True).words
    shorter = lp.score(causal, "The keys", word_boundary=True).words
    assert (words.logprob_corrected - words.logprob).sum() == pytest.approx(
        lp.score(causal, "The", word_boundary=True, eos=True).words.eval("logprob_corrected - logprob")[0], abs=1e-4
    )
    assert_allclose(words.logprob_corrected[:2], shorter.logprob_corrected, atol=1e-4)


@pytest.mark.parametrize("texts", [[], [""], ["", " \n ", None, math.nan]])
def test_nothing_to_score(causal, masked, texts):
    for scores in (
        lp.score(causal, texts, entropy=True, rank=True, top_k=2, word_boundary=True, eos=True),
        lp.score(masked, texts, top_k=2),
        lp.score(masked, texts, mask_probability=0.5),
        lp.score(masked, texts, method="random"),
    ):
        assert (len(scores.tokens), len(scores.words), len(scores.texts)) == (0, 0, len(texts))
        assert scores.texts.perplexity.isna().all()
        assert scores.summary["perplexity"] is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 257}, "from 2 to 256.*takes at most 256"),
        ({"window": 1}, "window must be"),
        ({"window": 16.5}, "whole number"),
        ({"window": 16, "stride": 16}, "stride must be.*1 to 15"),
        ({"stride": 0}, "stride must be"),
        ({"temperature": 0}, "temperature"),
        ({"temperature": math.nan}, "temperature"),
        ({"top_k": -1}, "top_k"),
        ({"method": "original"}, "for masked models"),
        ({"mask_probability": 0.5}, "for masked models"),
        ({"context": ["a", "b"]}, "1 texts but 2 contexts"),
        ({"texts": ["a", 5]}, r"texts\[1\]"),
        ({"texts": b"bytes"}, "list of strings"),
        ({"texts": ["fine", "a\ud800"]}, "Text 1 holds a lone surrogate"),
        ({"context": "a\ud800"}, "lone surrogate"),
    ],
)
def test_bad_options_name_the_cause(causal, options, message):
    with pytest.raises(lp.LogprobeError, match=message):
        lp.score(causal, **{"texts": "The keys"} | options)
