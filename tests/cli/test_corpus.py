import json
import os
import re
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import logprobe as lp


def test_a_run_says_what_it_did_and_the_same_command_resumes(cli, causal):
    Path("a.jsonl").write_text('{"body": "The keys are here."}\n\x1b[2J\n{"body": "She drank tea."}\n')
    command = ["corpus", "*.jsonl", "-o", "out", "-c", "body", "--window", 4, "--shard-bytes", 1]
    first, again = cli(*command), cli(*command)
    assert (first.status, first.out) == (0, "")
    assert re.search(r"1 of 3 documents, [\d,]+ tokens/s, \d:\d\d:\d\d left", first.err)
    for ran in (first, again):
        assert "3 read = 2 scored + 1 set aside" in ran.err
        assert "a.jsonl, line 2: not valid JSON" in ran.err
    assert "2 shards in out (2 from an earlier run)" in again.err
    expected = lp.score(causal, ["The keys are here.", "She drank tea."], window=4).texts
    assert_allclose(pd.read_parquet("out").logprob, expected.logprob, atol=1e-4)


def test_progress_is_a_bar_in_a_terminal_and_can_be_turned_off(cli, monkeypatch):
    Path("a.txt").write_text("Go\n")
    assert "tokens/s" not in cli("corpus", "a.txt", "-o", "quiet", "--no-progress").err
    monkeypatch.setattr("_pytest.capture.CaptureIO.isatty", lambda self: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    assert re.search("Scoring.*1 of 1 documents.*tokens/s", cli("corpus", "a.txt", "-o", "out").err)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["corpus", "-", "-o", "out"], "standard input"),
        (["corpus", "a.txt", "-o", "out", "-m", "./no such model"], "no such model"),
        (["corpus", "a.txt", "-o", "a.txt"], "new or empty folder"),
        (["corpus", "a.txt", "-o", "out", "--scheduler", "127.0.0.1"], "missing port"),
        (["filter", "."], "no scored corpus"),
    ],
)
def test_bad_input(cli, args, message):
    Path("a.txt").write_text("Go\n")
    ran = cli(*args)
    assert (ran.status, os.listdir()) == (2, ["a.txt"])
    assert message in ran.err


@pytest.mark.parametrize("n_files", [1, 40])
def test_records_with_ever_new_keys_are_over_the_limit_on_empty_cells(n_files, cli):
    for file in range(n_files):
        lines = (json.dumps({"text": "Go", f"key {file} {i}": 1}) for i in range(4000 // n_files))
        Path(f"{file}.jsonl").write_text("\n".join(lines))
    ran = cli("corpus", "*.jsonl", "-o", "out")
    assert (ran.status, Path("out").exists()) == (2, False)
    assert "limit of 10,000,000 empty cells" in ran.err
