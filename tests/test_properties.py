"""What must hold of the readers and the alignment for any input. The examples are drawn with a fixed seed."""

import io
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import logprobe as lp
from logprobe.corpus.records import BadRecord, RecordParser
from logprobe.corpus.survey import find_columns
from logprobe.io.options import ReadOptions
from logprobe.io.reader import read_records
from logprobe.io.sources import source_at
from logprobe.io.streams import compressing
from logprobe.io.writing.export import write

AWKWARD = [
    *",;|\t\"'\\\n\r =#{[",
    "\r\n",
    "\u00a0",
    "\u2028",
    "\ufeff",
    "\x85",
    "NA",
    "007",
    "é",
    "e\u0301",
    "寿司",
    "🦊",
]
STRINGS = st.lists(st.sampled_from([*AWKWARD, "the", " ferry", "ball", "text"]), max_size=6).map("".join)
CELLS = STRINGS | st.text(st.characters(exclude_categories=["Cs"], min_codepoint=9), max_size=6)
SCRAPS = [b"text", b'{"text":', b'"a"', b"}", b"\0", b"\xff", b"\xfe", b"\x1f\x8b", b"PAR1", b"PK\3\4", b"sep=", b"]"]
BYTES = st.lists(st.sampled_from(SCRAPS + [each.encode() for each in AWKWARD]) | st.binary(max_size=3)).map(b"".join)
pytestmark = pytest.mark.filterwarnings("ignore::logprobe.LogprobeWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("drawn")


def streamed(path, quoting=None):
    """The texts as a corpus reads them, with None for a record that is set aside."""
    reading = ReadOptions(named=("text",), may_be_plain=True, quoting=quoting, max_bytes=10**6, as_typed=True)
    source = source_at(str(path), path.name)
    layout, records = read_records(source, reading)
    records = list(records)
    (field,) = find_columns(source, layout, records, ("text",))
    parser = RecordParser(layout, field, [], reading)
    for record in records:
        try:
            yield parser.parse(record).text
        except BadRecord:
            yield None


@given(
    st.lists(CELLS, min_size=1, max_size=5),
    st.sampled_from(["csv", "tsv", "jsonl", "parquet", "xlsx"]),
    st.sampled_from([None, "gzip", "zstd", "bz2", "xz"]),
)
def test_a_table_and_a_corpus_give_back_what_was_written(folder, texts, format, compression):
    write(pd.DataFrame({"id": range(len(texts)), "text": texts}), buffer := io.BytesIO(), format)
    path = folder / f"table.{format}"
    with path.open("wb") as file, compressing(file, compression) as stream:
        stream.write(buffer.getvalue())
    quoting = "standard" if format == "tsv" else None
    assert list(lp.read(path, column="text", quoting=quoting, as_typed=True)) == texts
    assert list(streamed(path, quoting)) == texts


@settings(max_examples=500)
@given(BYTES, st.sampled_from(["txt", "csv", "tsv", "jsonl", "parquet", "xlsx"]), st.sampled_from([None, "text"]))
def test_any_bytes_are_read_as_text_or_refused(folder, data, suffix, column):
    (path := folder / f"bytes.{suffix}").write_bytes(data)
    for read in (lambda: lp.read(path, column=column), lambda: streamed(path)):
        with suppress(lp.LogprobeError):
            assert all(text is None or text.encode().decode() == text for text in read())


@settings(max_examples=80)
@given(st.lists(st.tuples(st.integers(0, 2), CELLS), min_size=1, max_size=7), st.sampled_from([None, ""]), st.randoms())
def test_rows_in_any_order_share_out_their_texts_score(causal, masked, rows, joiner, chance):
    table = pd.DataFrame(rows, columns=["item", "word"]).assign(zone=range(len(rows)))
    shuffled = table.iloc[chance.sample(range(len(rows)), len(rows))]
    for model in (causal, masked):
        s, other = (
            lp.score(model, lp.read(each, column="word", group="item", order="zone", as_typed=True), joiner=joiner)
            for each in (table, shuffled)
        )
        np.testing.assert_allclose(other.rows.logprob.sort_index(), s.rows.logprob, atol=1e-4)
        assert s.rows.logprob.isna().tolist() == (s.rows.n_tokens == 0).tolist()
        totals = s.rows.groupby("text_id").logprob.sum(min_count=1)
        np.testing.assert_allclose(totals, s.texts.logprob, atol=1e-6)


@settings(max_examples=80)
@given(STRINGS, STRINGS.filter(str.strip))
def test_a_text_after_a_context_costs_what_the_end_of_the_whole_does(causal, context, text):
    tokens, whole = lp.score(causal, text, context=context, joiner="").tokens, lp.score(causal, context + text).tokens
    np.testing.assert_allclose(tokens.logprob, whole.logprob.tail(len(tokens)), atol=1e-4)
    assert (whole.end.head(len(whole) - len(tokens)) <= len(context)).all()
    assert (tokens.start.iloc[0], tokens.end.iloc[-1]) == (0, len(text))
