import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
from numpy.testing import assert_allclose
from tiny import STORY

import logprobe as lp

WORDS = STORY.split()
REFERENCE = [" ".join(WORDS[i : i + 3 + i % 12]) for i in range(30)]


@pytest.fixture(scope="module")
def calibration(causal):
    return lp.fit_length(lp.score(causal, REFERENCE))


def test_a_saved_calibration_gives_the_same_figures_in_the_users_rows(causal, calibration, tmp_path):
    calibration.save(tmp_path / "fit.json")
    table = pd.DataFrame({"text": ["The keys", "", "She drank tea"], "percentile": "mine"})
    rows = lp.score(causal, lp.read(table, column="text"), calibration=tmp_path / "fit.json").rows
    applied = calibration.apply(lp.score(causal, table.text))
    assert_allclose(rows[["perplexity_adjusted", "lp_percentile"]], applied[["perplexity_adjusted", "percentile"]])
    assert applied.percentile.isna().tolist() == [False, True, False]
    assert len(calibration.plot().axes) == 1


def test_other_models_and_settings_are_refused(causal, calibration):
    retrained = lp.load(tiny.module("gpt2", noise=0.2), tokenizer=causal.tokenizer)
    for model, options, message in [
        (retrained, {}, "weights of the model"),
        (causal, {"bos": False}, "bos was True and is now False"),
        (causal, {"context": "Then"}, "context was None"),
        (causal, {"bias_scale": 0.5}, "bias_scale was 1.0"),
    ]:
        with pytest.raises(lp.LogprobeError, match=message):
            lp.score(model, "Go", calibration=calibration, **options)


def test_one_model_under_another_name_is_accepted(causal_folder, calibration):
    assert calibration.apply(lp.score(causal_folder, "Go")).percentile.notna().all()


def test_a_masked_fit_flags_lengths_that_it_has_not_seen(masked):
    fit = lp.fit_length(lp.score(masked, REFERENCE))
    with pytest.warns(lp.LogprobeWarning, match="flags 2 texts") as notes:
        applied = fit.apply(lp.score(masked, ["the", REFERENCE[5], STORY, ""]))
    assert (notes[0].message.kind, notes[0].message.count) == ("outside the fit", 2)
    assert applied.outside_fit.tolist() == [True, False, True, False]
    with pytest.raises(lp.LogprobeError, match="every token scored"):
        fit.apply(lp.score(masked, STORY, mask_probability=0.5))


def test_format_version_1(distilgpt2, tmp_path):
    path = Path(__file__).parent.parent / "fixtures" / "length-v1.json"
    texts = lp.score(distilgpt2, "The keys are here.", calibration=path).texts
    curve = json.loads(path.read_text())["curve"]
    expected = curve["expected"][curve["lengths"].index(5)]
    assert texts.perplexity_adjusted[0] == pytest.approx(texts.perplexity[0] * np.exp(curve["level"] - expected))
    for content, message in [
        (path.read_text().replace('"version": 1', '"version": 2'), "Upgrade"),
        ("[]", "Can't read"),
    ]:
        (tmp_path / "fit.json").write_text(content)
        with pytest.raises(lp.LogprobeError, match=message):
            lp.Calibration.open(tmp_path / "fit.json")


def test_an_end_token_is_fitted_by_length_and_single_words_will_do(causal):
    assert lp.fit_length(lp.score(causal, REFERENCE, eos=True)).summary["shortest"] > 3
    assert (
        lp.fit_length(lp.score(causal, [*"abcdefghijklmnopqrst", *["The keys are here"] * 3])).summary["longest"] == 4
    )


def test_a_run_without_tokens_is_fitted_by_length(causal):
    scores = lp.score(causal, REFERENCE)
    fit = lp.fit_length(lp.Scores.from_texts(scores.texts, scores.rows, scores.settings))
    assert "position_surprisal_bits" not in fit.curve
    assert fit.apply(lp.score(causal, REFERENCE[5])).percentile.notna().all()
