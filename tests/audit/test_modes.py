"""Leaks that show on one of torch's paths alone, and torch's global settings."""

import pytest
import tiny
import torch
from torch import nn
from torch.nn import functional as F

import logprobe as lp

T = 6
FUTURE = torch.ones(T, T).triu(1)


def layer():
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("build", [layer, lambda: nn.TransformerEncoder(layer(), 2)])
def test_a_float_mask_of_ones_leaks_outside_the_fast_path(build, frozen):
    model = build().eval().requires_grad_(not frozen)
    x = torch.randn(2, T, 8)
    with torch.no_grad():
        result = lp.audit(model, (x, FUTURE), training=False)
    assert result.checks.query("leaks")[["check", "mode"]].values.tolist() == [["future", "gradients"]]
    assert result.layer.endswith("self_attn")
    assert "float mask of ones and zeros. That is added" in result.fix
    assert torch.backends.mha.get_fastpath_enabled()
    for mask in (FUTURE.bool(), nn.Transformer.generate_square_subsequent_mask(T)):
        assert not lp.audit(model, (x, mask)).leaks


def test_the_float_mask_is_named_wherever_it_is_given():
    attention = nn.MultiheadAttention(8, 2, batch_first=True)
    x = torch.randn(2, T, 8)
    padded = (torch.arange(T) < torch.tensor([[0], [2]])).float()
    causal = nn.Transformer.generate_square_subsequent_mask(T)
    results = [
        lp.audit(lambda x: attention(x, x, x, attn_mask=FUTURE), x),
        lp.audit(lambda x: F.scaled_dot_product_attention(x, x, x, 1 - FUTURE), x),
        lp.audit(layer(), {"src": x, "src_mask": causal, "src_key_padding_mask": padded.flip(1).roll(-2, 1)}),
    ]
    assert ["ones and zeros" in result.fix for result in results] == [True] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_leak_on_the_fast_path_alone(dtype):
    model = layer().to(dtype)
    hides_nothing = torch.zeros(T, T, dtype=torch.bool)  # only the other path takes is_causal at its word
    result = lp.audit(lambda x: model(x, hides_nothing, is_causal=True), torch.randn(2, T, 8, dtype=dtype))
    assert result.checks.query("leaks")[["check", "mode"]].values.tolist() == [["future", "evaluation"]]


def test_the_callers_switch_stays_off():
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        result = lp.audit(layer(), (torch.randn(2, T, 8), FUTURE), training=False)
        assert not torch.backends.mha.get_fastpath_enabled()
    finally:
        torch.backends.mha.set_fastpath_enabled(True)
    assert "ones and zeros" in result.fix


def test_code_that_asks_for_gradients():
    result = lp.audit(lambda x: x.flip(1) if torch.is_grad_enabled() else x, torch.randn(2, T))
    assert (result.reach, "is_grad_enabled" in result.fix) == (T - 1, True)


def test_a_model_that_fails_with_gradients_still_leaves_the_fast_path():
    model = layer()
    result = lp.audit(lambda x: torch.from_numpy(model(x, FUTURE).numpy()), torch.randn(2, T, 8), training=False)
    assert result.leaks
    assert "numpy" in result.untried["gradients"]


def test_a_buffer_keeps_no_graph_of_the_audits():
    class Remembers(nn.Linear):
        def forward(self, x):
            output = super().forward(x)
            self.last.copy_(output[0, 0])
            return output

    model = Remembers(3, 3)
    model.register_buffer("last", torch.zeros(3))
    lp.audit(model, torch.randn(2, T, 3))
    assert (model.last.requires_grad, model.last.tolist()) == (False, [0, 0, 0])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_another_default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        ids = torch.randint(50, (2, 16))
        assert not lp.audit(tiny.module("llama"), ids).leaks
        assert lp.audit(tiny.module("bert", masked=True), ids).reach == 15
        assert lp.audit(nn.Embedding(50, 4), ids, labels=ids).leaks
        assert lp.audit(layer(), (torch.randn(2, T, 8), FUTURE.to(dtype)), training=False).leaks
        assert not lp.audit(layer(), (torch.zeros(2, T, 8), FUTURE.bool())).leaks
        assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_audits_own_float64_stays_off_the_default_device():
    x = torch.randn(2, T)
    documents = torch.tensor([0, 0, 0, 1, 1, 1])
    with torch.device("meta"):
        result = lp.audit(lambda x: x.cumsum(1), x, labels=x, documents=documents)
    assert result.checks.query("leaks").check.tolist() == ["documents", "labels"]


def test_no_pass_in_float64_on_a_device_that_has_none(monkeypatch):
    seen = set()

    def faint(x):
        output = x + 3e-4 * x.roll(-1, 1)
        seen.add(output.dtype)
        return output

    x = torch.randn(2, T)
    assert lp.audit(faint, x).checks.in_float64.all()
    seen.clear()
    monkeypatch.setattr("logprobe.lab.audit.model._WITHOUT_FLOAT64", "cpu")
    assert lp.audit(faint, x).reach == 1
    assert seen == {torch.float32}
