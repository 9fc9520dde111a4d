"""`filter` on two finished runs."""

import json

import pandas as pd
import pytest
import tiny
from samples import sentences

import logprobe as lp

TEXTS = sentences(40, 8)


@pytest.fixture(scope="module")
def runs(causal, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    lines = [json.dumps({"text": text}) for text in TEXTS]
    (folder / "in.jsonl").write_text("\n".join([*lines[:7], '{"body": "is set aside"}', *lines[7:]]) + "\n")
    other = lp.load(tiny.module("llama"), tokenizer=tiny.causal_tokenizer())
    with pytest.warns(lp.LogprobeWarning):  # noqa: PT031
        lp.score_corpus(causal, folder / "in.jsonl", folder / "first", shard_bytes=900)
        lp.score_corpus(other, folder / "in.jsonl", folder / "later", shard_bytes=500)
        lp.score_corpus(other, folder / "in.jsonl", folder / "prompted", context="So")
    first, later = (lp.score(each, TEXTS).texts.bits_per_byte for each in (causal, other))
    return folder, (later - first).set_axis(TEXTS)


def test_documents_are_ranked_by_the_difference(runs, typed, tmp_path):
    folder, delta = runs
    outputs = ["-o", "kept", "--removed", "removed.csv", "--report", "report.html"]
    ran = typed(["filter", folder / "first", folder / "later", "--max-documents", 10, *outputs])
    assert ran.status == 0, ran.err
    assert set(pd.read_json("kept/in.jsonl", lines=True).text) == set(delta.nsmallest(10).index)
    removed = pd.read_csv("removed.csv")
    assert list(removed.delta_bits_per_byte) == pytest.approx(list(delta[removed.text]), abs=1e-5)
    assert "less that under" in (tmp_path / "report.html").read_text()
    table = lp.filter_corpus([folder / "first", folder / "later"], max_value=delta.median())
    assert list(table.documents[-2:]) == [20, 20]


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["first", "prompted"], {}, "differ in context"),
        (["first", "first"], {}, "the same run"),
        (["first", "later", "prompted"], {}, "or two"),
        (["first", "later"], {"measure": "perplexity", "max_value": 9}, "The second run is for"),
    ],
)
def test_runs_that_cannot_be_subtracted_are_refused(names, options, message, runs):
    with pytest.raises(lp.LogprobeError, match=message):
        lp.filter_corpus([runs[0] / name for name in names], **options)


def test_no_output_lies_in_either_run(runs):
    folder, _ = runs
    with pytest.raises(lp.LogprobeError, match="would no longer open"):
        lp.filter_corpus([folder / "first", folder / "later"], folder / "later/kept")
