import numpy as np
import oracle
import pandas as pd
import pytest
import tiny
import torch
from numpy.testing import assert_allclose

import logprobe as lp

TEXTS = ["The keys are here.", "The keys is here, said the old man."]


@torch.inference_mode()
@pytest.mark.parametrize(
    ("family", "config", "norm"),
    [
        ("gpt2", {}, "transformer.ln_f"),
        ("gemma2", {"num_key_value_heads": 2, "head_dim": 8, "final_logit_softcapping": 2.0}, "model.norm"),
    ],
)
def test_each_state_goes_through_the_final_norm_and_the_head(family, config, norm):
    module = tiny.module(family, **config)
    model = lp.load(module, tokenizer=tiny.causal_tokenizer())
    totals = lp.score(model, TEXTS, layers="all").layers.groupby(["text_id", "layer"]).logprob.sum()
    for text_id, text in enumerate(TEXTS):
        ids = oracle.ids_of(model.tokenizer, text)
        states = module(torch.tensor([[0, *ids[:-1]]], device=tiny.DEVICE), output_hidden_states=True).hidden_states
        for layer, state in enumerate(states):
            logits = module.lm_head(state if layer == 2 else module.get_submodule(norm)(state))[0]
            if family == "gemma2":
                logits = 2 * torch.tanh(logits / 2)
            expected = logits.log_softmax(-1)[range(len(ids)), ids].sum().item()
            assert totals[text_id, layer] == pytest.approx(expected, rel=1e-4)


def test_chosen_layers_with_windows_a_context_and_an_end(causal, tmp_path):
    s = lp.score(causal, tiny.STORY, context="Listen.", layers=[-1, 0], window=64, eos=True)
    assert list(s.layers.layer[:2]) == [0, 2]
    assert_allclose(s.layers.logprob[s.layers.layer == 2], s.words.logprob, atol=1e-3)
    s.save(tmp_path / "run")
    pd.testing.assert_frame_equal(lp.open(tmp_path / "run").layers, s.layers)
    assert len(s.plot_layers().axes[0].get_xticklabels()) == len(s.words)
    with pytest.raises(lp.LogprobeError, match="from -3 to 2, not 3"):
        lp.score(causal, "Go", layers=[3])


def test_a_model_whose_last_layer_is_not_its_score_is_refused():
    class Skipping(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Embedding(tiny.VOCABULARY, 8)
            self.blocks = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(2))
            self.head = torch.nn.Linear(8, tiny.VOCABULARY)

        def forward(self, ids):
            state = first = self.embed(ids)
            for block in self.blocks:
                state = block(state)
            return self.head(state + first)

    model = lp.load(Skipping().to(tiny.DEVICE), tokenizer=tiny.causal_tokenizer())
    with pytest.raises(lp.LogprobeError, match="layers can't be read"):
        lp.score(model, TEXTS, layers="all")


def test_on_the_command_line(cli, causal, tmp_path):
    assert cli("score", "-t", TEXTS[0], "--layers", "0,2", "-o", "a.csv", "--plot", "a.png").status == 0
    assert np.allclose(
        pd.read_csv(tmp_path / "a.csv").logprob, lp.score(causal, TEXTS[0], layers=[0, 2]).layers.logprob
    )


def test_layers_take_the_windows_of_the_scores_when_the_word_boundary_adds_an_end_token(causal):
    scores = lp.score(causal, tiny.STORY[:200], layers=-1, word_boundary=True, window=8, stride=3, align="end")
    assert_allclose(scores.layers.logprob, scores.words.logprob, atol=1e-4)
