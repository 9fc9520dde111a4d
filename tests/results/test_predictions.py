"""SyntaxGym's suites and their formulas."""

import pytest
from sample_files.readers import suite

import logprobe as lp
from logprobe.io.formats.formulas import Formula


@pytest.fixture
def read(tmp_path):
    def written(*formulas, name="suite.json", **options):
        (tmp_path / name).write_text(suite(*formulas, **options))
        return lp.read(tmp_path / name)

    return written


@pytest.mark.parametrize(
    ("typed", "holds"),
    [
        ("(1;%a%) < (2;%a%)", True),
        ("[(2;%a%) - (1;%a%)] - 1 = 0", True),
        ("5 - [2 - 1] > 3.5", True),
        ("5 - 2 - 1 > 3.5", False),
        ("(1;%a%) = 1.0009", True),
        ("(1;%a%) = 1.002", False),
        ("1 < 2 | 1 < 2 & 2 < 1", False),
        ("1 < 2 | [1 < 2 & 2 < 1]", True),
        ("((1;%a%) + -3) < -1.5", True),
        ("+".join(["1"] * 3000) + " = 3000", True),
    ],
    ids=range(10),
)
def test_formulas(typed, holds):
    assert Formula.parse(typed).holds(lambda region: float(region.number)) == holds


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("__import__('os').getcwd() > 0", "can't be read from"),
        ("[" * 2000 + "1 < 2" + "]" * 2000, "nested deeper"),
        ("-" * 2000 + "1 < 2", "nested deeper"),
        ("1 < 2 " * 2000, "longer than the limit"),
        ("[1 < 2", "lacks a closing"),
        ("1 < 2]", "goes on after its end"),
        ("(3;%match%)", "compares nothing"),
        ("1 & 2", "a number beside &"),
        ("1 < 2 < 3", "a comparison beside <"),
        ("1 <", "lacks a region"),
        ("(3;%macth%) < 1", "no item has that region"),
        ("(9;%match%) < 1", "no item has that region"),
    ],
    ids=range(12),
)
def test_a_bad_formula_is_refused_before_the_scoring(read, typed, message):
    with pytest.raises(lp.LogprobeError, match=f"Prediction 2 of .*{message}"):
        read("1 < 2", typed)


def test_predictions_item_by_item(causal, read, tmp_path):
    first_form = {"region_number": 3, "l_operand": "match", "relation": "greaterthan", "r_operand": "mismatch"}
    s = lp.score(causal, read("(2;%match%) = 0", first_form, "(*;%match%) < (*;%mismatch%)"))
    verb = s.rows.query("region_name == 'verb'").pivot(index="item_number", columns="condition_name").surprisal_bits
    whole = s.texts.logprob.to_numpy()
    found = s.predictions
    assert list(found.item_number) == [1, 2, 5]
    assert found.prediction_1.all()
    assert list(found.prediction_2) == list(verb["match"] > verb["mismatch"])
    assert list(found.prediction_3) == list(whole[::2] > whole[1::2])
    assert list(found.holds) == list(found.prediction_2 & found.prediction_3)
    s.save(tmp_path / "run")
    assert lp.open(tmp_path / "run").predictions.equals(found)


def test_the_mean_of_a_region(causal, read):
    rows = lp.score(causal, read()).rows
    mean = rows.surprisal_bits[0] / rows.n_tokens[0]
    assert rows.n_tokens[0] > 1
    assert lp.score(causal, read(f"(1;%match%) = {mean}", metric="mean")).predictions.holds[0]


def test_a_region_without_a_score_decides_nothing(causal, read):
    with pytest.warns(lp.LogprobeWarning, match="3 of the 3 items"):
        assert lp.score(causal, read("(1;%match%) > 0"), bos=False).predictions.holds.isna().all()


def test_each_suite_keeps_its_formulas(causal, read, tmp_path):
    read("1 < 2", name="a.json")
    read("1 < 2", "2 < 1", name="b.json")
    assert list(lp.score(causal, lp.read(tmp_path)).predictions.holds) == [True] * 3 + [False] * 3
