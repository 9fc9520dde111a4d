import json
import math

import pandas as pd
import pyarrow as pa
import pytest

import logprobe as lp
from logprobe.results import export

AWKWARD = [" the", "a,b", 'say "hi"', "one\rtwo", "one\r\n", "tab\there", "=1+1", "007", "寿司"]


@pytest.mark.parametrize(("suffix", "sep"), [("csv", ","), ("tsv", "\t")])
def test_text_reads_back_unchanged(tmp_path, suffix, sep):
    export.write_file(
        pa.table({"token": AWKWARD, "top": [[text] for text in AWKWARD]}), path := tmp_path / f"a.{suffix}"
    )
    frame = pd.read_csv(path, sep=sep, dtype=str)
    assert frame.token.tolist() == [json.loads(cell)[0] for cell in frame.top] == AWKWARD


def test_json_stays_valid(tmp_path):
    export.write_file(
        pa.table({"a": [math.inf, None, 1.5], "b": [[-math.inf], None, []]}), path := tmp_path / "a.jsonl"
    )
    assert path.read_text() == '{"a": null, "b": [null]}\n{"a": null, "b": null}\n{"a": 1.5, "b": []}\n'


@pytest.mark.parametrize(
    ("failure", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "No space left"), lp.LogprobeError)]
)
def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, failure, raised):
    def half(table, file, *args, **options):
        file.write(b"half")
        raise failure

    (path := tmp_path / "a.csv").write_text("old")
    monkeypatch.setattr(export, "write", half)
    with pytest.raises(raised):
        export.write_file(pa.table({"a": [1]}), path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("a.csv", "old")]
