"""The probe's verdicts are kept on disk for a model as it is stored, and for no other."""

import oracle
import pytest
import tiny
from numpy.testing import assert_allclose

import logprobe as lp
from logprobe.engine.torch import backend

TEXTS = ["The ferry left", "The ferry sank"]


@pytest.fixture
def probed(monkeypatch, tmp_path):
    monkeypatch.setenv("LOGPROBE_CACHE", str(tmp_path / "cache"))
    names = []
    probe = backend.exact_shortcuts
    monkeypatch.setattr(backend, "exact_shortcuts", lambda each: names.append(each.name) or probe(each))
    return names


def test_a_second_load_is_not_probed(probed, causal_folder, monkeypatch):
    first, second = (lp.score(causal_folder, TEXTS) for _ in range(2))
    assert len(probed) == 1
    assert second.settings == first.settings
    assert second.tokens.equals(first.tokens)
    lp.score(lp.load(causal_folder, dtype="bfloat16"), TEXTS)
    monkeypatch.setattr("logprobe.engine.torch.digests.transformers.__version__", "6.0")
    lp.score(causal_folder, TEXTS)
    assert len(probed) == 3


@pytest.mark.parametrize("change", ["hook", "setting", "weights"])
def test_a_model_that_is_changed_before_its_first_score_is_probed(probed, causal_folder, change):
    lp.score(causal_folder, TEXTS)
    model = lp.load(causal_folder)
    if change == "hook":
        model.module.lm_head.register_forward_hook(lambda _, args, logits: 3 * logits)
    elif change == "setting":
        model.module.transformer.ln_f.eps = 1.0
    else:
        model.module.transformer.ln_f.weight.data *= 2
    found = oracle.logprobs(lp.score(model, TEXTS))
    assert_allclose(found, oracle.causal(model.module, tiny.causal_tokenizer(), TEXTS[0]), atol=2e-4)
    assert len(probed) == 2


def test_a_damaged_or_unwritable_cache_costs_only_time(probed, causal_folder, tmp_path, monkeypatch):
    expected = lp.score(causal_folder, TEXTS).tokens
    for file in (tmp_path / "cache").iterdir():
        file.write_text(file.read_text().replace("padded", "equal").replace("[", "{", 1))
    assert lp.score(causal_folder, TEXTS).tokens.equals(expected)
    monkeypatch.setenv("LOGPROBE_CACHE", str(causal_folder / "config.json" / "cache"))
    assert lp.score(causal_folder, TEXTS).tokens.equals(expected)
    assert len(probed) == 3
