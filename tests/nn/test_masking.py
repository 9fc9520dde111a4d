import pytest
import tiny
import torch

import logprobe as lp
from logprobe.nn.masking import mask_tokens

TOKENIZER = tiny.masked_tokenizer()  # ids 0 to 4 are special, and 3 is the mask


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("probability", [0.15, 0.6])
def test_the_shares_are_berts(probability):
    ids = torch.randint(len(TOKENIZER), (400, 500), generator=seeded(1))
    before = ids.clone()
    inputs, labels = mask_tokens(ids, TOKENIZER, probability=probability, generator=seeded())
    chosen = labels != -100
    assert torch.equal(ids, before)
    assert torch.equal(labels[chosen], ids[chosen])
    assert torch.equal(inputs[~chosen], ids[~chosen])
    assert not chosen[ids < 5].any()
    assert chosen[ids >= 5].float().mean() == pytest.approx(probability, abs=0.005)
    assert (inputs == 3)[chosen].float().mean() == pytest.approx(0.8, abs=0.01)
    assert (inputs == ids)[chosen].float().mean() == pytest.approx(0.1, abs=0.01)
    assert set(inputs[chosen & (inputs != ids)].tolist()) == {3, *range(5, len(TOKENIZER))}


def test_a_generator_alone_decides():
    ids, state = torch.full((4, 50), 9), torch.get_rng_state()
    first, again, other = (torch.stack(mask_tokens(ids, TOKENIZER, generator=seeded(seed))) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_a_small_batch_still_has_a_loss(masked):
    inputs, labels = mask_tokens(torch.tensor([[0, 9, 10, 2]]), TOKENIZER, probability=1e-9, generator=seeded())
    assert (labels != -100).sum() == 1
    assert masked.module(inputs, labels=labels).loss.isfinite()
    assert mask_tokens(torch.tensor([0, 2, 1]), TOKENIZER)[1].tolist() == [-100] * 3


def test_mistakes_are_explained():
    with pytest.raises(lp.LogprobeError, match="no mask token"):
        mask_tokens(torch.tensor([9]), tiny.causal_tokenizer())
    with pytest.raises(lp.LogprobeError, match="not 15"):
        mask_tokens(torch.tensor([9]), TOKENIZER, probability=15)
    with pytest.raises(lp.LogprobeError, match="not list"):
        mask_tokens([9], TOKENIZER)
