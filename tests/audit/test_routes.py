"""Models with several inputs or outputs: a leak through any is found, and what may be seen whole is no alarm."""

from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import logprobe as lp

T = 8
CAUSAL = nn.Transformer.generate_square_subsequent_mask(T)
Pair = namedtuple("Pair", "logits value")


@dataclass(frozen=True)
class Both:
    logits: torch.Tensor
    value: torch.Tensor


def ahead(x):
    return F.pad(x[:, 1:], (0, 0, 0, 1))


def features(length=T, width=T):
    """As wide as long, so that sizes alone can't tell which axis is time."""
    return torch.randn(2, length, width)


def route(result):
    return result.checks.query("leaks")[["input", "output"]].values.tolist()[0]


@pytest.mark.parametrize("peek", [ahead, lambda x: x.mean(1, keepdim=True), lambda x: x.flip(1)])
@pytest.mark.parametrize(
    ("wrap", "pack", "name"),
    [
        (lambda f: f, lambda x, y: (x, y), "extra"),
        (lambda f: f, lambda x, y: {"x": x, "extra": y}, "extra"),
        (lambda f: lambda batch: f(**batch), lambda x, y: ({"x": x, "extra": y},), "batch.extra"),
        (lambda f: lambda batch: f(batch.logits, batch.value), Both, "batch.value"),
        (lambda f: lambda both: f(*both), lambda x, y: [x, y], "both[1]"),
        (lambda f: lambda *both: f(*both), lambda x, y: (x, y), "example[1]"),
    ],
)
def test_a_leak_through_the_second_input(peek, wrap, pack, name):
    example = pack(features(), features())
    assert route(lp.audit(wrap(lambda x, extra: x + peek(extra)), example)) == [name, "output"]
    assert not lp.audit(wrap(lambda x, extra: x + extra.cumsum(1)), example).leaks


@pytest.mark.parametrize(
    ("extra", "as_features"),
    [
        (lambda: torch.randint(9, (2, T)), lambda y: y[..., None]),
        (lambda: torch.rand(2, T) > 0.5, lambda y: y[..., None].float()),
        (lambda: torch.randn(2, 3, T), lambda y: y.mT),
        (lambda: torch.randn(T, 3), lambda y: y[None]),
        (lambda: torch.randn(2, T, 3).numpy(), torch.from_numpy),
    ],
)
def test_second_inputs_of_other_types_and_layouts(extra, as_features):
    example = features(width=3), extra()
    assert lp.audit(lambda x, y: x + ahead(as_features(y)), example).reach == 1
    assert not lp.audit(lambda x, y: x + as_features(y), example).leaks


@pytest.mark.parametrize(
    ("pack", "name"),
    [
        (lambda x, y: (x, y), "output[1]"),
        (lambda x, y: {"value": y, "logits": x}, "output.value"),
        (lambda x, y: (x.sum(), x, [x, y.sum(-1)]), "output[2][1]"),
        (lambda x, y: (x, y[..., :3].mT), "output[1]"),
        (lambda x, y: (x, torch.stack([x, y])), "output[1]"),
        (lambda x, y: (x[..., :3].mean(1), y), "output[1]"),
        (Both, "output.value"),
        (Pair, "output.value"),
    ],
)
def test_a_leak_through_the_second_output(pack, name):
    result = lp.audit(lambda x: pack(x, ahead(x)), features())
    assert (route(result), result.reach, result.dependence[0, 1] > 0) == (["x", name], 1, True)
    assert f"from input x to {name}" in repr(result)
    assert not lp.audit(lambda x: pack(x, x.cumsum(1)), features()).leaks


def test_the_layer_behind_a_second_output():
    heads = nn.ModuleDict({"policy": nn.Linear(T, 3), "value": nn.LayerNorm([T, T])})
    assert lp.audit(lambda x: (heads["policy"](x), heads["value"](x)), features()).layer == "LayerNorm"


@pytest.mark.parametrize("one_length", [False, True])
def test_states_and_attention_weights_are_listed(one_length):
    lstm = nn.LSTM(T, T, 2, batch_first=True)

    def model(x, state):
        assert x.shape[1] == T or not one_length
        hidden, state = lstm(x, state)
        scores = (hidden @ hidden.mT)[:, None]
        return hidden, state, scores, hidden.sum(-1).softmax(1), hidden.mean()

    state = torch.randn(2, 2, T), torch.randn(2, 2, T)
    result = lp.audit(model, (features(), state))
    assert not result.leaks
    outputs = {"output[1][0]", "output[1][1]", "output[2]", "output[3]", "output[4]"}
    assert outputs | {"input state[0]", "input state[1]"} <= set(result.untried)
    assert "output[3] (adds up to 1 over time" in repr(result)


def test_a_vector_for_each_row_is_not_time():
    result = lp.audit(lambda x, style: x + style[:, None], (features(), torch.randn(2, T)))
    assert (result.leaks, result.untried["input style"]) == (False, f"no time axis of {T} positions")


def test_an_input_that_cannot_be_changed_is_listed():
    def model(x, order):
        assert (order.diff() > 0).all(), "not sorted"
        return x + order[..., None]

    result = lp.audit(model, (features(), torch.arange(T).expand(2, T)))
    assert result.untried["output from input order"] == "the model failed: not sorted"


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.GRU(T, T, batch_first=True, bidirectional=True)
        self.decoder = nn.GRU(T, T, batch_first=True)

    def forward(self, x, y):
        return self.decoder(y, self.encoder(x)[1][:1])[0]


@pytest.mark.parametrize("length", [T, T + 3])
def test_a_source_may_be_seen_whole(length):
    transformer = nn.Transformer(T, 2, 1, 1, 16, batch_first=True)
    source = features(length)
    target = features()
    padded = torch.arange(length) >= torch.tensor([[length], [5]])
    masks = {"tgt_mask": CAUSAL, "src_key_padding_mask": padded, "memory_key_padding_mask": padded}
    results = {
        "src": lp.audit(transformer, {"src": source, "tgt": target} | masks),
        "memory": lp.audit(transformer.decoder, (target, source, CAUSAL)),
        "a": lp.audit(lambda a, b: transformer(a, b, tgt_mask=CAUSAL), (source, target)),
        "keys": lp.audit(lambda x, keys: (x @ keys.mT).softmax(-1) @ keys, (target, source)),
        "x": lp.audit(Recurrent(), (source, target)),
    }
    for name, result in results.items():
        assert not result.leaks
        assert f"input {name}" in result.untried
    assert lp.audit(transformer, (source, target)).layer == "decoder.layers.0.self_attn"


def test_a_name_alone_does_not_make_a_source():
    assert lp.audit(lambda x, memory: x + ahead(memory), (features(), features())).reach == 1
    assert lp.audit(lambda src, target: ahead(src) + target, (features(), features())).reach == 1


def test_advice_allows_that_an_input_of_any_length_is_a_source():
    result = lp.audit(lambda x, z: x + z.mean(1, keepdim=True), (features(), features()))
    assert result.fix.startswith("If z is a source that the model may see whole, nothing is wrong")
