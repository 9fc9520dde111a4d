import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from logprobe.engine.protocol import OutputRequest
from logprobe.engine.torch.head import GivenLogits, LinearLogits
from logprobe.engine.torch.reduce import reduce

POSITIONS, SIZE = 1100, 3500  # enough for four blocks


@pytest.mark.parametrize("linear", [True, False])
@pytest.mark.parametrize(("temperature", "offset"), [(1.0, 0), (0.05, 0), (2.5, 0), (1.0, 1000)])
@pytest.mark.parametrize("reads", [POSITIONS, 2500])
def test_blocks_give_what_the_whole_softmax_does(linear, temperature, offset, reads):
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    layer, features = torch.nn.Linear(16, SIZE).requires_grad_(False), 6 * torch.randn(POSITIONS, 16)
    layer.bias += offset
    position = np.arange(reads) % POSITIONS
    target, classes = random.integers(SIZE, size=reads), random.integers(2, size=SIZE - 40)
    classes[7] = 2
    logits = LinearLogits.of(layer, features, temperature) if linear else GivenLogits(layer(features), temperature)
    found = reduce(logits, position, target, OutputRequest(temperature, True, True, 5, classes))

    whole = (layer(features).double() / temperature).log_softmax(-1)[position]
    expected = whole[np.arange(reads), target]
    assert_allclose(found["logprob"], expected, atol=1e-3)
    assert_allclose(found["entropy"], -(whole.exp() * whole).sum(1), atol=1e-3)
    assert (found["rank"] >= 1 + (whole > expected[:, None] + 1e-3).sum(1)).all()
    assert (found["rank"] <= (whole > expected[:, None] - 1e-3).sum(1)).all()
    assert_allclose(found["top_logprobs"], whole.topk(5).values, atol=1e-3)
    assert_allclose(whole.gather(1, found["top_ids"]), found["top_logprobs"], atol=1e-3)
    for label in range(3):
        mass = whole[:, np.pad(classes, (0, 40)) == label].logsumexp(1)
        assert_allclose(found["class_logprobs"][:, label], mass, atol=1e-3)


def test_tokens_that_the_model_rules_out():
    values = torch.full((POSITIONS, SIZE), -torch.inf)
    values[:, -4:] = 0
    found = reduce(GivenLogits(values, 1.0), np.array([0, 1]), np.array([SIZE - 1, 0]), OutputRequest(entropy=True))
    assert_allclose(found["logprob"], [-np.log(4), -np.inf], atol=1e-6)
    assert_allclose(found["entropy"], np.log(4), atol=1e-6)
