"""One identity serves calibrations, corpus runs and what the back end has learned."""

import copy

import pytest
import samples
import tiny
import torch

import logprobe as lp
from logprobe.engine.protocol import backend_of
from logprobe.engine.torch import backend, digests

TEXTS = samples.sentences(24, 5)


def loaded(module=None, tokenizer=None):
    return lp.load(module or tiny.module("gpt2"), tokenizer=tokenizer or tiny.causal_tokenizer())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_weight_and_every_rearrangement_counts(dtype):
    layer = torch.nn.Linear(257, 64).to(tiny.DEVICE, dtype)
    changes = [
        lambda weight: weight[0, 0].neg_(),
        lambda weight: weight[-1, -1].mul_(2),
        lambda weight: weight.copy_(weight.roll(1, 0)),
        lambda weight: weight.copy_(weight.roll(4, 1)),
        lambda weight: weight.neg_(),
    ]
    found = {digests.weights_digest(layer), digests.weights_digest(copy.deepcopy(layer))}
    for change in changes:
        other = copy.deepcopy(layer)
        change(other.weight.data)
        found.add(digests.weights_digest(other))
    assert len(found) == 1 + len(changes)


def test_it_is_the_same_in_a_folder(causal, causal_folder):
    assert backend_of(lp.load(causal_folder)).identity() == backend_of(causal).identity()


def test_a_calibration_refuses_what_a_corpus_run_refuses(causal):
    calibration = lp.fit_length(lp.score(causal, TEXTS))
    nudged = tiny.module("gpt2")
    nudged.transformer.wpe.weight.data[200, 3] += 1e-3
    swapped = tiny.module("gpt2")
    swapped.transformer.h = swapped.transformer.h[::-1]
    lowered = tiny.causal_tokenizer()
    lowered.backend_tokenizer.normalizer = tiny.normalizers.Lowercase()
    others = {
        "weights": loaded(nudged),
        "weights of": loaded(swapped),
        "tokenizer": loaded(tokenizer=lowered),
        "layer_norm_epsilon was": loaded(tiny.module("gpt2", layer_norm_epsilon=0.1)),
    }
    for message, other in others.items():
        with pytest.raises(lp.LogprobeError, match=message):
            lp.score(other, TEXTS, calibration=calibration)
    assert lp.score(loaded(), TEXTS, calibration=calibration).texts.percentile.notna().all()


def test_scores_without_an_identity_are_known_by_their_fingerprint(causal):
    scores = lp.score(causal, TEXTS)
    calibration = lp.fit_length(scores)
    del scores.settings["identity"]
    assert calibration.apply(scores).percentile.notna().all()
    with pytest.raises(lp.LogprobeError, match="weights"):
        lp.fit_length(scores).apply(lp.score(loaded(tiny.module("gpt2", noise=0.1)), TEXTS))


def test_a_model_is_probed_once_and_again_when_it_has_changed(monkeypatch):
    probes = []
    monkeypatch.setattr(
        backend, "exact_shortcuts", lambda own, real=backend.exact_shortcuts: probes.append(1) or real(own)
    )
    model = loaded()
    first = lp.score(model, "Go on").settings["identity"]
    assert lp.score(model, "Go on", window=9).settings["identity"] == first
    assert len(probes) == 1
    with torch.no_grad():
        model.module.transformer.wpe.weight[200, 3] += 1
    assert lp.score(model, "Go on").settings["identity"] != first
    model.module.lm_head._disable_adapters = True  # as peft switches one off
    lp.score(model, "Go on")
    assert len(probes) == 3
