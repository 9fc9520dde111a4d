from pathlib import Path

import pandas as pd
import pytest
import tiny

import logprobe as lp

FIXTURES = Path(__file__).parent.parent / "fixtures"


@pytest.mark.filterwarnings("ignore:The context is cut")
def test_the_paragraph_has_the_settings_that_mattered_and_no_others(causal):
    plain = lp.score(causal, "Go on").methods()
    for phrase in ("start token <s>", "fitted whole", "without a correction", "in bits", f"logprobe {lp.__version__}"):
        assert phrase in plain
    for phrase in ("temperature", "Pimentel", "None", "joined", "windows"):
        assert phrase not in plain
    table = lp.read(pd.DataFrame({"item": 1, "word": tiny.STORY.split()}), column="word", group="item")
    full = lp.score(causal, table, context="Go.", window=16, bos=False, temperature=2, word_boundary=True).methods()
    for phrase in ("windows of 16 tokens, 8 tokens apart", "No start token", "temperature of 2", "joined", "'Go.'"):
        assert phrase in full
    assert "Pimentel, T., & Meister, C. (2024)" in full


def test_masked_models(masked):
    text = lp.score(masked, "the sea " * 20, window=16, mask_probability=0.5).methods()
    for phrase in ("Salazar, J.", "Kauf, C.", "50% of the tokens", "windows of 16"):
        assert phrase in text
    assert "start token" not in text
    assert "Kauf" not in lp.score(masked, "the sea", method="original").methods()


def test_saved_runs_of_every_version():
    first = lp.open(FIXTURES / "scores-v1").methods()
    assert "distilbert/distilgpt2 (revision 2290a62682d06624634c1f46a6ad5be0f47f38aa, float32)" in first
    assert "logprobe 0.1.0 (torch 2.13.0+cpu, transformers 5.27.1" in first
    assert "chat template" in lp.open(FIXTURES / "scores-v2").methods()


def test_another_engine_without_a_revision_or_a_start_token(causal):
    scores = lp.score(causal, "Go on")
    for name in ("revision", "start_token"):
        del scores.settings[name]
    scores.settings |= {"engine": "KenLM", "dtype": None, "versions": {"logprobe": "1.0", "kenlm": "0.3"}}
    assert "run by KenLM), using logprobe 1.0 (kenlm 0.3; Heafield, 2011)." in scores.methods()
    assert "Wolf" not in scores.methods()


def test_the_command_line_writes_it(cli):
    assert cli("score", "-t", "Go on", "--methods", "methods.txt", "--save", "run").status == 0
    assert Path("methods.txt").read_text() == lp.open("run").methods() + "\n"
    Path("a.txt").write_text("Go on")
    assert cli("score", "a.txt", "--methods", "a.txt").status == 2
    assert Path("a.txt").read_text() == "Go on"
