"""The words that a masked model hides."""

from itertools import groupby

import oracle
import pandas as pd
import pytest
import tiny
from numpy.testing import assert_allclose

import logprobe as lp
from logprobe.engine.protocol import backend_of
from logprobe.inputs.documents import make_documents
from logprobe.results.settings import ScoringOptions
from logprobe.scoring.job import tokenize


@pytest.fixture(scope="module")
def xlmr():
    module = tiny.module("bert", masked=True, vocab_size=250_002, hidden_size=8)
    return lp.load(module, tokenizer="FacebookAI/xlm-roberta-base")


def hidden_together(model, texts, context=None, joiner=None):
    job = tokenize(backend_of(model), make_documents(texts, context, joiner), ScoringOptions())
    encoded = job.encoded
    words = [list(tokens) for _, tokens in groupby(range(len(encoded.ids)), encoded.word.__getitem__)]
    text = job.documents.texts[0]
    return [text[encoded.start[word[0]] : encoded.end[word[-1]]].strip() for word in words if encoded.own[word].all()]


@pytest.mark.parametrize("text", ["我们明天早上去公园散步", "私は毎朝コーヒーを飲みます", "ฉันชอบกินข้าวผัดมาก"])
def test_a_sentence_without_spaces_is_cut_as_the_table_cuts_it(xlmr, text):
    tokens = lp.score(xlmr, text).tokens
    words = tokens.groupby("word_index").agg({"start": "min", "end": "max"})
    assert len(words) > 2
    assert hidden_together(xlmr, text) == [text[start:end] for start, end in words.to_numpy()]


def test_rows_and_a_context_cut_too(masked):
    assert hidden_together(masked, "lighthouse") == ["lighthouse"]
    assert hidden_together(masked, "house", context="light", joiner="") == ["house"]
    rows = lp.read(pd.DataFrame({"item": 1, "word": ["light", "house"]}), column="word", group="item")
    assert hidden_together(masked, rows, joiner="") == ["light", "house"]


@pytest.mark.parametrize("run", ["ACGTTGCAAGGCTTAC", "acgt" * 20, "MKTAYIAKQRQISFVKSHFSRQLEERLG", "xq" * 25])
def test_a_run_that_is_no_word_is_masked_a_token_at_a_time(masked, run):
    scores = lp.score(masked, [run, "the lighthouse"])
    assert_allclose(oracle.logprobs(scores), oracle.masked(masked.module, masked.tokenizer, run, "original"), atol=2e-4)
    assert scores.settings["n_long_runs"] == 1


def test_a_long_word_is_a_word(masked):
    text = "pneumonoultramicroscopicsilicovolcanoconiosis INTERNATIONALIZATION"
    assert hidden_together(masked, text) == text.split()
