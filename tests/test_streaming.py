import itertools
import json
from pathlib import Path

import datasets
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import sentences

import logprobe as lp
from logprobe.cli import in_parts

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
    assert ["in text 3)" in str(note.message) for note in notes] == [True]
    with pytest.raises(lp.LogprobeError, match=r"texts\[3\]"):
        list(lp.stream(causal, ["a", "b", "c", 1.5], batch_size=2))
    with pytest.raises(lp.LogprobeError, match="iterable"):
        lp.stream(causal, "file.txt")
    with pytest.raises(TypeError, match="windw"):
        lp.stream(causal, TEXTS, windw=3)


@pytest.mark.parametrize(
    ("inputs", "output"),
    [
        (["a.jsonl", "--rank", "--context-column", "q", "--context-gain"], "out.csv"),
        (["a.jsonl"], "out.parquet"),
        (["a.csv", "b.csv", "-c", "text"], "out.jsonl"),
        (["a.txt", "--split", "line", "--by", "word"], "out.tsv"),
    ],
)
def test_a_large_file_is_written_in_parts_as_it_would_be_whole(cli, monkeypatch, inputs, output):
    records = [
        {"id": i if i < 40 else f"x{i}", "q": "So", "text": text, "n": i / 2 if i > 30 else i}
        for i, text in enumerate(TEXTS)
    ]
    records[50]["late"] = [1, 2]
    Path("a.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    pd.DataFrame({"id": range(60), "text": TEXTS}).to_csv("a.csv", index=False)
    pd.DataFrame({"Text": TEXTS, "more": "x"}).to_csv("b.csv", index=False)
    Path("a.txt").write_text("\n".join(TEXTS))
    if "a.jsonl" in inputs:
        inputs = [*inputs, "-c", "text"]
    whole = cli("score", *inputs, "-o", f"whole-{output}")
    sizes = []
    score = in_parts.Parts.score
    monkeypatch.setattr(in_parts.Parts, "score", lambda self, texts: sizes.append(len(texts)) or score(self, texts))
    monkeypatch.setattr(in_parts, "PART_BYTES", 400)
    parts = cli("score", *inputs, "-o", output)
    assert parts.status == 0, parts.err
    assert 0 < max(sizes) < 30

    read = {".parquet": pd.read_parquet, ".jsonl": lambda path: pd.read_json(path, lines=True)}.get(
        Path(output).suffix, lambda path: pd.read_csv(path, sep=None, engine="python")
    )
    pd.testing.assert_frame_equal(read(output), read(f"whole-{output}"), rtol=1e-4, atol=1e-4, check_dtype=False)
    assert parts.err.splitlines()[:-1] == whole.err.splitlines()[:-1]


def test_a_late_fault_shows_before_the_work(cli, monkeypatch):
    monkeypatch.setattr(in_parts, "PART_BYTES", 400)
    monkeypatch.setattr(in_parts, "Parts", None)
    Path("a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS) + "{broken\n")
    assert "line 61" in cli("score", "a.jsonl", "-o", "out.csv").err


def test_a_second_model_is_refused(cli, causal_folder, masked_folder):
    ran = cli("score", "-m", causal_folder, f"--model={masked_folder}", "-t", "tea")
    assert "logprobe compare" in ran.err
    assert ran.status == 2
    assert "given twice" not in cli("compare", "-m", causal_folder, "-t", "tea").err
