"""Runs that a release has stored go on."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import tiny
from numpy.testing import assert_allclose

import logprobe as lp
from logprobe.io.writing.export import write_file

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
        pd.testing.assert_frame_equal(scored("in"), stored, rtol=1e-4)
    assert stored.text.tolist() == ["Zoë left at dawn.", "She drank tea.", "The keys are here.", "Nobody waved."]
    assert cli("filter", "out", "-o", "kept").status == 0
    assert Path("kept/a.tsv").read_bytes() == Path("in/a.tsv").read_bytes()


def test_version_2_goes_on_without_the_files_that_it_passed_over(scored):
    shutil.copytree(FIXTURES / "corpus-v2", ".", dirs_exist_ok=True)
    Path("out/part-000001.parquet").unlink()
    Path("in/story.txt").write_text("Go")
    Path("in/proteins.fasta").write_text(">P1\nMKTAYIAKQR\n")
    with pytest.warns(lp.LogprobeWarning) as caught:
        assert len(scored("in")) == 4
    assert sum("stays out" in str(each.message) for each in caught) == 2


def test_version_1_keeps_its_inputs_and_its_reading_and_says_what_that_loses(scored, cli, jsonl):
    stored = without_shards("corpus-v1-misread")
    write_file(pd.DataFrame({"text": ["Go"]}), Path("in/sheet.xlsx"))
    jsonl("elsewhere/a.jsonl", [{"text": "Go"}])
    Path("in/linked").symlink_to("../elsewhere")
    with pytest.warns(lp.LogprobeWarning) as caught:
        table = scored("in", encoding="utf-8")
    assert table.text.tolist() == stored.text.tolist()
    assert_allclose(table.logprob, stored.logprob, rtol=1e-4)
    notes = " ".join(str(each.message) for each in caught)
    for part in ("sheet.xlsx was not", "linked/a.jsonl was not", "talk.tsv has 4 records", "xz has 2 records"):
        assert part in notes
    assert cli("filter", "out", "-o", "kept").status == 0
    assert Path("kept/talk.tsv").read_bytes() == Path("in/talk.tsv").read_bytes()

    jsonl("in/new.jsonl", [{"text": "Go"}])
    with pytest.raises(lp.LogprobeError, match="new input"), pytest.warns(lp.LogprobeWarning):
        scored("in")


def test_version_3(scored, cli):
    stored = without_shards("corpus-v3")
    pd.testing.assert_frame_equal(scored("in", column="answer"), stored, rtol=1e-4)
    assert stored.answer.tolist() == ["The ferry", "tea", "Zoë"]
    assert cli("filter", "out", "-o", "kept").status == 0
    assert Path("kept/a.csv").read_bytes() == Path("in/a.csv").read_bytes()


def test_conversations_are_scored_with_their_end_unless_the_run_began_without(causal, jsonl):
    template = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    model = lp.load(causal.module, tokenizer=tiny.causal_tokenizer(chat_template=template))
    chat = [{"role": "user", "content": "Who left?"}, {"role": "assistant", "content": "The ferry"}]
    jsonl("a.jsonl", [{"messages": chat}])
    for _ in range(2):
        summary = lp.score_corpus(model, "a.jsonl", "new", column="messages")
        assert summary["logprob"] == pytest.approx(lp.score(model, chat, eos=True).summary["logprob"], abs=1e-4)
    assert json.loads(Path("new/__logprobe/manifest.json").read_text())["settings"]["eos"]

    before = lp.score_corpus(model, "a.jsonl", "old", column="messages", eos=False, as_typed=True)
    manifest = Path("old/__logprobe/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    Path("old/part-000000.parquet").unlink()
    assert lp.score_corpus(model, "a.jsonl", "old", column="messages")["logprob"] == pytest.approx(before["logprob"])
