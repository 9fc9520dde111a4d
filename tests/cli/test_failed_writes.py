"""A write that fails after the work loses none of it."""

import errno
import os
import re
import tempfile
from pathlib import Path

import pandas as pd
import pytest
import tiny

import logprobe as lp


@pytest.fixture
def full(monkeypatch, tmp_path):
    """Makes the disk full for those files of the working folder whose names match."""
    (tmp_path / "spare").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "spare"))

    def fill(pattern):
        def failing(real):
            def move(path, target):
                if re.search(pattern, Path(target).name) and not Path(target).is_relative_to(tmp_path / "spare"):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                return real(path, target)

            return move

        for name in ("replace", "rename"):
            monkeypatch.setattr(Path, name, failing(getattr(Path, name)))

    return fill


def kept(what, err):
    return Path(re.search(rf"The {what} is kept in (\S+)\.(\s|$)", err)[1])


def test_a_failed_save_skips_no_other_output(cli, full):
    full("^run$")
    ran = cli("score", "-t", "Go on", "--save", "run", "-o", "a.csv", "--plot", "a.svg")
    assert ran.status == 2
    assert Path("a.svg").exists()
    assert lp.open(kept("whole run", ran.err)).texts.logprob[0] == pytest.approx(pd.read_csv("a.csv").logprob[0])


def test_a_failed_page_is_kept_with_its_table(cli, full):
    full("html")
    ran = cli("score", "-t", "Go on", "-o", "a.html")
    assert '"string":"Go on"' in kept("file", ran.err).read_text()
    assert pd.read_csv(kept("table", ran.err)).text.tolist() == ["Go on"]


def test_a_rescued_table_guards_formulas(cli, full):
    full("csv")
    ran = cli("score", "-t", "=1+1", "-o", "a.csv", "--guard-formulas")
    assert pd.read_csv(kept("table", ran.err)).text.tolist() == ["'=1+1"]


@pytest.mark.parametrize("file", ["checkpoint", "model", "loss"])
def test_training_on_a_full_disk_says_to_make_room_and_then_goes_on(file, typed, full, monkeypatch, tmp_path):
    command = ["train", "-t", tiny.STORY * 4, "--steps", 2, "--width", 8, "--layers", 1, "-o", "run", "--no-progress"]
    full(file)
    assert "Make room there, and run the same command again" in typed(command).err
    monkeypatch.undo()
    monkeypatch.chdir(tmp_path)
    assert typed(command).status == 0
