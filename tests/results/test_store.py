import datetime
import itertools
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import logprobe as lp
from logprobe.io.migrations import SCORES
from logprobe.results import store

FIXTURES = Path(__file__).parent.parent / "fixtures"
TABLES = ("tokens", "words", "texts", "rows", "regions")


@pytest.fixture
def scores(causal):
    columns = {"text": ["The*keys", ""], "mixed": [1, "one"], "n": pd.array([None, 2], "Int64"), "meta": [{}, {}]}
    texts = lp.read(pd.DataFrame(columns, index=["x", "y"]), column="text", region_marker="*")
    return lp.score(causal, texts, temperature=0.001, rank=True, top_k=2, bos=False)


def test_everything_comes_back(scores, tmp_path):
    scores.save(tmp_path / "run")
    opened = lp.open(tmp_path / "run")
    for name in TABLES:
        pd.testing.assert_frame_equal(getattr(opened, name), getattr(scores, name))
    assert (opened.summary, opened.settings) == (scores.summary, scores.settings)
    assert opened.summary["perplexity"] == math.inf
    assert "Infinity" not in (tmp_path / "run" / "scores.json").read_text()


def test_format_version_1_opens_without_torch():
    check = "import sys, logprobe; print(logprobe.open(sys.argv[1])); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check, FIXTURES / "scores-v1"], check=True, capture_output=True)
    opened = lp.open(FIXTURES / "scores-v1")
    assert opened.rows.id.tolist() == ["007", 8]
    assert opened.regions.region_text.tolist() == ["The keys", "are here.", ""]
    assert opened.tokens["rank"].dtype == "Int64"
    assert opened.words.logprob.sum() == pytest.approx(opened.summary["logprob"])
    assert len(opened.plot_regions().axes) == 1


def test_saving_again_replaces_scores_and_keeps_other_files(scores, causal, tmp_path):
    scores.save(tmp_path / "run")
    (tmp_path / "run" / "notes.txt").write_text("mine")
    lp.score(causal, "Go").save(tmp_path / "run")
    assert lp.open(tmp_path / "run").regions is None
    assert (tmp_path / "run" / "notes.txt").read_text() == "mine"
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    with pytest.raises(lp.LogprobeError, match="doesn't hold saved scores"):
        scores.save(tmp_path)


def test_an_interrupted_save_leaves_the_earlier_scores(scores, causal, tmp_path, monkeypatch):
    def interrupt(*args, **options):
        raise KeyboardInterrupt

    scores.save(tmp_path / "run")
    monkeypatch.setattr(store, "store_parquet", interrupt)
    with pytest.raises(KeyboardInterrupt):
        lp.score(causal, "Go").save(tmp_path / "run")
    assert lp.open(tmp_path / "run").summary == scores.summary
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("scores.json", json.dumps({"format": SCORES.name, "version": SCORES.version + 1}), "Upgrade logprobe"),
        ("scores.json", "{", "damaged"),
        ("words.parquet", "cut", "damaged"),
    ],
)
def test_what_cannot_be_opened(scores, tmp_path, file, content, message):
    scores.save(tmp_path)
    (tmp_path / file).write_text(content)
    with pytest.raises(lp.LogprobeError, match=message):
        lp.open(tmp_path)


def test_cells_that_arrow_would_alter_come_back_as_they_were(causal, tmp_path):
    columns = {"number": [1, 1.5], "when": [datetime.date(2020, 1, 2), 5], "meta": [{"a": 1}, {"b": 2}]}
    table = pd.DataFrame(columns, index=[1, "x"], dtype=object).assign(text="Go", bin=pd.cut([1, 2], [0, 1, 2]))
    scores = lp.score(causal, lp.read(table, column="text"))
    scores.save(tmp_path / "run")
    rows = lp.open(tmp_path / "run").rows
    assert repr({name: rows[name].tolist() for name in columns}) == repr(columns)
    assert rows.bin.tolist() == ["(0, 1]", "(1, 2]"]
    scores.export(tmp_path / "a.parquet")
    assert pd.read_parquet(tmp_path / "a.parquet").when.tolist() == ["2020-01-02", "5"]


def test_a_users_file_with_a_tables_name_is_theirs(scores, causal, tmp_path):
    plain = lp.score(causal, "Go")
    plain.save(tmp_path)
    (tmp_path / "regions.parquet").write_text("mine")
    plain.save(tmp_path)
    with pytest.raises(lp.LogprobeError, match=r"regions\.parquet was not saved by logprobe"):
        scores.save(tmp_path)
    assert (tmp_path / "regions.parquet").read_text() == "mine"
    plain.texts.assign(remark="mine").to_parquet(tmp_path / "texts.parquet")
    with pytest.raises(lp.LogprobeError, match=r"texts\.parquet was not saved by logprobe"):
        plain.save(tmp_path)


@pytest.mark.parametrize("is_after", [False, True])
def test_an_interruption_at_any_move_leaves_the_folder_as_it_was(scores, causal, tmp_path, monkeypatch, is_after):
    scores.save(run := tmp_path / "run")
    (run / "notes.txt").write_text("mine")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    other = lp.score(causal, "Go")
    rename = Path.rename
    for last in range(10):  # six files go, and four come
        moves = itertools.count()

        def interrupted(path, target, moves=moves, last=last):
            is_last = next(moves) == last
            if is_after or not is_last:
                rename(path, target)
            assert (run / "notes.txt").exists()
            if is_last:
                raise KeyboardInterrupt

        monkeypatch.setattr(Path, "rename", interrupted)
        with pytest.raises(KeyboardInterrupt):
            other.save(run)
        assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_the_working_folder_stays_in_place(scores, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scores.save(".")
    scores.save(".")
    assert lp.open(".").summary == scores.summary


def test_version_2_opens_with_its_turns():
    opened = lp.open(FIXTURES / "scores-v2")
    assert opened.turns.text.tolist() == ["She drank tea", "Nobody waved"]
    assert opened.turns.logprob.sum() == pytest.approx(opened.summary["logprob"])
    assert opened.rows.domain.tolist() == ["sea"]


def test_version_3_opens_whole():
    opened = lp.open(FIXTURES / "scores-v3")
    assert type(opened) is lp.Scores
    assert opened.rows.id.tolist() == ["007", 8]
    assert opened.regions.region_text.tolist() == ["The keys", "are here.", "She drank", "tea."]
    assert opened.summary["perplexity"] == math.inf
    assert opened.tokens.logprob.sum() == pytest.approx(opened.summary["logprob"])


def test_parts_arrays_and_nested_values_come_back(scores, tmp_path):
    summary = {"limits": {"kl": [math.inf, -math.inf]}, "best": "inf", "n": np.int64(3)}
    grid = np.array([[1, np.nan, 3], [4, 5, 6]], np.float32)
    lp.Result({"any_name": scores.texts}, summary, {}, {"grid": grid}, [scores, scores]).save(tmp_path)
    opened = lp.open(tmp_path)
    assert (list(opened.tables), opened.summary) == (["any_name"], summary)
    np.testing.assert_array_equal(opened.grid, grid, strict=True)
    assert [type(part) for part in opened.parts] == [lp.Scores] * 2
    pd.testing.assert_frame_equal(opened.parts[1].rows, scores.rows)
    scores.save(tmp_path)
    assert {path.stem for path in tmp_path.iterdir()} == {"scores", *TABLES}


@pytest.mark.parametrize("kind", ["load", "Model", "results", "os.system", "Future"])
def test_a_manifest_names_only_our_results(scores, tmp_path, kind):
    scores.save(tmp_path)
    manifest = json.loads((tmp_path / "scores.json").read_text())
    (tmp_path / "scores.json").write_text(json.dumps(manifest | {"kind": kind}))
    with pytest.raises(lp.LogprobeError) as error:
        lp.open(tmp_path)
    assert error.value.kind == "unknown result"


def test_a_manifest_names_no_file_outside_its_folder(scores, tmp_path):
    scores.save(run := tmp_path / "run")
    (outside := tmp_path / "mine.parquet").write_bytes((run / "texts.parquet").read_bytes())
    manifest = json.loads((run / "scores.json").read_text())
    manifest["tables"]["../mine"] = 2
    (run / "scores.json").write_text(json.dumps(manifest))
    with pytest.raises(lp.LogprobeError) as error:
        lp.open(run)
    assert error.value.kind == "damaged result"
    scores.save(run)
    assert outside.exists()


def test_a_corpus_run_and_a_calibration_open_too():
    assert len(lp.open(FIXTURES / "corpus-v3" / "out").texts) > 0
    assert isinstance(lp.open(FIXTURES / "length-v1.json"), lp.Calibration)


def test_a_corpus_run_has_a_summary_and_no_page(tmp_path):
    run = lp.open(FIXTURES / "corpus-v3" / "out")
    assert run._repr_html_() is None
    with pytest.raises(lp.LogprobeError, match="no page"):
        run.to_html(tmp_path / "page.html")


@pytest.mark.parametrize("name", ["texts", "layers"])
def test_a_table_is_not_replaced_where_save_would_miss_it(scores, name):
    with pytest.raises(AttributeError):
        setattr(scores, name, scores.texts.head(1))
