"""Reading in parts gives what reading whole does, under the same limits, and never mixes two versions of a file."""

import gzip
import io
import json
import os
import shutil
import sys
import threading
import time

import fsspec
import numpy as np
import pandas as pd
import pytest

import logprobe as lp
from logprobe.core.errors import Place
from logprobe.io import limits
from logprobe.io.options import ReadOptions
from logprobe.io.reader import read_records
from logprobe.io.sources import copy_pipes, resolve_source
from logprobe.io.table import concatenate
from logprobe.io.tables import read_parts, read_table


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    text = content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content)
    with (gzip.open if name.endswith(".gz") else open)(name, "wt") as file:
        file.write(text)


def kind_of_error(read):
    with pytest.raises(lp.LogprobeError) as caught:
        read()
    return caught.value.kind


LATE = [{"id": i} for i in range(70)] + [{"id": 70, "page": {"text": "a"}, "file": "mine"}, {"n": 1, "page": {}}]


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"a.jsonl": LATE}, "page.text"),
        ({"a.jsonl": LATE, "b.jsonl": [{"ID": 1.5, "page": {"text": "b"}, "last": True}]}, "page.text"),
        ({"a.csv": "text,,n\n" + "a,,1\n" * 100 + "b,late,2\n"}, "text"),
        ({"a.csv": "text,n\n" + "a,1\n" * 100, "b.csv": "Text,file\nb,c\n", "c.csv": "text\n"}, "text"),
    ],
)
def test_parts_add_up_to_the_whole(files, named):
    for name, content in files.items():
        write(name, content)
    options = ReadOptions(named=(named,))
    whole = read_table(list(files), options)
    parts = read_parts(list(files), options, 100)
    first_pass = list(parts)
    assert len(first_pass) > 2
    for tables in ([parts.conform(table) for table in first_pass], list(parts)):
        assert {tuple(table.frame) for table in tables} == {tuple(whole.frame)}
        joined = concatenate(tables)
        assert (joined.file_column, joined.paths) == (whole.file_column, whole.paths)
        assert joined.frame.to_csv() == whole.frame.to_csv()
        assert joined.frame.dtypes.equals(whole.frame.dtypes)
        assert all(joined.place(row) == whole.place(row) for row in range(len(whole.frame)))


@pytest.mark.parametrize(("named", "kind"), [("page.title", "no such field"), ("book.text", "no such column")])
def test_a_field_that_no_row_has(named, kind):
    write("a.jsonl", LATE)
    options = ReadOptions(named=(named,))
    assert kind_of_error(lambda: read_table("a.jsonl", options)) == kind
    assert kind_of_error(lambda: list(read_parts("a.jsonl", options, 100))) == kind


def test_some_rows_keep_their_places_and_doubts():
    write("a.csv", '"n","text"\n1,"a"\n2,NA\n')
    write("b.csv", "text\nb\nc\n")
    table = read_table(["a.csv", "b.csv"], ReadOptions()).take(np.array([1, 1, 3]))
    assert [table.place(row) for row in range(3)] == [Place("line", 3, name) for name in ("a.csv", "a.csv", "b.csv")]
    assert [row for row, _ in table.doubts] == [0, 1]


def test_only_files_with_a_text_in_each_row_have_parts():
    write("a.conllu", "1\tGo\tgo\tVERB\t_\t_\t0\troot\t_\t_\n")
    for source in ("-", "a.conllu", pd.DataFrame({"text": ["a"]})):
        assert read_parts(source, ReadOptions(), 100) is None


def test_a_remote_file_has_parts_if_it_is_large(monkeypatch):
    write("a.csv", "text\n" + "Old text.\n" * 100)
    fsspec.filesystem("memory").put("a.csv", "/parts/a.csv")
    assert read_parts("memory://parts/a.csv", ReadOptions(), 100) is None
    monkeypatch.setattr("logprobe.io.tables._SMALL_DOWNLOAD", 1000)
    parts = read_parts("memory://parts/a.csv", ReadOptions(), 100)
    assert sum(len(table.frame) for table in parts) == 100
    fsspec.filesystem("memory").pipe("/parts/a.csv", b"text\n" + b"New text.\n" * 101)
    assert kind_of_error(lambda: list(parts)) == "input changed"
    fsspec.filesystem("memory").rm("/parts", recursive=True)


def cut(path):
    os.truncate(path, 150_000)


def rewrite(path):
    before = os.stat(path)
    write(path, "text\n" + "New text.\n" * 30_000)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 1_000_000))


def swap(path):
    """Put another file of the same size and time in the file's place."""
    time.sleep(0.02)  # the clock of a file's times has coarse ticks
    write("other", "text\n" + "New text.\n" * 30_000)
    shutil.copystat(path, "other")
    os.replace("other", path)


@pytest.mark.parametrize("change", [cut, rewrite, swap])
@pytest.mark.parametrize("n_before", [1, 99], ids=["during a pass", "between passes"])
def test_a_file_that_changes_is_an_error(change, n_before):
    write("a.csv", "text\n" + "Old text.\n" * 30_000)
    parts = read_parts("a.csv", ReadOptions(), 50_000)
    tables = iter(parts)
    read = [table for _, table in zip(range(n_before), tables, strict=False)]
    change("a.csv")
    assert kind_of_error(lambda: read.extend(tables if n_before == 1 else parts)) == "input changed"
    assert all(set(table.frame.text) == {"Old text."} for table in read)


def test_a_chmod_or_a_hard_link_is_no_change():
    write("a.csv", "text\n" + "Old text.\n" * 30_000)
    parts = read_parts("a.csv", ReadOptions(), 50_000)
    tables = iter(parts)
    first = next(tables)
    time.sleep(0.02)
    os.chmod("a.csv", 0o400)
    os.link("a.csv", "backup")
    assert sum(len(table.frame) for table in [first, *tables, *parts]) == 60_000


@pytest.mark.parametrize("path", ["-", "pipe.jsonl"])
def test_a_copied_pipe_has_parts_of_any_size(path, monkeypatch):
    data = b'{"text": "Old text."}\n' * 10_000
    if path == "-":
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    else:
        os.mkfifo(path)
        threading.Thread(target=write, args=(path, data.decode()), daemon=True).start()
    options = ReadOptions(named=("text",))
    with monkeypatch.context() as patch:
        patch.setattr(limits, "MAX_UNPACKED_BYTES", 100_000)
        sources = copy_pipes(copy_pipes(path))
        parts = read_parts(sources, options, 50_000)
        assert [sum(len(table.frame) for table in parts) for _ in range(2)] == [10_000] * 2
        assert kind_of_error(lambda: read_table(sources, options)) == "over a limit"
    whole = read_table(sources, options)
    assert (len(whole.frame), whole.paths) == (10_000, parts.paths)


def test_a_folder_that_a_newer_release_left_unfinished():
    os.makedirs("run/__logprobe")
    manifest = {"format": "logprobe.corpus", "version": 99, "inputs": [{"pieces": [[0], [1]]}]}
    write("run/__logprobe/manifest.json", [manifest])
    pd.DataFrame({"text": ["a"]}).to_parquet("run/part-000000.parquet")
    assert kind_of_error(lambda: read_table("run", ReadOptions())) == "unfinished run"


def test_records_of_a_file_that_is_cut():
    write("a.jsonl", [{"text": "Old text."}] * 30_000)
    _, records = read_records(resolve_source("a.jsonl"), ReadOptions())
    next(records)
    cut("a.jsonl")
    assert kind_of_error(lambda: list(records)) == "input changed"


@pytest.mark.parametrize(
    ("name", "options"), [("a.txt.gz", {}), ("a.txt", {}), ("a.txt.gz", {"split": "paragraph"}), ("a.fasta.gz", {})]
)
def test_one_record_has_a_limit_in_parts_too(name, options, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 100_000)
    write(name, ">one\n" * ("fasta" in name) + "ACGTACGT\n" * 50_000)
    with pytest.raises(lp.LogprobeError, match="limit for what is read whole"):
        list(read_parts(name, ReadOptions(**options), 1000))


def test_empty_cells_have_a_limit_on_every_path(monkeypatch):
    monkeypatch.setattr(limits, "MAX_EMPTY_CELLS", 1000)
    write("a.jsonl", [{"text": "a", f"k{i}": 1} for i in range(100)])
    for i in range(100):
        write(f"{i}.csv", f"text,k{i}\na,1\n")
    options = ReadOptions(named=("text",))
    assert kind_of_error(lambda: list(read_records(resolve_source("a.jsonl"), options)[1])) == "over a limit"
    for source in ("a.jsonl", "*.csv"):
        assert kind_of_error(lambda source=source: read_table(source, options)) == "over a limit"
        assert kind_of_error(lambda source=source: list(read_parts(source, options, 100))) == "over a limit"
