import io
import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import logprobe as lp

COMMAND = [sys.executable, "-m", "logprobe"]


def test_a_pipe_gets_rows_and_the_summary_goes_to_standard_error(cli, causal):
    ran = cli("score", "-t", "The keys", "-t", "")
    rows = pd.read_csv(io.StringIO(ran.out), sep="\t")
    assert ran.status == 0
    assert_allclose(rows.logprob, lp.score(causal, ["The keys", ""]).texts.logprob, atol=1e-4)
    assert "bits per byte" in ran.err


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("a.csv", pd.read_csv),
        ("a.TSV", lambda path: pd.read_csv(path, sep="\t")),
        ("a.jsonl", lambda path: pd.read_json(path, lines=True)),
        ("a.parquet", pd.read_parquet),
    ],
)
def test_the_suffix_picks_the_format(cli, causal, name, read):
    options = ["--context", "She", "--window", 8, "--no-bos", "--eos", "--temperature", 2, "--rank", "--top-k", 2]
    ran = cli("score", "-t", "drank tea", "--by", "token", "-o", name, *options)
    expected = lp.score(causal, "drank tea", context="She", window=8, bos=False, eos=True, temperature=2, rank=True)
    assert (ran.status, ran.out, os.listdir()) == (0, "", [name])
    assert_allclose(read(name).logprob, expected.tokens.logprob, atol=1e-4)
    assert read(name)["rank"].tolist() == expected.tokens["rank"].tolist()


def test_files_and_standard_input(cli):
    Path("a.txt").write_bytes("\ufeffone\r\n\r\ntwo\r\n".encode())

    def texts(*args, **options):
        return [
            json.loads(line)["text"] for line in cli("score", *args, "--format", "jsonl", **options).out.splitlines()
        ]

    assert texts("a.txt") == ["one\n\ntwo"]
    assert texts("a.txt", "--as-typed") == ["one\r\n\r\ntwo\r\n"]
    assert texts("a.txt", "-", "--split", "line", stdin=b"three") == ["one", "", "two", "three"]
    assert texts(stdin="寿司".encode()) == ["寿司"]


def test_a_sampled_figure_and_a_warning(cli, masked_folder):
    ran = cli("score", "-m", masked_folder, "-t", "the ferry left at sea and she 🦊", "--mask-probability", 0.3)
    assert "3/8 tokens analysed" in ran.err
    assert "pseudo-perplexity" in ran.err
    assert "note: The tokenizer" in ran.err


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["missing.txt"], "missing.txt"),
        (["in.txt", "--window", 9999], "at most 256"),
        (["in.txt", "-o", "out.docx"], ".csv"),
        (["in.txt", "-o", "nowhere/out.csv"], "doesn't exist"),
        (["in.txt", "-o", "out.csv", "--format", "tsv"], "contradicts"),
        (["in.txt", "-o", "link.csv"], "would be lost"),
        (["in.txt", "--encoding", "klingon"], "Unknown encoding"),
        (["binary"], "not text"),
    ],
)
def test_bad_input_is_one_line_and_status_2(cli, args, message):
    Path("in.txt").write_text("The keys")
    Path("link.csv").symlink_to("in.txt")
    Path("binary").write_bytes(bytes(range(256)))
    ran = cli("score", *args)
    assert (ran.status, ran.out, len(ran.err.splitlines())) == (2, "", 1)
    assert message in ran.err
    assert sorted(os.listdir()) == ["binary", "in.txt", "link.csv"]


def test_help_imports_nothing_heavy():
    ran = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "score", "--help"], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in ran.stderr.splitlines()}
    assert "Score every token" in ran.stdout
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "pandas"}


def test_a_terminal_gets_a_progress_bar_and_ctrl_c_leaves_no_file(masked_folder, tmp_path):
    (tmp_path / "long.txt").write_text("the ferry left at sea and " * 50_000)
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [*COMMAND, "score", "long.txt", "-m", masked_folder, "-o", "out.csv"],
        cwd=tmp_path,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
    ) as process:
        os.close(theirs)
        shown = b""
        while b"left" not in shown:
            shown += os.read(ours, 4096)
        process.send_signal(signal.SIGINT)
    os.close(ours)
    assert process.returncode == 130
    assert os.listdir(tmp_path) == ["long.txt"]


def test_a_terminal_gets_coloured_text_and_the_summary(cli, monkeypatch):
    monkeypatch.setattr("logprobe.cli.output._is_terminal", lambda: True)
    ran = cli("score", "-t", "The keys are here.")
    assert ran.out.startswith("The keys are here.")
    assert "surprisal in bits" in ran.out
    assert "perplexity" in ran.out


@pytest.mark.parametrize(
    "words",
    [
        "score -t tea --context a --context b",
        "score -t tea --sheet=a --sheet b",
        "bias -t tea -m a --model b",
        "score -t tea -oa.csv -o b.csv",
        "score -t tea --bos --no-bos",
        "compare -t tea -m a -m b --tokenizer a --tokenizer b",
        "calibrate temperature -t tea --window 8 --window 9",
    ],
)
def test_a_flag_of_one_value_is_not_repeated(typed, words):
    ran = typed(words.split())
    assert ran.status == 2
    assert "is given twice" in ran.err


def test_a_value_may_look_like_a_flag(cli):
    assert cli("score", "-t", "--context", "-t", "--context", "--context", "So", "--rank", "--rank").status == 0


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        (["--context", "So", "--joiner", r"\n"], "So↵tea"),
        (["--context", r"Q: Well?\nA:"], "Q: Well?↵A: tea"),
        (["--context", r"Let $\nu$ be"], r"Let $\nu$ be tea"),
        (["--context", "So", "--joiner", r"\\n"], r"So\ntea"),
    ],
)
def test_a_line_break_is_typed_as_in_a_template(cli, flags, shown):
    assert f"{shown}\n" in cli("score", "-t", "tea", *flags).err
