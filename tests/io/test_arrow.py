"""Arrow's own files, in both forms."""

import gzip
from dataclasses import replace

import datasets
import pyarrow as pa
import pytest

import logprobe as lp
from logprobe.io.options import ReadOptions
from logprobe.io.reader import read_records, records_from
from logprobe.io.sources import source_at

TABLE = pa.table({"id": range(1500), "text": [f"Text {n}." for n in range(1500)]})


def stored(new, table=TABLE, **options):
    sink = pa.BufferOutputStream()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, 700)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("name", ["a.arrow", "a.feather", "unnamed", "a.arrow.gz"])
def test_both_forms_under_any_name(tmp_path, new, name):
    data = stored(new, compression="zstd")
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    assert lp.read(tmp_path / name).table.to_dict("list") == TABLE.to_pydict()


def test_a_saved_data_set(tmp_path):
    datasets.Dataset.from_dict(TABLE.to_pydict()).save_to_disk(tmp_path)
    assert list(lp.read(tmp_path / "*.arrow")) == TABLE["text"].to_pylist()


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_reading_begins_at_any_row(tmp_path, new):
    (tmp_path / "a.arrow").write_bytes(stored(new))
    source = source_at(str(tmp_path / "a.arrow"), "a.arrow")
    layout, _ = read_records(source, ReadOptions())
    records = list(records_from(source, replace(layout, offset=703), ReadOptions()))
    assert [record.offset for record in records] == list(range(703, 1500))
    assert [batch["id"][row].as_py() for batch, row in (record.cells for record in records)] == list(range(703, 1500))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (stored(pa.ipc.new_stream)[:-500], "row 1,401: the Arrow file is cut off"),
        (stored(pa.ipc.new_file)[:-500], "row 1: the Arrow file is cut off"),
        (stored(pa.ipc.new_stream).replace(b"Text 800.", b"Text \xff00."), "row 801: not valid UTF-8"),
        (b"", "cut off"),
    ],
    ids=["stream", "file", "bytes", "empty"],
)
def test_damage_is_named(tmp_path, data, message):
    (tmp_path / "a.arrow").write_bytes(data)
    with pytest.raises(lp.LogprobeError, match=message):
        lp.read(tmp_path / "a.arrow")
