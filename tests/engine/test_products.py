"""Products through oneDNN give the plain path's numbers, keep little memory, and never use an old weight."""

from types import SimpleNamespace

import oracle
import pytest
import tiny
import torch
from numpy.testing import assert_allclose
from tiny import STORY
from torch.nn.utils import prune

import logprobe as lp
from logprobe.engine.torch import fast_layers, products

TEXTS = [f"{word} {STORY}" for word in STORY.split()[:40]]
pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.fixture
def packed(monkeypatch):
    """Turns the products on, and gives the shapes of the weights that have been packed."""
    if tiny.DEVICE.type != "cpu":
        pytest.skip("oneDNN is for the CPU")
    monkeypatch.setenv("LOGPROBE_PRODUCTS", "onednn")
    assert products.use_onednn(torch.float32), "torch's private operators have changed"
    shapes = []
    pack = products._pack
    monkeypatch.setattr(products, "_pack", lambda weight: shapes.append(tuple(weight.shape)) or pack(weight))
    return shapes


@pytest.mark.parametrize("family", ["gpt2", "llama", "phi", "cohere", "mamba"])
def test_causal(packed, family, monkeypatch):
    model = lp.load(tiny.module(family), tokenizer=tiny.causal_tokenizer())
    options = {"entropy": True, "rank": True, "top_k": 2, "word_boundary": True, "temperature": 0.8}
    scores = lp.score(model, TEXTS, **options)
    assert packed
    assert "oneDNN products" in scores.settings["engine"]
    expected = oracle.causal(model.module, model.tokenizer, TEXTS[7], temperature=0.8)
    assert_allclose(oracle.logprobs(scores, 7), expected, atol=2e-4)
    monkeypatch.setenv("LOGPROBE_PRODUCTS", "torch")
    plain = lp.score(model, TEXTS, **options)
    assert_allclose(scores.tokens.entropy_bits, plain.tokens.entropy_bits, atol=2e-4)
    assert_allclose(scores.words.logprob_corrected, plain.words.logprob_corrected, atol=5e-4)


def test_masked_and_two_models_in_step(packed, masked, causal):
    expected = oracle.masked(masked.module, masked.tokenizer, STORY[:60])
    assert_allclose(oracle.logprobs(lp.score(masked, STORY[:60])), expected, atol=2e-4)
    assert packed
    other = lp.load(tiny.module("gpt2", noise=0.2), tokenizer=causal.tokenizer)
    found = lp.compare([causal, other], TEXTS).scores[1]
    assert_allclose(oracle.logprobs(found, 3), oracle.causal(other.module, other.tokenizer, TEXTS[3]), atol=2e-4)


def test_a_weight_that_a_hook_makes_for_each_pass_is_not_kept(packed):
    """Its address goes to another layer's weight in the next pass."""
    module = tiny.module("llama")
    for layer in module.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            prune.l1_unstructured(layer, "weight", 0.3)
    model = lp.load(module, tokenizer=tiny.causal_tokenizer())
    scores = lp.score(model, [text + STORY for text in TEXTS])
    assert 0 < len(packed) <= 2 * 2  # the head's blocks alone
    assert_allclose(oracle.logprobs(scores, 7), oracle.causal(module, model.tokenizer, TEXTS[7] + STORY), atol=2e-4)


def test_each_weight_is_packed_once_a_run_and_no_change_is_missed(packed):
    model = lp.load(tiny.module("gpt2"), tokenizer=tiny.causal_tokenizer())
    lp.score(model, TEXTS * 2 + [text[1:] for text in TEXTS])
    assert 8 + 2 <= len(packed) <= 2 * (8 + 2)  # layers and blocks of the head, which two lanes may reach at once
    model.module.transformer.h[0].mlp.c_fc.weight.data[3, 5] += 5
    expected = oracle.causal(model.module, model.tokenizer, TEXTS[0])
    assert_allclose(oracle.logprobs(lp.score(model, TEXTS)), expected, atol=2e-4)


def test_a_large_model_keeps_no_packed_weight(packed, causal, monkeypatch):
    monkeypatch.setattr(products, "MOST_KEPT", 1000)
    monkeypatch.setattr(products.Products, "kept_linear", None)
    expected = oracle.causal(causal.module, causal.tokenizer, TEXTS[0])
    assert_allclose(oracle.logprobs(lp.score(causal, TEXTS)), expected, atol=2e-4)
    assert packed


def test_without_the_operators_the_plain_path_runs(causal, monkeypatch):
    monkeypatch.setenv("LOGPROBE_PRODUCTS", "onednn")
    monkeypatch.setattr(products, "_pack", lambda weight: torch.ops.mkldnn.no_such_operator(weight))
    monkeypatch.setattr(products, "_works", products._works.__wrapped__)
    scores = lp.score(causal, TEXTS)
    assert "oneDNN" not in scores.settings["engine"]
    assert_allclose(oracle.logprobs(scores), oracle.causal(causal.module, causal.tokenizer, TEXTS[0]), atol=2e-4)


@pytest.mark.parametrize(("gain", "is_used"), [(2.0, True), (1.1, False)])
def test_the_trial_decides_once_for_a_machine(gain, is_used, monkeypatch, tmp_path):
    trials = []
    monkeypatch.delenv("LOGPROBE_PRODUCTS")
    monkeypatch.setenv("LOGPROBE_CACHE", str(tmp_path))
    monkeypatch.setattr(products, "_speedup", products._speedup.__wrapped__)
    monkeypatch.setattr(products, "_measure_speedup", lambda dtype: trials.append(dtype) or gain)
    assert [products.use_onednn(torch.float32) for _ in range(2)] == [is_used] * 2
    assert len(trials) == 1


@pytest.mark.parametrize(("family", "config"), [("gpt2", {}), ("llama", {"num_key_value_heads": 2})])
def test_causal_attention_in_blocks(family, config, monkeypatch):
    model = lp.load(tiny.module(family, **config).cpu(), tokenizer=tiny.causal_tokenizer())
    text = " ".join([STORY] * 4)
    expected = oracle.causal(model.module, model.tokenizer, text)
    assert len(expected) in fast_layers._BLOCKED_LENGTHS
    assert_allclose(oracle.logprobs(lp.score(model, text)), expected, atol=2e-4)
    monkeypatch.setattr(fast_layers, "math", SimpleNamespace(inf=0))  # which shows that the blocks were what ran
    assert abs(oracle.logprobs(lp.score(model, text)) - expected).max() > 0.01


def test_only_llamas_own_mlp_runs_in_place():
    from transformers.models.llama.modeling_llama import LlamaMLP

    class Clamped(LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=70)) * self.up_proj(x))

    module = tiny.module("qwen2", num_hidden_layers=3, num_key_value_heads=2, mlp_bias=False)
    module.model.layers[1].mlp = Clamped(module.config)
    module.model.layers[2].mlp.gate_proj.register_forward_hook(lambda *call: None)
    fast_layers.fuse_layers(module)
    assert [type(block.mlp).__name__ for block in module.model.layers] == ["GatedMlp", "Clamped", "Qwen2MLP"]
