"""What is held out, or given to validate on."""

import json

import pytest
import tiny

import logprobe as lp
from logprobe.training.examples import Prompted
from logprobe.training.split import split_of

TEXT = " ".join([tiny.STORY] * 5)
OTHER = "Nobody waved, and the old man slept at dawn."
BRIEF = {"width": 16, "heads": 2, "layers": 1, "context_length": 16, "steps": 4, "eval_every": 4, "progress": False}


@pytest.fixture
def parts(tmp_path):
    def split(examples, share=0.1, version=2):
        found = split_of(iter(examples), None, share, version, tmp_path)
        return list(found.training()), list(found.held_out())

    return split


def test_one_long_text_gives_its_end(parts):
    assert parts(["a" * 95 + "b" * 5]) == (["a" * 90], ["aaaaabbbbb"])


@pytest.mark.parametrize("length", [10, 100, 1000])
def test_each_of_two_files_is_trained_on(parts, length):
    training, _ = parts(["a" * 10_000, "b" * length])
    assert training[0] == "a" * 9000
    assert len(training[1]) >= 0.9 * length


def test_a_long_text_among_rows_is_cut(parts):
    training, held_out = parts([*["row"] * 1000, "b" * 100])
    assert (training[-1], held_out[-1], len(held_out)) == ("b" * 90, "b" * 10, 101)


@pytest.mark.parametrize("share", [0.1, 0.25, 0.7])
def test_rows_are_held_out_whole_from_every_stretch_and_of_every_kind(parts, share):
    rows = [f"{number:04}" for number in range(1000)]
    training, held_out = parts([" ", *rows, ""], share)
    assert sorted(training + held_out) == rows
    assert [sum(row[1] == digit for row in held_out) for digit in "0123456789"] == [round(100 * share)] * 10
    assert {row[-1] for row in held_out} == set("0123456789")


def test_the_choice_is_part_of_the_format(parts):
    """A stopped run makes its tokens again by it."""
    rows = [f"{number:03}" for number in range(40)]
    assert parts(rows)[1] == ["008", "018", "024", "037"]
    assert parts(rows, version=1)[1] == rows[36:]


def test_an_answer_is_never_cut_from_its_prompt(parts):
    rows = [Prompted(f"{number} ", "x" * 500) for number in range(3)]
    training, held_out = parts(rows)
    assert (len(held_out), {*training, *held_out}) == (1, set(rows))


def test_with_validation_texts_nothing_is_held_out(tmp_path):
    (tmp_path / "other.txt").write_text(OTHER)
    model = lp.train(TEXT, tmp_path / "run", validation=tmp_path / "other.txt", **BRIEF)
    assert (tmp_path / "run/tokens/training.ids").stat().st_size == 2 * len(TEXT)
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert last["validation_loss"] == pytest.approx(lp.score(model, OTHER).summary["cross_entropy"], abs=1e-4)
    for other in (OTHER[1:], None):
        with pytest.raises(lp.LogprobeError, match="another run, with other validation text"):
            lp.train(TEXT, tmp_path / "run", validation=other, **BRIEF)


@pytest.mark.parametrize(
    ("texts", "note"), [([TEXT, OTHER], "also trained on"), ([Prompted("Go ", "on")], "have no prompts")]
)
def test_validation_texts_that_would_mislead_are_noted(texts, note, tmp_path):
    with pytest.warns(lp.LogprobeWarning, match=note):
        split_of(texts, [OTHER], 0.1, 2, tmp_path)
