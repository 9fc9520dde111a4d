"""Reading: every format and compression, bad records, and one schema."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile
from datetime import date
from pathlib import Path

import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import logprobe as lp
from logprobe.corpus.schema import columns_of_rows, field_types, merge_types, shape_of, storable_type
from logprobe.io import sources, streams
from logprobe.io.finding import is_data
from logprobe.io.options import ReadOptions
from logprobe.io.reader import read_records, records_from
from logprobe.io.record import Layout
from logprobe.io.sources import source_at
from logprobe.io.streams import split_lines

PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
AWKWARD = [
    'He said "go", twice',
    "two\nlines",
    "NA",
    "a\ttab",
    "寿司 🦊",
    "a\u2028b",
    '"Quoted" start',
    "crlf\r\nin it",
]


def set_aside():
    files = sorted(Path("out/__logprobe/set_aside").iterdir())
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


@pytest.mark.parametrize(
    "name", [*(f"a.jsonl{suffix}" for suffix in PACKERS), "a.csv", "a.csv.gz", "a.tsv", "a.parquet", "no_suffix"]
)
def test_one_file_is_split_and_every_text_arrives_as_written(name, scored):
    frame = pd.DataFrame({"id": [f"{i:03d}" for i in range(16)], "text": AWKWARD * 2})
    if name.endswith("parquet"):
        frame.to_parquet(name, row_group_size=5)
    else:
        text = frame.to_csv(index=False, sep="\t" if "tsv" in name else ",")
        text = text if "sv" in name else frame.to_json(orient="records", lines=True, force_ascii=False)
        Path(name).write_bytes(PACKERS.get(Path(name).suffix, bytes)(text.encode()))
    table = scored(name, shard_bytes=120, as_typed=True)
    assert len(list(Path("out").glob("*.parquet"))) > 2
    assert table[["id", "text"]].to_dict("list") == frame.to_dict("list")
    assert (table.row.tolist(), set(table.file)) == (list(range(16)), {name})

    Path("out/part-000001.parquet").unlink()  # now it must be entered in the middle
    pd.testing.assert_frame_equal(scored(name, as_typed=True), table)


@pytest.mark.parametrize("split", [None, "line", "paragraph"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_is_cut_as_read_cuts_it(split, newline, scored):
    Path("a.txt").write_bytes("\ufeff\nOne \n two\n\n \nThree\x0cfour\n\nFive".replace("\n", newline).encode())
    assert scored("a.txt", split=split, shard_bytes=40).text.tolist() == list(lp.read("a.txt", split=split))


@pytest.mark.parametrize(
    ("name", "content", "options", "texts"),
    [
        ("a.csv", b"\xef\xbb\xbfsep=;\r\nExport\r\n\r\nid;Text \r\n1;a, b\r\n;\r\n2;c;\r\n", {}, ["a, b", "c"]),
        ("a.tsv", b'id\ttext\n1\t"Cats\n2\tsay "no"\n3\t"Yes"\n', {}, ['"Cats', 'say "no"', '"Yes"']),
        ("a.tsv", b'id\ttext\n1\t"Yes"\n', {"quoting": "standard"}, ["Yes"]),
        ("a.csv", b"text\ncaf\xe9\n", {"encoding": "latin-1"}, ["café"]),
        ("a.json", b'\xef\xbb\xbf{"Text": "a"}\r\n\r\n{"Text": "b"}', {}, ["a", "b"]),
    ],
)
def test_files_as_people_save_them(name, content, options, texts, scored):
    Path(name).write_bytes(content)
    assert scored(name, **options).text.tolist() == texts


def test_bad_json_records_are_set_aside_with_place_and_reason(causal):
    bad = {
        b'{"text": "cut': "not valid JSON",
        b'{"text": "\xff"}': "not valid UTF-8",
        b'{"body": "a"}': "no field 'text'",
        b'{"text": null}': "null",
        b'{"text": ["a"]}': "not a string",
        b"[1.5]": "not a JSON object",
        b'{"text": "a", "note": "\\ud800"}': "surrogate",
        b'{"text": "a", "deep": %s}' % (b"[" * 200 + b"]" * 200): "nested",
        b"[" * 5000: "nested",
        b'{"text": "%s"}' % (b"a" * 200_000): "max_bytes is 10,000",
    }
    Path("a.jsonl").write_bytes(b"".join('{"text": "Gö"}\n\n'.encode() + line + b"\n" for line in bad))
    with pytest.warns(lp.LogprobeWarning, match=r"10 records set aside.* a\.jsonl, line 3: not valid JSON"):
        summary = lp.score_corpus(causal, "a.jsonl", "out", max_bytes=10_000, shard_bytes=90)
    assert (summary["n_read"], summary["n_documents"], summary["n_set_aside"]) == (20, 10, 10)
    assert pd.read_parquet("out").row.tolist() == list(range(0, 20, 2))
    for i, (record, reason) in enumerate(zip(set_aside(), bad.values(), strict=True)):
        assert (record["file"], record["row"], record["line"]) == ("a.jsonl", 2 * i + 1, 3 * i + 3)
        assert reason in record["reason"]


def test_a_stray_quote_costs_only_its_line(scored):
    Path("a.csv").write_bytes(b'id,text\n1,"open\n2,b\n3,"c\nc"\n4\n5,\x81\n6,a,b\n7,"never closed\n8,d\n9,e\n0,f\n')
    with pytest.warns(lp.LogprobeWarning, match="5 records"):
        assert scored("a.csv", shard_bytes=20, encoding="utf-8").text.tolist() == ["b", "c\nc", "d", "e", "f"]
    assert [record["line"] for record in set_aside()] == [2, 6, 7, 8, 9]


def in_format(name, texts):
    frame = pd.DataFrame({"id": range(len(texts)), "text": texts})
    writers = {
        "jsonl": lambda: frame.to_json(orient="records", lines=True),
        "json": lambda: frame.to_json(orient="records", indent=1),
        "csv": lambda: frame.assign(text=frame.text + "\nand more").to_csv(index=False),
        "txt": lambda: "\n\n".join(texts),
        "fasta": lambda: "".join(f">{i}\n{'MKTAYIAKQR'[i % 7 :] * (i % 5 + 1)}\n" for i in range(len(texts))),
    }
    kind = name.split(".")[1]
    if kind in ("parquet", "feather"):
        getattr(frame, f"to_{kind}")(buffer := io.BytesIO())
        return buffer.getvalue()
    return PACKERS.get(Path(name).suffix, bytes)(writers[kind]().encode())


@pytest.mark.parametrize(
    "name",
    [
        *(f"b.jsonl{suffix}" for suffix in PACKERS if suffix),
        *("b.csv.gz", "b.txt.gz", "b.fasta.gz", "b.json.gz", "b.json", "b.parquet", "b.feather"),
    ],
)
def test_a_file_that_is_cut_anywhere_is_refused_before_any_scoring(name, scored, documents, jsonl):
    jsonl("a.jsonl", documents(1))
    data = in_format(name, [each["text"] for each in documents(200)])
    for end in (*range(20, len(data) - 9, len(data) // 11), len(data) - 4):
        Path(name).write_bytes(data[:end])
        with pytest.raises(lp.LogprobeError, match=name):
            scored(["a.jsonl", name], split="paragraph")
        assert not Path("out").exists()


def test_a_damaged_row_group_is_refused(scored, documents):
    pd.DataFrame(documents(40)).to_parquet("a.parquet", row_group_size=10)
    at = pq.read_metadata("a.parquet").row_group(2).column(1).dictionary_page_offset
    data = Path("a.parquet").read_bytes()
    Path("a.parquet").write_bytes(data[:at] + bytes(40) + data[at + 40 :])
    with pytest.raises(lp.LogprobeError, match=r"a\.parquet, row 21: the row group is damaged"):
        scored("a.parquet")


def test_files_that_are_lost_for_the_most_part_are_all_named(scored, documents, jsonl):
    jsonl("a.jsonl", documents(50))
    jsonl("b.jsonl", [{"content": "Go"}] * 3)
    jsonl("c.jsonl", [{"text": "Go"}, {"text": None}, {}])
    Path("d.txt").write_text("word " * 1000)
    message = r"3 of the 3 records of b\.jsonl.*line 1 .*only 'content'.*'c\.jsonl', 'd\.txt'"
    with pytest.raises(lp.LogprobeError, match=message):
        scored("*.*", max_bytes=1000)
    assert not Path("out").exists()


def test_an_empty_file_and_bad_rows_dont_stop_the_others(scored):
    Path("c.jsonl").touch()
    texts = pa.array([b"Go", None, b"\xff", b"on"]).view(pa.string())
    pq.write_table(pa.table({"text": texts}), "d.parquet")
    with pytest.warns(lp.LogprobeWarning, match="2 records"):
        assert scored(".").text.tolist() == ["Go", "on"]


CHAT = {"text": [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]}


@pytest.mark.parametrize("kind", ["causal", "masked"])
@pytest.mark.parametrize("shard_bytes", [1, None])
def test_a_conversation_that_the_model_cannot_take_is_set_aside(kind, shard_bytes, request, documents, jsonl):
    jsonl("a.jsonl", [CHAT, *documents(3), CHAT])
    for _ in range(2):
        with pytest.warns(lp.LogprobeWarning, match=r"2 records set aside.*a\.jsonl, line 1: it is a conversation"):
            lp.score_corpus(request.getfixturevalue(kind), "a.jsonl", "out", shard_bytes=shard_bytes, tokens=True)
    assert pd.read_parquet("out").id.tolist() == [0, 1, 2]
    assert set(pd.read_parquet("out/__logprobe/tokens").text_id) == {1, 2, 3}
    assert [record["line"] for record in set_aside()] == [1, 5]
    lp.filter_corpus("out", "kept", max_documents=3)
    assert pd.read_json("kept/a.jsonl", lines=True).id.tolist() == [0, 1, 2]


def test_a_file_of_conversations_needs_a_model_that_takes_them(causal, scored, documents, jsonl):
    jsonl("a.jsonl", documents(9))
    jsonl("b.jsonl", [*documents(1), CHAT, CHAT])
    with pytest.raises(lp.LogprobeError, match=r"2 conversations in 3 records, from line 2 of b.*no chat template"):
        scored("*.jsonl")
    assert not Path("out").exists()
    tokenizer = tiny.causal_tokenizer(chat_template="{{ raise_exception('Tools only') }}")
    with pytest.raises(lp.LogprobeError, match=r"2 of the 3 records of b\.jsonl were set aside.*line 2.*Tools only"):
        lp.score_corpus(lp.load(causal.module, tokenizer=tokenizer), "*.jsonl", "out")


def test_a_failing_disk_is_not_taken_for_a_damaged_file(scored, documents, jsonl, monkeypatch):
    Path("a.jsonl.gz").write_bytes(gzip.compress(jsonl("plain", documents(900))))

    class Failing(io.FileIO):
        def read(self, size):
            if self.tell():
                raise OSError(5, "Input/output error")
            return super().read(min(size, 5000))

    monkeypatch.setattr(
        sources, "_CheckedFile", lambda _, source, real=sources._CheckedFile: real(Failing(source.url), source)
    )
    with pytest.raises(lp.LogprobeError, match=r"Can't read a\.jsonl\.gz: Input/output error"):
        scored("a.jsonl.gz")


def test_a_compressed_file_is_unpacked_once_for_all_its_shards(scored, documents, jsonl, monkeypatch):
    Path("a.jsonl.gz").write_bytes(gzip.compress(jsonl("plain", documents(30))))
    scored("a.jsonl.gz", shard_bytes=700)
    for shard in sorted(Path("out").glob("*.parquet"))[1::2]:
        shard.unlink()
    openings = []
    monkeypatch.setattr(
        streams, "open_source", lambda source, real=streams.open_source: openings.append(1) or real(source)
    )
    assert scored("a.jsonl.gz").id.tolist() == list(range(30))
    assert len(openings) == 2  # the first is for the check of the finished shards


def test_columns_that_vary_get_one_schema(scored, jsonl):
    jsonl("a.jsonl", [{"text": "a", "id": 7, "n": 1, "meta": {}, "Row": "x"}, {"text": "b", "tags": [], "n": 0.5}])
    jsonl("b.jsonl", [{"text": "c", "id": "007", "meta": {"language": "en"}, "tags": ["t"], "perplexity": 3}])
    columns = {"TEXT": pa.array(["d"]).dictionary_encode(), "n": pa.array([2], pa.int8()), "day": [date(2020, 1, 2)]}
    pq.write_table(pa.table(columns), "c.parquet")
    scored(".", shard_bytes=1)
    schemas = [pq.read_schema(file) for file in Path("out").glob("*.parquet")]
    assert len(schemas) == 4
    assert all(schema == schemas[0] for schema in schemas)
    table = pq.read_table("out").to_pydict()
    assert table["text"] == list("abcd")
    assert table["id"] == ["7", None, "007", None]
    assert table["n"] == [1, 0.5, None, 2]
    assert table["meta"] == [{"language": None}, None, {"language": "en"}, None]
    assert table["tags"] == [None, [], ["t"], None]
    assert table["day"] == [None, None, None, date(2020, 1, 2)]
    assert (table["perplexity"], table["lp_row"]) == ([None, None, 3, None], [0, 1, 0, 0])
    assert min(table["lp_perplexity"]) > 3


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "a"])
JSON = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from("ab"), inner), max_leaves=6
)


@given(st.lists(JSON, min_size=1, max_size=4))
def test_any_json_values_fit_their_common_type(values):
    types = {}
    for value in values:
        merge_types(types, field_types(shape_of({"x": value})))
    array = columns_of_rows([{"x": value} for value in values], pa.schema({"x": storable_type(types["x"])}))["x"]
    pq.write_table(pa.table({"x": array}), pa.BufferOutputStream())
    assert array.is_null().to_pylist() == [value is None for value in values]


@given(st.lists(st.text("a\n\r", min_size=1).map(str.encode)))
def test_lines_are_the_same_however_the_stream_is_cut(chunks):
    data, lines = b"".join(chunks), list(split_lines(chunks, Layout("text"), max_bytes=4))
    assert [data[line.offset :][: line.size] for line in lines] == data.splitlines(keepends=True)
    assert all(line.fault if line.size > 4 else line.raw == data[line.offset :][: line.size] for line in lines)


@pytest.mark.parametrize("pattern", [".cache/data", ".cache/data/*.jsonl", ".cache/data/a.jsonl"])
def test_only_what_is_hidden_within_an_input_is_left_out(scored, jsonl, pattern):
    jsonl(".cache/data/a.jsonl", [{"text": "Seen"}])
    jsonl(".cache/data/.git/b.jsonl", [{"text": "Hidden"}])
    assert scored(pattern).text.tolist() == ["Seen"]


def test_a_path_of_windows_is_read_by_its_backslashes(monkeypatch):
    with monkeypatch.context() as windows:
        windows.setattr("os.sep", "\\")
        found = [is_data(path) for path in (r"C:\Users\.cache\a.jsonl", r"C:\out\__logprobe\manifest.json")]
    assert found == [True, False]


def test_urls_folders_and_names_that_look_like_globs(scored, jsonl):
    for name in ("d/part10.jsonl", "d/part9.jsonl", "d/.hidden.jsonl", "e[1].jsonl"):
        data = jsonl(name, [{"text": name}])
    Path("d/README.txt").write_text("About")
    with zipfile.ZipFile("z.zip", "w") as archive:
        archive.writestr("in.jsonl", data)
    fsspec.filesystem("memory").pipe("/corpus/m.jsonl.gz", gzip.compress(data))
    here = Path.cwd()
    table = scored([Path("d"), "d/*.jsonl", f"file://{here}/e[1].jsonl", "memory://corpus/*", "zip://*.jsonl::z.zip"])
    urls = [f"{here}/e[1].jsonl", "memory://corpus/m.jsonl.gz", "zip://in.jsonl::z.zip"]
    assert table.file.tolist() == ["d/part9.jsonl", "d/part10.jsonl", *urls]
    assert table.text_id.tolist() == list(range(5))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"body": "a"}\n', "only 'body'.*column="),
        ("a.csv", b"id,body\n1,a\n2,text\n3,b\n", "'id', 'body'.*column="),
        ("a.csv", "text\na\n".encode("utf-16-le"), "UTF-16"),
        ("a.csv", b"text\n", "no document"),
        ("a.txt", b"word " * 100, "split="),
        ("a.xlsx", b"PK\x03\x04", "workbook"),
    ],
)
def test_a_corpus_with_nothing_to_score_is_refused_before_the_model_loads(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(lp.LogprobeError, match=message):
        lp.score_corpus("./no such model", name, "out", max_bytes=100)
    assert not Path("out").exists()


def test_a_worker_that_never_saw_the_header_reads_a_long_cell(tmp_path):
    (path := tmp_path / "a.csv").write_text("id,text\n1," + "a" * 200_000 + "\n")
    source, reading = source_at(str(path), "a.csv"), ReadOptions(named=("text",))
    layout, _ = read_records(source, reading)
    csv.field_size_limit(131_072)  # as in a new process
    assert [len(record.cells[1]) for record in records_from(source, layout, reading)] == [200_000]


def test_a_file_that_is_mostly_zero_bytes_is_an_error(scored, jsonl, documents):
    data = jsonl("a.jsonl", documents(50))
    Path("a.jsonl").write_bytes(data[: len(data) // 5].ljust(len(data), b"\0"))
    with pytest.raises(lp.LogprobeError, match="zero bytes"):
        scored("a.jsonl")
