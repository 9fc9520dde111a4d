"""No output replaces an input, another output, a part of a saved run, or what is protected or no file."""

import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
import tiny

import logprobe as lp

TEXTS = [tiny.STORY[: 20 + 5 * n] for n in range(24)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def files(causal, causal_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(causal_folder, "model")
    pd.DataFrame({"text": TEXTS}).to_csv("a.csv", index=False)
    shutil.copy("a.csv", "b.csv")
    shutil.copy("a.csv", "a.svg")
    shutil.copy("a.csv", "locked.csv")
    Path("locked.csv").chmod(0o444)
    Path("link.csv").symlink_to("a.csv")
    os.link("a.csv", "hard.csv")
    scores = lp.score("model", TEXTS)
    scores.save("run")
    lp.fit_length(scores).save("length.json")
    return contents(tmp_path)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("score a.csv -o link.csv", "also an input"),
        ("score a.csv -o hard.csv", "also an input"),
        ("score a.svg --plot a.svg", "also an input"),
        ("score a.csv --bias-corpus b.csv -o b.csv", "also an input"),
        ("generate -t Go --bias-corpus b.csv -o b.csv", "also an input"),
        ("score a.csv --unigrams b.csv --methods b.csv", "also an input"),
        ("score a.csv --calibration length.json --methods length.json", "also an input"),
        ("score a.csv --tokenizer model --methods model/tokenizer.json", "also an input"),
        ("calibrate length a.csv -m model -o model/config.json", "also an input"),
        ("score run/texts.parquet -c text --save run", "also an input"),
        ("score a.csv --save run -o run/tokens.parquet", "two outputs"),
        ("score a.csv -o run/words.parquet", "saved run"),
        ("score a.csv --save run -o run/rows.parquet", "two outputs"),
        ("score a.csv --save c.csv -o c.csv", "two outputs"),
        ("score a.csv --plot c.svg --methods c.svg", "two outputs"),
        ("score a.csv -o locked.csv", "write-protected"),
    ],
)
def test_a_command_is_refused_before_the_work(typed, causal_folder, files, tmp_path, command, message):
    ran = typed([*command.split(), *["-m", causal_folder] * (" -m " not in command)])
    assert ran.status == 2
    assert message in ran.err
    assert "is kept in" not in ran.err
    assert contents(tmp_path) == files


def test_outputs_may_lie_beside_a_run_and_a_model_and_be_written_again(cli, files):
    for _ in range(2):
        ran = cli("score", "a.csv", "-m", "model", "--save", "run", "-o", "run/a.parquet", "--methods", "model/how.txt")
        assert ran.status == 0, ran.err
    assert len(lp.open("run").rows) == len(pd.read_parquet("run/a.parquet")) == len(TEXTS)


def test_no_result_replaces_what_went_into_it(files, tmp_path):
    model = lp.load("model")
    scores = lp.score(model, lp.read("a.csv"), unigrams=lp.unigrams(model, lp.read("b.csv")))
    comparison = lp.compare([model, model], lp.read("a.svg"))
    for write, path in [
        (scores.export, "a.csv"),
        (scores.export, "b.csv"),
        (scores.to_html, "model/config.json"),
        (lp.fit_length(scores).save, "a.csv"),
        (comparison.to_html, "a.svg"),
        (comparison.plot, "a.svg"),
        (lp.open("run").export, "run/tokens.parquet"),
        (scores.export, "locked.csv"),
    ]:
        with pytest.raises(lp.LogprobeError, match=r"also an input|saved run|write-protected"):
            write(path)
    assert contents(tmp_path) == files


def test_an_export_that_was_read_may_be_written_again_but_not_by_its_own_scores(causal, tmp_path):
    first = lp.score(causal, "Go")
    first.export(path := tmp_path / "a.csv")
    second = lp.score(causal, lp.read(path, column="text"))
    with pytest.raises(lp.LogprobeError, match="also an input"):
        second.export(path, by="token")
    first.export(path, by="token")
    assert "token_id" in pd.read_csv(path)


def test_a_protected_run_is_not_replaced(causal, files, tmp_path):
    Path("run/words.parquet").chmod(0o444)
    with pytest.raises(lp.LogprobeError, match="write-protected"):
        lp.score(causal, "Go").save("run")
    assert contents(tmp_path) == files


@pytest.mark.parametrize(("name", "start"), [("a.csv", b"text_id,"), ("a.parquet", b"PAR1"), ("pipe", b"text_id\t")])
def test_a_named_pipe_is_written_into(cli, name, start):
    os.mkfifo(name)
    held_open = os.open(name, os.O_RDWR)  # so that the reader ends, whatever the command does
    with ThreadPoolExecutor() as pool, open(name, "rb") as pipe:
        read = pool.submit(pipe.read)
        try:
            assert cli("score", "-t", "Go", "-o", name).status == 0
        finally:
            os.close(held_open)
        assert read.result().startswith(start)
    assert stat.S_ISFIFO(os.stat(name).st_mode)
