"""Prompts and completions, rendered text, token ids, and windows that are laid from the end."""

import json

import numpy as np
import oracle
import pandas as pd
import pytest
import tiny
import torch
from numpy.testing import assert_allclose
from tiny import STORY

import logprobe as lp

ROW = {"prompt": "def add(a, b):\n", "completion": "    return a + b\n"}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_prompt_and_its_completion_keep_their_whitespace(causal, tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    path.write_text(json.dumps(ROW)) if suffix == "jsonl" else pd.DataFrame([ROW]).to_parquet(path)
    expected = lp.score(causal, ROW["completion"], context=ROW["prompt"]).tokens
    for texts in (lp.read(path), lp.read(path, column="completion", context_column="prompt")):
        pd.testing.assert_frame_equal(lp.score(causal, texts).tokens, expected)


def test_a_short_completion_is_still_the_text():
    assert list(lp.read([{"prompt": "Two and two?", "completion": "4"}])) == ["4"]


def test_padding_is_left_out_or_refused(causal, tmp_path):
    ids = [70, 71, 72]
    expected = lp.score(causal, [ids]).tokens
    row = {"input_ids": [2, 2, *ids, 2, 2], "attention_mask": [0, 0, 1, 1, 1, 0, 0]}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    (tmp_path / "b.jsonl").write_text(json.dumps(ids))
    padded = lp.load(causal.module, tokenizer=tiny.causal_tokenizer(pad_token="<pad>"))
    for model, given in [
        (causal, row),
        (causal, lp.read(tmp_path / "a.jsonl")),
        (causal, lp.read(tmp_path / "b.jsonl")),
    ]:
        pd.testing.assert_frame_equal(lp.score(model, given).tokens, expected)
    pd.testing.assert_frame_equal(lp.score(padded, [1, *ids, 1]).tokens, expected)
    with pytest.raises(lp.LogprobeError, match="attention_mask"):
        lp.score(causal, row["input_ids"])
    assert len(lp.score(causal, row["input_ids"], as_typed=True).tokens) == 7


def test_ids_that_are_cut_inside_a_character_count_their_own_bytes(causal):
    text = "a猫🦊é\ufffd"
    ids = causal.tokenizer(text).input_ids
    for cut in range(1, len(ids)):
        texts = lp.score(causal, [ids[:cut], ids[cut:]]).texts
        assert texts.n_bytes.tolist() == [cut, len(text.encode()) - cut]
        assert_allclose(texts.bits_per_byte * texts.n_bytes * np.log(2), -texts.logprob)


def test_the_cells_of_a_csv_file_are_trimmed(causal, tmp_path):
    pd.DataFrame([ROW]).to_csv(tmp_path / "a.csv", index=False)
    found = lp.score(causal, lp.read(tmp_path / "a.csv", column="completion", context_column="prompt"))
    assert found.tokens.equals(lp.score(causal, "return a + b", context="def add(a, b):").tokens)


def test_rendered_text_brings_a_note_and_markers_reads_it(causal, tmp_path):
    text = "<s>The keys</s> are"
    (tmp_path / "a.txt").write_text(text)
    for verb in (lp.score, lp.predict, lp.generate):
        with pytest.warns(lp.LogprobeWarning, match="markers=True"):
            verb(causal, text)
    with pytest.warns(lp.LogprobeWarning, match="1 document.*markers=True"):
        lp.score_corpus(causal, tmp_path / "a.txt", tmp_path / "plain")

    start, *ids = causal.tokenizer(text).input_ids
    assert lp.score(causal, text, markers=True, bos=False).tokens.token_id.tolist() == [start, *ids]
    expected = [row[token].item() for row, token in zip(oracle.predictions(causal.module, ids), ids, strict=True)]
    for given in (text, text.removeprefix("<s>")):  # the start token is not put before itself
        scores = lp.score(causal, given, markers=True)
        assert_allclose(scores.tokens.logprob, expected, atol=1e-4)
        assert scores.summary["n_unknown"] == 0
    corpus = lp.score_corpus(causal, tmp_path / "a.txt", tmp_path / "out", markers=True)
    assert corpus["logprob"] == pytest.approx(sum(expected), abs=1e-3)
    best = oracle.logits_of(causal.module, [start, *ids])[-1].argmax().item()
    assert lp.predict(causal, text, markers=True, k=1).token_id[0] == best


@pytest.mark.parametrize(
    "form", [list, np.array, torch.tensor, lambda ids: [ids], lambda ids: torch.tensor([[0, *ids]])]
)
def test_token_ids(causal, form):
    text = "The café 寿 left\n"
    scores = lp.score(causal, form(oracle.ids_of(causal.tokenizer, text)))
    expected = lp.score(causal, text)
    for name in ("tokens", "words", "texts"):
        pd.testing.assert_frame_equal(getattr(scores, name), getattr(expected, name))


def test_ids_that_the_tokenizer_would_not_choose_a_context_and_a_column(causal, masked):
    ids = causal.tokenizer.convert_tokens_to_ids(list("The"))
    expected = [row[token].item() for row, token in zip(oracle.predictions(causal.module, ids), ids, strict=True)]
    assert_allclose(lp.score(causal, lp.read([{"input_ids": ids, "id": 7}])).tokens.logprob, expected, atol=1e-4)
    assert_allclose(lp.score(causal, ids[1:], context=ids[:1]).tokens.logprob, expected[1:], atol=1e-4)
    framed = masked.tokenizer("the lighthouse, she").input_ids
    assert_allclose(lp.score(masked, framed).tokens.logprob, lp.score(masked, "the lighthouse, she").tokens.logprob)
    for wrong, message in (([5, 10**6], "beyond the tokenizer"), ([5, -100], "whole numbers from 0")):
        with pytest.raises(lp.LogprobeError, match=message):
            lp.score(causal, wrong)


@pytest.mark.parametrize("bos", [True, False])
@pytest.mark.parametrize("answer", ["the sea", STORY])
def test_windows_from_the_end(causal, bos, answer):
    with pytest.warns(lp.LogprobeWarning, match="context is cut for 1 text .the first is text 1"):
        scores = lp.score(causal, ["tea", answer], context=["She", STORY], window=20, stride=7, bos=bos, align="end")
    ids = oracle.ids_of(causal.tokenizer, f"{STORY} {answer}")
    found = oracle.logprobs(scores, 1)
    expected = []
    for i in range(len(ids) - len(found), len(ids)):
        stop = min(stop for stop in range(len(ids), 0, -7) if stop > i)
        row = [0] * bos + ids[stop - 20 + bos : i]
        expected.append(oracle.logits_of(causal.module, row)[-1].log_softmax(-1)[ids[i]].item())
    assert_allclose(found, expected, atol=1e-4)
    assert scores.tokens.context_length.iloc[-1] == 19


@pytest.mark.filterwarnings("ignore:The context is cut")
@pytest.mark.parametrize(
    ("positions", "n_context", "n_answer"), [(256, 300, 5), (256, 250, 20), (256, 400, 300), (8192, 4200, 5)]
)
def test_an_answer_sees_all_of_its_context_that_fits(positions, n_context, n_answer):
    model = lp.load(tiny.module("llama", max_position_embeddings=positions), tokenizer=tiny.causal_tokenizer())
    ids = [5 + i % 200 for i in range(n_context + n_answer)]
    tokens = lp.score(model, [ids[n_context:]], context=[ids[:n_context]]).tokens
    room = positions - min(n_answer, positions // 2)
    assert tokens.context_length[0] >= (n_context + 1 if n_context + 1 < positions else room)
    assert tokens.context_length.min() >= min(n_context, room)
    for i in (0, n_answer // 2, n_answer - 1):
        stop = n_context + i
        row = [0, *ids[stop + 1 - tokens.context_length[i] : stop]]
        expected = oracle.logits_of(model.module, row)[-1].log_softmax(-1)[ids[stop]].item()
        assert tokens.logprob[i] == pytest.approx(expected, abs=1e-3)


def test_a_cut_context_brings_a_note_and_a_long_text_alone_does_not(causal, masked):
    with pytest.warns(lp.LogprobeWarning, match="loses its start"):
        lp.score(causal, "the sea", context=STORY, window=20)
    assert lp.score(causal, STORY, window=20).settings["align"] == "start"
    with pytest.raises(lp.LogprobeError, match="align is for causal"):
        lp.score(masked, "the sea", align="end")


def test_a_python_tokenizer_reads_markers():
    import transformers

    tokenizer = transformers.ByT5Tokenizer()
    model = lp.load(tiny.module("gpt2"), tokenizer=tokenizer)
    found = lp.score(model, "a </s> b", markers=True, bos=False).tokens.token_id.tolist()
    assert found == tokenizer("a </s> b", add_special_tokens=False).input_ids
