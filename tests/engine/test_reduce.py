import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from logprobe.engine.protocol import OutputRequest
from logprobe.engine.reduce import GivenLogits, reduce, reduce_models
from logprobe.engine.torch.head import LinearLogits

POSITIONS, SIZE = 1100, 3500  # enough for four blocks


@pytest.mark.parametrize("given_as", ["layer", "torch", "numpy"])
@pytest.mark.parametrize(("temperature", "offset"), [(1.0, 0), (0.05, 0), (2.5, 0), (1.0, 1000)])
@pytest.mark.parametrize("reads", [POSITIONS, 2500])
def test_blocks_give_what_the_whole_softmax_does(given_as, temperature, offset, reads):
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    layer, features = torch.nn.Linear(16, SIZE).requires_grad_(False), 6 * torch.randn(POSITIONS, 16)
    layer.bias += offset
    position = np.arange(reads) % POSITIONS
    target, classes = random.integers(SIZE, size=reads), random.integers(2, size=SIZE - 40)
    classes[7] = 2
    logits = {
        "layer": LinearLogits.of(layer, features, temperature),
        "torch": GivenLogits(layer(features), temperature),
        "numpy": GivenLogits(layer(features).numpy(), temperature),
    }[given_as]
    found = reduce(logits, position, target, OutputRequest(temperature, True, True, 5, classes))
    found = {name: torch.as_tensor(values) for name, values in found.items()}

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


@pytest.mark.parametrize("library", [torch, np])
def test_tokens_that_the_model_rules_out(library):
    values = library.full((POSITIONS, SIZE), -np.inf, dtype=library.float32)
    values[:, -4:] = 0
    found = reduce(GivenLogits(values, 1.0), np.array([0, 1]), np.array([SIZE - 1, 0]), OutputRequest(entropy=True))
    assert_allclose(found["logprob"], [-np.log(4), -np.inf], atol=1e-6)
    assert_allclose(found["entropy"], np.log(4), atol=1e-6)


@pytest.mark.parametrize("convert", [torch.as_tensor, np.asarray])
def test_two_models_of_different_widths(convert):
    torch.manual_seed(0)
    wide, narrow = 3 * torch.randn(6, 50), 3 * torch.randn(6, 40)
    narrow[5, 0] = -torch.inf
    position, target, classes = np.arange(6), np.array([1, 2, 3, 4, 5, 0]), np.arange(40) % 2

    def read(**request):
        models = [GivenLogits(convert(wide)), GivenLogits(convert(narrow))]
        return reduce_models(models, position, target, OutputRequest(**request))

    p, q = wide[:, :40].log_softmax(1), narrow.log_softmax(1)
    found = read(versus=("the other",), classes=classes)
    assert_allclose(found["kl"], np.c_[np.zeros(6), (p.exp() * (p - q)).sum(1)], atol=1e-5)
    assert_allclose(found["logprob"][:, 1], q[position, target], atol=1e-5)
    assert_allclose(found["top"], np.c_[wide.argmax(1), narrow.argmax(1)])
    assert_allclose(found["class_logprobs"][:, 1, 1], q[:, 1::2].logsumexp(1), atol=1e-5)
    found = read(reference="the other")
    assert_allclose(found["cross_entropy"], -(q.exp() * wide.log_softmax(1)[:, :40]).sum(1), atol=1e-5)
    assert_allclose(found["reference_logprob"], q[position, target], atol=1e-5)
    found = read(temperatures=np.array([2.0, 0.5]))
    assert_allclose(found["logprob"], (wide / 2).log_softmax(1)[position, target], atol=1e-5)
    assert_allclose(found["confidence"][:, 1], (2 * wide).log_softmax(1).amax(1), atol=1e-5)
