"""Runs that a release has stored open whole and are filtered. They go on if they are still read and scored alike."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import tiny
from numpy.testing import assert_allclose

import logprobe as lp

FIXTURES = Path(__file__).parent.parent / "fixtures"


def without_shards(name):
    shutil.copytree(FIXTURES / name, ".", dirs_exist_ok=True)
    stored = pd.read_parquet("out")
    for shard in Path("out").glob("*.parquet"):
        shard.unlink()
    return stored


def test_version_2(scored, cli):
    stored = without_shards("corpus-v2")
    with pytest.warns(lp.LogprobeWarning, match="1 record set aside"):
        pd.testing.assert_frame_equal(scored("in", as_typed=True), stored, rtol=1e-4)
    assert stored.text.tolist() == ["Zoë left at dawn.", "She drank tea.", "The keys are here.", "Nobody waved."]
    assert cli("filter", "out", "-o", "kept").status == 0
    assert Path("kept/a.tsv").read_bytes() == Path("in/a.tsv").read_bytes()


@pytest.mark.parametrize("name", ["corpus-v1", "corpus-v1-misread", "corpus-v2", "corpus-v3"])
def test_every_version_opens_whole_and_is_filtered(name):
    stored = pd.read_parquet(FIXTURES / name / "out")
    assert_allclose(lp.open(FIXTURES / name / "out").texts.logprob, stored.logprob)
    table = lp.filter_corpus(FIXTURES / name / "out", "kept", max_documents=2, removed="removed.csv")
    assert (table.documents.sum(), table.documents.iloc[-1]) == (len(stored), 2)
    assert len(pd.read_csv("removed.csv")) == len(stored) - 2


def test_version_1(scored):
    stored = without_shards("corpus-v1")
    with pytest.raises(lp.LogprobeError, match="as_typed was True"):
        scored(["a.jsonl", "b.csv"], tokens=True)
    with pytest.warns(lp.LogprobeWarning, match="1 record set aside"):
        pd.testing.assert_frame_equal(scored(["a.jsonl", "b.csv"], tokens=True, as_typed=True), stored, rtol=1e-4)


def test_a_run_that_misread_its_input_is_filtered_as_it_was_read_and_does_not_go_on(scored, cli):
    shutil.copytree(FIXTURES / "corpus-v1-misread", ".", dirs_exist_ok=True)
    assert cli("filter", "out", "-o", "kept").status == 0
    assert Path("kept/talk.tsv").read_bytes() == Path("in/talk.tsv").read_bytes()
    Path("out/part-000001.parquet").unlink()
    with pytest.raises(lp.LogprobeError, match=r"xz had 1 records and is now read as 2.*talk\.tsv had") as caught:
        scored("in", as_typed=True)
    assert (caught.value.kind, caught.value.count) == ("another run", 2)
    assert not Path("out/part-000001.parquet").exists()


def test_version_3(scored, cli):
    stored = without_shards("corpus-v3")
    pd.testing.assert_frame_equal(scored("in", column="answer"), stored, rtol=1e-4)
    assert stored.answer.tolist() == ["The ferry", "tea", "Zoë"]
    assert cli("filter", "out", "-o", "kept").status == 0
    assert Path("kept/a.csv").read_bytes() == Path("in/a.csv").read_bytes()


def test_conversations_are_scored_with_their_end(causal, jsonl):
    template = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    model = lp.load(causal.module, tokenizer=tiny.causal_tokenizer(chat_template=template))
    chat = [{"role": "user", "content": "Who left?"}, {"role": "assistant", "content": "The ferry"}]
    jsonl("a.jsonl", [{"messages": chat}])
    for _ in range(2):
        summary = lp.score_corpus(model, "a.jsonl", "new", column="messages")
        assert summary["logprob"] == pytest.approx(lp.score(model, chat, eos=True).summary["logprob"], abs=1e-4)
    assert json.loads(Path("new/__logprobe/manifest.json").read_text())["settings"]["eos"]
