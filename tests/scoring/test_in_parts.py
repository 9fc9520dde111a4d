"""`logprobe score -o` on an input of several parts."""

import errno
import json
from pathlib import Path

import pandas as pd
import pytest
from samples import sentences

from logprobe.io import limits
from logprobe.io.writing import export
from logprobe.scoring import driver

TEXTS = sentences(60, 6)
ROWS = [{"text": text} for text in TEXTS]
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}:\n{{ m.content }}</s>{% endfor %}"
CHAT = [{"role": "user", "content": "Who left?"}, {"role": "assistant", "content": "The ferry."}]


class Scored(list):
    """The size of each batch that has reached the model. `after` is called before each but the first."""

    def after(self):
        pass


@pytest.fixture(autouse=True)
def scored(monkeypatch):
    sizes = Scored()
    score_job = driver.score_job

    def counting(job, *args, **options):
        if sizes:
            sizes.after()
        sizes.append(len(job.texts))
        return score_job(job, *args, **options)

    monkeypatch.setattr(driver, "score_job", counting)
    monkeypatch.setattr("logprobe.inputs.batches.BATCH_BYTES", 400)
    return sizes


@pytest.fixture
def chat_folder(causal, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    causal.module.save_pretrained(folder)
    causal.tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def jsonl(rows, name="a.jsonl"):
    Path(name).write_text("".join(json.dumps(each) + "\n" for each in rows))
    return name


@pytest.mark.parametrize(
    ("inputs", "output"),
    [
        (["a.jsonl", "--rank", "--context-column", "q", "--context-gain"], "out.csv"),
        (["a.jsonl"], "out.parquet"),
        (["a.csv", "b.csv", "-c", "text"], "out.jsonl"),
        (["a.txt", "--split", "line", "--by", "word"], "out.tsv"),
        (["a.jsonl", "--by", "token", "--no-bos", "--entropy"], "out.csv"),
        (["a.txt", "--split", "line", "--layers", "0"], "out.csv"),
        (["a.txt", "--split", "line", "-m", "masked", "--mask-probability", "0.5"], "out.csv"),
    ],
)
def test_a_large_file_is_written_in_parts_as_it_would_be_whole(cli, monkeypatch, scored, masked_folder, inputs, output):
    records = [
        {"id": i if i < 40 else f"x{i}", "q": "So", "text": text, "n": i / 2 if i > 30 else i}
        for i, text in enumerate(TEXTS)
    ]
    records[50]["late"] = [1, 2]
    Path("a.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    pd.DataFrame({"id": range(60), "text": TEXTS}).to_csv("a.csv", index=False)
    pd.DataFrame({"Text": TEXTS, "more": "x"}).to_csv("b.csv", index=False)
    Path("a.txt").write_text("\n".join(TEXTS))
    inputs = [masked_folder if each == "masked" else each for each in inputs]
    if "a.jsonl" in inputs:
        inputs = [*inputs, "-c", "text"]
    parts = cli("score", *inputs, "-o", output)
    assert parts.status == 0, parts.err
    assert 0 < max(scored) < 30
    monkeypatch.setattr("logprobe.inputs.batches.BATCH_BYTES", 10**6)
    whole = cli("score", *inputs, "-o", f"whole-{output}")
    assert scored[-1] >= 60

    read = {".parquet": pd.read_parquet, ".jsonl": lambda path: pd.read_json(path, lines=True)}.get(
        Path(output).suffix, lambda path: pd.read_csv(path, sep=None, engine="python")
    )
    pd.testing.assert_frame_equal(read(output), read(f"whole-{output}"), rtol=1e-4, atol=1e-4, check_dtype=False)
    assert parts.err.splitlines()[:-1] == whole.err.splitlines()[:-1]


@pytest.mark.parametrize(
    "change", [lambda old: old[: len(old) // 2], lambda old: old.swapcase()], ids=["cut", "rewritten"]
)
def test_an_input_that_changes_during_the_run_is_an_error(cli, scored, change):
    path = Path(jsonl([row | {"padding": "x" * 100_000} for row in ROWS[:30]]))  # more than one read takes
    original = path.read_text()
    scored.after = lambda: path.write_text(change(original))
    ran = cli("score", path, "-c", "text", "-o", "out.csv")
    assert ran.status == 2
    assert "changed" in ran.err
    assert not Path("out.csv").exists()
    assert all(text in original for text in pd.read_csv("out.unfinished.csv").text)


@pytest.mark.parametrize(
    ("good", "bad", "place"),
    [
        (ROWS[0], "{broken", "line 61"),
        (ROWS[0], json.dumps({"text": "\ud800"}), "surrogate"),
        (ROWS[0], json.dumps({"text": "<s>user:\nHi</s><s>assistant:\nHello</s>"}), "markers"),
        ({"input_ids": [5, 6, 7]}, json.dumps({"input_ids": [5, 10**6]}), "1,000,000"),
    ],
    ids=["record", "character", "markers", "id"],
)
def test_a_late_fault_shows_before_the_work(cli, scored, chat_folder, good, bad, place):
    Path("a.jsonl").write_text(f"{json.dumps(good)}\n" * 60 + bad + "\n")
    ran = cli("score", "a.jsonl", "-m", chat_folder, "-o", "out.csv")
    assert (ran.status, scored) == (2, [])
    assert place in ran.err


@pytest.mark.parametrize(("output", "kept"), [("out.csv", "out.unfinished.csv"), ("out.parquet", "out.unfinished")])
@pytest.mark.parametrize("failing", ["disk", "model"])
def test_a_late_failure_keeps_the_finished_parts(cli, scored, monkeypatch, failing, output, kept):
    def full(frame, file, *args, **options):
        file.write(b"half a row")
        raise OSError(errno.ENOSPC, "No space left on device")

    def fail():
        if len(scored) == 3 and failing == "model":
            raise driver.LogprobeError("The server is gone.")
        if len(scored) == 3:
            monkeypatch.setattr(export, "write", full)

    scored.after = fail
    ran = cli("score", jsonl(ROWS), "-o", output)
    assert ran.status == 2
    assert kept in ran.err
    assert not Path(output).exists()
    table = pd.read_csv(kept) if kept.endswith("csv") else pd.read_parquet(kept)
    assert table.text.tolist() == TEXTS[: sum(scored[:3])]


def test_a_last_part_without_an_answer_is_scored(cli, scored, chat_folder):
    ran = cli(
        "score", jsonl([{"messages": CHAT}] * 10 + [{"messages": CHAT[:1]}] * 20), "-m", chat_folder, "-o", "a.csv"
    )
    assert ran.status == 0, ran.err
    assert pd.read_csv("a.csv").logprob.notna().tolist() == [True] * 10 + [False] * 20
    scored.clear()
    assert cli("score", jsonl([{"messages": CHAT[:1]}] * 30), "-m", chat_folder, "-o", "b.csv").status == 2
    assert not scored


@pytest.mark.parametrize(
    ("files", "flags"),
    [
        ([[{"title": "A title"}] * 40 + [{"title": "Another", "text": text} for text in TEXTS]], []),
        ([[{"id": 1}] * 61 + [{"page": row} for row in ROWS]], ["-c", "page.text"]),
        ([ROWS, [row | {"file": "mine"} for row in ROWS]], []),
    ],
    ids=["column", "nested", "file"],
)
def test_the_whole_input_decides_the_columns(cli, scored, monkeypatch, files, flags):
    names = [jsonl(rows, f"{number}.jsonl") for number, rows in enumerate(files)]
    parts = cli("score", *names, *flags, "-o", "parts.csv")
    assert (parts.status, len(scored) > 1) == (0, True), parts.err
    monkeypatch.setattr("logprobe.inputs.batches.BATCH_BYTES", 10**6)
    whole = cli("score", *names, *flags, "-o", "whole.csv")
    pd.testing.assert_frame_equal(pd.read_csv("parts.csv"), pd.read_csv("whole.csv"), rtol=1e-4)
    assert parts.err.splitlines()[:-1] == whole.err.splitlines()[:-1]


def test_notes_come_once_and_count_all_parts(cli):
    rows = [
        {"q": "So " * 200 * (i % 20 == 9), "text": "a <s> b" if i % 10 == 7 else text} for i, text in enumerate(TEXTS)
    ]
    ran = cli("score", jsonl(rows), "-c", "text", "--context-column", "q", "--window", 32, "-o", "out.csv")
    assert ran.err.count("is typed in") == ran.err.count("is cut for") == 1
    assert "typed in 6 texts (the first is '<s>', in text 7)" in ran.err
    assert "cut for 3 texts (the first is text 9)" in ran.err


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_the_limit_on_one_text_holds(cli, scored, monkeypatch, name):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 2000)
    Path(name).write_text(json.dumps({"text": "word " * 1000}) + "\n")
    ran = cli("score", name, "--split", "file" if name == "a.txt" else "line", "-o", "out.csv")
    assert (ran.status, scored) == (2, [])


@pytest.mark.parametrize("by", ["row", "word"])
def test_standard_input_can_be_read_more_than_once(cli, scored, by):
    piped = "".join(json.dumps(row | {"id": i}) + "\n" for i, row in enumerate(ROWS)).encode()
    assert cli("score", "-", "-c", "text", "--by", by, "-o", "piped.csv", stdin=piped).status == 0
    assert (len(scored) > 1, pd.read_csv("piped.csv").id.nunique()) == (by == "row", len(ROWS))
