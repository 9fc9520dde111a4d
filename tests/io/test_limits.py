"""Input past a stated limit is refused, and the message names the limit."""

import gzip
import json
import re
import zipfile

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

import logprobe as lp
from logprobe.io import limits
from logprobe.io.writing.export import write_file


@pytest.mark.parametrize("suffix", ["jsonl", "json"])
@pytest.mark.parametrize(
    ("value", "message"),
    [("[" * 101 + "]" * 101, "100 levels"), ("[" * 10**5 + "]" * 10**5, "100 levels"), ("7" * 5000, "digits")],
    ids=["deep", "deeper", "long"],
)
def test_json(value, message, suffix, tmp_path):
    records = ['{"text": "a"}', f'{{"text": "b", "x": {value}}}']
    (path := tmp_path / f"a.{suffix}").write_text(
        "\n".join(records) if suffix == "jsonl" else "[{},\n{}]".format(*records)
    )
    with pytest.raises(lp.LogprobeError, match=f"line 2: .*{message}"):
        lp.read(path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text" + "," * 20_000 + "x\n"),
        ("a.jsonl", json.dumps(dict.fromkeys(map(str, range(20_000)), "a")) + "\n"),
        ("a.jsonl", "".join(f'{{"text": "a", "k{i}": 1}}\n' for i in range(20_000))),
    ],
    ids=["header", "record", "file"],
)
def test_columns_and_keys(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(lp.LogprobeError, match="limit"):
        lp.read(tmp_path / name, column="text")


def test_what_is_unpacked_whole(tmp_path, monkeypatch, causal):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 100_000)
    monkeypatch.setattr(limits, "MAX_UNPACKED_ROWS", 1000)
    (tmp_path / "bytes.txt.gz").write_bytes(gzip.compress(b"a" * 100_001))
    (tmp_path / "rows.csv.gz").write_bytes(gzip.compress(b"text\n" + b"a\n" * 1001))
    pq.write_table(pa.table({"text": ["a" * 1000] * 200}), tmp_path / "repeats.parquet")
    pq.write_table(pa.table({"text": ["a"] * 1001}), tmp_path / "rows.parquet")
    for path in tmp_path.iterdir():
        with pytest.raises(lp.LogprobeError, match="limit for what is read whole"):
            lp.read(path)
    assert lp.score_corpus(causal, tmp_path / "rows.*", tmp_path / "out")["n_documents"] == 2002


def test_a_stray_cell_whatever_the_sheet_says_of_its_size(tmp_path):
    def written(stray):
        with xlsxwriter.Workbook(tmp_path / "true.xlsx") as book:
            sheet = book.add_worksheet()
            sheet.write_column(0, 0, ["text", "Go"])
            sheet.write("CQ1048576", stray, book.add_format({"bold": True}))
        with zipfile.ZipFile(tmp_path / "true.xlsx") as true, zipfile.ZipFile(tmp_path / "a.xlsx", "w") as copy:
            for name in true.namelist():
                copy.writestr(name, re.sub(rb"<dimension[^>]*>", b"", true.read(name)))
        return tmp_path / "a.xlsx"

    with pytest.raises(lp.LogprobeError, match="CQ1048576"):
        lp.read(written("stray"))
    assert list(lp.read(written(None))) == ["Go"]  # a cell that is only formatted takes no room


def test_a_cell_of_a_workbook_counts_an_emoji_as_two(tmp_path):
    write_file(pd.DataFrame({"text": ["🦊" * 16_383]}), tmp_path / "a.xlsx")
    assert list(lp.read(tmp_path / "a.xlsx", column="text")) == ["🦊" * 16_383]
    with pytest.raises(lp.LogprobeError, match="40,000 characters"):
        write_file(pd.DataFrame({"text": ["🦊" * 20_000]}), tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    "sizes",
    [
        {"width": 10**9},
        {"layers": 10**6},
        {"vocab_size": 10**12},
        {"batch_size": 10**5, "context_length": 10**5},
        {"width": 65_536, "layers": 1000},
        {"kind": "mlp", "context_length": 10**6, "batch_size": 1},
    ],
)
def test_the_sizes_of_training(sizes, tmp_path):
    with pytest.raises(lp.LogprobeError, match=r"limit|whole number from"):
        lp.train("Go on. " * 100, tmp_path / "run", **sizes)
    assert not (tmp_path / "run").exists()


def test_the_length_of_a_continuation(causal):
    with pytest.raises(lp.LogprobeError, match="from 1 to 1,000,000"):
        lp.generate(causal, "Go", max_new_tokens=10**12)


def test_a_workbook_that_repeats_a_long_string_or_has_a_stray_cell_elsewhere(tmp_path, monkeypatch):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        book.add_worksheet().write_column(0, 0, ["text", *["a" * 1000] * 200])
        book.add_worksheet().write("CQ1048576", "stray")
    assert len(lp.read(tmp_path / "a.xlsx", column="text")) == 200
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 100_000)
    with pytest.raises(lp.LogprobeError, match="limit for what is read whole"):
        lp.read(tmp_path / "a.xlsx", sheet=1)
