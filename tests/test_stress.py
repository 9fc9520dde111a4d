"""Huge, odd and interrupted work gets a right result or a quick, clear refusal, and loses nothing."""

import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import samples
import tiny

import logprobe as lp
from logprobe.cli.messages import with_flags

# Each verb, with INPUT and OUT to fill in.
VERBS = {
    "score": "score INPUT --split line -o OUT.csv --plot OUT.png --save OUT",
    "predict": "predict INPUT --split line -o OUT.csv",
    "pairs": "pairs INPUT -o OUT.csv",
    "compare": "compare INPUT --split line -m openai-community/gpt2 -m distilbert/distilgpt2 -o OUT.html",
    "temperature": "calibrate temperature INPUT --split line -o OUT.csv",
    "length": "calibrate length INPUT --split line -o OUT.json",
    "bias": "bias INPUT --split line -o OUT.csv",
    "generate": "generate INPUT --split line --max-new-tokens 2 -o OUT.csv",
    "train": "train INPUT --steps 4 --eval-every 1 --width 8 --layers 1 -o OUT",
    "corpus": "corpus INPUT --split line --shard-bytes 1000 -o OUT",
}
ALL_VERBS = VERBS | {"audit": "audit openai-community/gpt2 -o OUT.csv"}


def command(verb, input=None, out="out"):
    usual = "pairs.csv" if verb == "pairs" else "corpus.txt"
    return "logprobe " + ALL_VERBS[verb].replace("INPUT", input or usual).replace("OUT", out)


def files_here():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def speck():
    tokenizer = tiny.causal_tokenizer()
    module = tiny.module("gpt2", vocab_size=len(tokenizer), hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    return lp.load(module, tokenizer=tokenizer)


def test_one_text_of_5_mb(speck):
    text = "\n".join(samples.sentences(8000, 100))[:5_000_000]
    s = lp.score(speck, text, stride=255)
    assert s.texts.n_bytes[0] == 5_000_000
    assert "".join(s.tokens.token) == text
    assert s.words.word.tolist() == text.split()
    assert s.words.logprob.sum(skipna=False) == pytest.approx(s.texts.logprob[0])
    last = s.tokens.iloc[len(s.tokens) // 255 * 255 - 255 :][:255]  # the last whole window
    alone = lp.score(speck, "".join(last.token)).tokens
    np.testing.assert_allclose(last.logprob, alone.logprob, atol=1e-4)


def test_200_000_short_texts(speck):
    texts = samples.sentences(200_000, 2)
    s = lp.score(speck, texts)
    assert s.texts.text.tolist() == texts
    some = list(range(0, 200_000, 9973))
    np.testing.assert_allclose(
        s.texts.logprob[some], lp.score(speck, [texts[i] for i in some]).texts.logprob, atol=1e-4
    )


def test_a_line_of_1_mb_without_a_space(speck, masked):
    line = "".join(random.Random(0).choices(["the", "ferry", "dog", "x"], k=400_000))[:1_000_000]
    s = lp.score(speck, line, stride=255)
    assert s.words.word.tolist() == [line]
    assert s.words.logprob[0] == pytest.approx(s.tokens.logprob.sum(skipna=False))
    with pytest.warns(lp.LogprobeWarning, match="no token for"):
        assert lp.score(masked, line).texts.n_unknown[0] == 1


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet", "xlsx"])
def test_a_nul_byte_is_a_character_from_input_to_output(shell, suffix):
    Path("nul.txt").write_text("The fer\0ry left.")
    assert shell(f"logprobe score nul.txt -o out.{suffix}").status == 0
    table = lp.read(f"out.{suffix}", column="text", encoding="utf-8").table
    assert (table.text[0], int(table.n_bytes[0]), int(table.n_unknown[0])) == ("The fer\0ry left.", 16, 0)


def test_a_lone_surrogate_is_refused_wherever_text_comes_in(causal, masked, tmp_path):
    bad = "The \ud83d ferry"
    for call in [
        lambda: lp.score(causal, ["Go", bad]),
        lambda: lp.score(causal, "Go", context=bad),
        lambda: lp.score(causal, "Go", context="Now", joiner=bad),
        lambda: lp.score(causal, [{"role": "assistant", "content": bad}]),
        lambda: lp.score(causal, lp.read(pd.DataFrame({"text": [bad]}, dtype=object))),
        lambda: lp.predict(causal, "Go", candidates=[bad]),
        lambda: lp.predict(masked, f"___ {bad}"),
        lambda: lp.pairs(causal, "Go", bad),
        lambda: lp.generate(causal, bad),
        lambda: lp.unigrams(causal, bad),
        lambda: lp.train([tiny.STORY, bad], tmp_path / "out"),
    ]:
        with pytest.raises(lp.LogprobeError, match=r"lone surrogate, U\+D83D"):
            call()


def test_a_file_name_that_is_not_utf_8_does_no_harm(shell):
    Path("odd").mkdir()
    for name in (b"odd/caf\xe9.txt", b"odd/tea.txt"):
        Path(os.fsdecode(name)).write_text("The ferry left.")
    assert shell("logprobe score odd -o out.parquet --save out").status == 0
    assert lp.open("out").rows.file.tolist() == ["odd/caf\ufffd.txt", "odd/tea.txt"]


@pytest.mark.parametrize("verb", VERBS)
def test_a_binary_file_is_refused(shell, verb):
    Path("picture.dat").write_bytes(b"\x89PNG\r\n\x1a\n" + random.Random(0).randbytes(200_000))
    before = files_here()
    ran = shell(command(verb, "picture.dat"))
    assert ran.status == 2
    assert re.fullmatch(r"error: picture\.dat .*not text.*\n", ran.err)
    assert files_here() == before


@contextmanager
def without_privileges():
    """Root may write anywhere."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.mark.parametrize("verb", ALL_VERBS)
def test_a_read_only_folder_is_refused_before_a_model_is_loaded(shell, verb, monkeypatch):
    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", lambda *name, **more: pytest.fail("it was loaded"))
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "in.csv" if verb == "pairs" else "in.txt")
        text.write_text("good,bad\nGo.,Og.\n")
        assert shell(command(verb, str(text), f"{text}/out")).status == 2  # this also imports all that is needed
        os.chmod(folder, 0o555)
        os.chdir(folder)
        with without_privileges():
            ran = shell(command(verb, str(text), f"{folder}/out"))
    assert ran.status == 2
    assert re.fullmatch(rf"error: Can't write {folder}/out\S*: Permission denied\. Choose another place\.\n", ran.err)


@pytest.mark.parametrize("verb", ALL_VERBS)
def test_ctrl_c_leaves_the_old_output_and_the_same_command_then_works(shell, verb, monkeypatch, tmp_path_factory):
    import torch

    monkeypatch.setenv("LOGPROBE_CACHE", str(tmp_path_factory.mktemp("cache")))  # so that the probe's passes count
    for suffix in ("csv", "html", "json", "png"):
        Path(f"out.{suffix}").write_text("old")
    before, passes = files_here(), []

    def interrupt_in_time(module, args):
        passes.extend([1] * isinstance(module, torch.nn.Embedding))
        is_due = {"corpus": Path("out/part-000001.parquet"), "train": Path("out/checkpoint.safetensors")}.get(verb)
        if is_due.exists() if is_due else len(passes) > 4:
            signal.raise_signal(signal.SIGINT)

    with torch.nn.modules.module.register_module_forward_pre_hook(interrupt_in_time):
        ran = shell(command(verb))
    assert ran.status == 130
    after = files_here()
    assert {path: after[path] for path in before} == before
    assert [path for path in after.keys() - before.keys() if path.parts[0] != "out" or path.suffix == ".tmp"] == []
    assert shell(command(verb)).status == 0


@pytest.mark.parametrize(
    ("arguments", "last_output"),
    [("score corpus.txt --by token --format xlsx --plot out.svg", "out.svg"), (VERBS["train"], "OUT/loss.png")],
)
def test_a_closed_pipe_ends_quietly_and_spares_the_other_outputs(shell, arguments, last_output):
    reader, writer = os.pipe()
    os.close(reader)
    words = arguments.replace("INPUT", "corpus.txt").split()
    ran = subprocess.run([sys.executable, "-m", "logprobe", *words], stdout=writer, stderr=writer)
    os.close(writer)
    assert ran.returncode == 0
    assert Path(last_output).exists()


def test_ctrl_c_stops_a_busy_viewer_quietly(shell):
    command = [
        sys.executable,
        "-m",
        "logprobe",
        "view",
        "-m",
        "google-bert/bert-base-cased",
        "--no-browser",
        "--port=0",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as viewer:
        try:
            address, token = re.search(r"(127[\d.:]+).*token=([\w-]+)", viewer.stderr.readline()).groups()
            connection = HTTPConnection(address, timeout=120)
            body = json.dumps({"text": "the ferry " * 9000, "mask_probability": 1})
            connection.request(
                "POST", "/api/score", body, {"Content-Type": "application/json", "Authorization": f"Bearer {token}"}
            )
            events = connection.getresponse()
            assert b"Loading" in events.readline()
            events.readline()
            viewer.send_signal(signal.SIGINT)
            assert (viewer.communicate(timeout=120)[1], viewer.returncode) == ("", 130)
        finally:
            viewer.kill()


@pytest.mark.parametrize("verb", ["score", "pairs", "view"])
def test_an_argument_that_is_not_utf_8_is_refused(typed, verb):
    ran = typed([verb, "-m", "missing", *["-t", "Go"] * (verb != "view"), "-t", os.fsdecode(b"G\xff")])
    assert ran.status == 2
    assert "surrogate" in ran.err


def test_a_terminal_without_utf_8_gets_what_it_can_show():
    command = [sys.executable, "-m", "logprobe", "choose", "--help"]
    ran = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert ran.returncode == 0
    assert b"B?" in ran.stdout


def test_a_table_that_cannot_be_written_after_the_work_is_kept_elsewhere(shell, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    Path("long.txt").write_text(text := "theferry" * 5000)
    assert shell("logprobe score long.txt -m missing -o out.xlsx").err.endswith("32,767. Write csv or parquet.\n")
    ran = shell("logprobe score long.txt --by word -o out.xlsx")
    assert ran.status == 2
    assert not Path("out.xlsx").exists()
    assert pd.read_csv(re.search(r"The table is kept in (.*)\.\n", ran.err)[1]).word.tolist() == [text]


def test_a_wrong_position_is_refused_before_the_work(causal, monkeypatch):
    monkeypatch.setattr("logprobe.engine.protocol.Backend.read", lambda *plan, **more: pytest.fail("it was scored"))
    with pytest.raises(lp.LogprobeError, match="the position is 3, but the text has words 1 to 2"):
        lp.score(causal, lp.read(pd.DataFrame({"text": ["Dogs bark."], "at": [3]}), position="at"))


def test_the_command_line_names_options_by_their_flags(shell):
    assert shell("logprobe score -t Go --top-k -1").err.startswith("error: --top-k must be a whole number")
    assert shell("logprobe calibrate temperature -t Go --window 1").err.startswith("error: --window must be")
    message = "Pass trust_remote_code=True or bos=False. The model's 'a top_k b' in runs/top_k has n_unknown, top_k."
    assert with_flags(
        message, {name: "--" + name.replace("_", "-") for name in ("trust_remote_code", "bos", "top_k", "model")}
    ) == ("Pass --trust-remote-code or --no-bos. The model's 'a top_k b' in runs/top_k has n_unknown, --top-k.")
