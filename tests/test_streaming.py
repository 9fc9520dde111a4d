import itertools

import datasets
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import sentences

import logprobe as lp
from logprobe.core.errors import Place

TEXTS = sentences(60, 6)


def test_an_endless_stream_is_scored_as_it_comes(causal):
    taken = []
    endless = (taken.append(text) or text for text in itertools.cycle(TEXTS))
    parts = list(itertools.islice(lp.stream(causal, endless, batch_size=20, measures="min_k", context="So"), 3))
    assert len(taken) == 60
    whole = lp.score(causal, TEXTS, measures="min_k", context="So")
    for name in ("texts", "words", "tokens"):
        streamed = pd.concat([getattr(part, name) for part in parts], ignore_index=True)
        pd.testing.assert_frame_equal(streamed, getattr(whole, name), rtol=1e-4)
    assert len(next(lp.stream(causal, itertools.repeat(""))).texts) == 1000


def test_a_streaming_data_set_keeps_its_columns(causal):
    rows = datasets.Dataset.from_dict({"id": range(30), "q": TEXTS[:30], "a": TEXTS[30:]}).to_iterable_dataset()
    table = pd.concat(part.rows for part in lp.stream(causal, rows, column="a", context_column="q", batch_size=7))
    assert list(table.id) == list(table.text_id) == list(range(30))
    assert_allclose(table.logprob, lp.score(causal, TEXTS[30:], context=TEXTS[:30]).texts.logprob, rtol=1e-4)


def test_messages_count_from_the_start_and_come_once(causal):
    with pytest.warns(lp.LogprobeWarning) as notes:
        list(lp.stream(causal, ["a", "b", "c", "<s>", "<s>", "</s>"], batch_size=2))
    assert [(note.message.place, note.message.count) for note in notes] == [(Place("text", 3), 1)]
    with pytest.raises(lp.LogprobeError, match=r"texts\[3\]"):
        list(lp.stream(causal, ["a", "b", "c", 1.5], batch_size=2))
    with pytest.raises(lp.LogprobeError, match="iterable"):
        lp.stream(causal, "file.txt")
    with pytest.raises(TypeError, match="windw"):
        lp.stream(causal, TEXTS, windw=3)


def test_a_column_that_looks_like_a_place_keeps_its_name(causal):
    rows = [{"row 1": "a"}, {"row 1": "b"}, {"other": "c"}]
    with pytest.raises(lp.LogprobeError, match="'row 1'"):
        list(lp.stream(causal, rows, column="row 1", batch_size=2))
