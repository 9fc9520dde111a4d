"""Modules that are not plain causal models of transformers, or that another library has wrapped."""

import subprocess
import sys
from types import SimpleNamespace

import oracle
import pytest
import tiny
import torch
import transformers
from accelerate import dispatch_model
from numpy.testing import assert_allclose
from tiny import STORY
from torch import nn

import logprobe as lp


class Bare(nn.Module):
    """As nanoGPT: a tuple, a limit, and without targets the last position alone."""

    def __init__(self, limit=8):
        super().__init__()
        torch.manual_seed(0)
        self.tokens = nn.Embedding(tiny.VOCABULARY, 8)
        self.places = nn.Embedding(limit, 8)
        self.head = nn.Linear(8, tiny.VOCABULARY)

    def forward(self, idx, targets=None):
        assert idx.shape[1] <= len(self.places.weight), "too long"
        states = (self.tokens(idx) + self.places.weight[: idx.shape[1]]).cumsum(1)
        return self.head(states if targets is not None else states[:, -1:]), None


def bare_scores(module, window):
    def framed(ids, **unused):
        return SimpleNamespace(logits=module(ids, ids)[0])

    framed.parameters = module.parameters
    return oracle.causal(framed, tiny.causal_tokenizer(), STORY, window=window, stride=window // 2)


@pytest.mark.parametrize("limit", [2, 3, 8, 16])
def test_a_bare_module_with_a_context_length(limit):
    module = Bare(limit)
    scores = lp.score(lp.load(module, tokenizer=tiny.causal_tokenizer(), context_length=limit), STORY)
    assert_allclose(oracle.logprobs(scores), bare_scores(module, limit), atol=1e-4)
    assert (scores.settings["context_length"], scores.settings["context_length_source"]) == (limit, "argument")


def test_where_the_context_length_comes_from(causal):
    assert lp.score(causal, "a").settings["context_length_source"] == "config.max_position_embeddings"
    module = Bare(20)
    with pytest.raises(lp.LogprobeError, match=r"too long.*context_length"):
        lp.score(lp.load(module, tokenizer=causal.tokenizer), STORY)
    with pytest.raises(lp.LogprobeError, match="context_length"):
        lp.score(lp.load(Bare(8), tokenizer=causal.tokenizer), STORY)
    module.config = SimpleNamespace(block_size=20)
    scores = lp.score(lp.load(module, tokenizer=causal.tokenizer), STORY)
    assert scores.settings["context_length_source"] == "config.block_size"
    assert_allclose(oracle.logprobs(scores), bare_scores(module, 20), atol=1e-4)


@pytest.mark.parametrize("family", ["llava", "qwen2_vl", "gemma3"])
def test_the_text_side_of_a_vision_language_checkpoint(family, tmp_path):
    text = {"vocab_size": tiny.VOCABULARY, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3, "head_dim": 8}
    text |= {"bos_token_id": 0, "eos_token_id": 2}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    if family == "qwen2_vl":
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
        vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    module = transformers.AutoModelForImageTextToText.from_config(config).eval()
    module.save_pretrained(tmp_path)
    tiny.causal_tokenizer().save_pretrained(tmp_path)
    texts = [STORY, "The ferry left", "The ferry sank"]
    scores = lp.score(tmp_path, texts)
    for i, text in enumerate(texts):
        assert_allclose(oracle.logprobs(scores, i), oracle.causal(module, tiny.causal_tokenizer(), text), atol=2e-4)


@pytest.mark.parametrize("part", ["forward", "block", "in place"])
def test_a_partly_compiled_model_in_training_mode(causal, part):
    module = tiny.module("gpt2").train()
    if part == "forward":
        module.forward = torch.compile(module.forward)
    elif part == "block":
        module.transformer.h[1] = torch.compile(module.transformer.h[1])
    else:
        module.transformer.compile()
    scores = lp.score(lp.load(module, tokenizer=causal.tokenizer), STORY)
    assert_allclose(scores.tokens.logprob, lp.score(causal, STORY).tokens.logprob, atol=1e-4)


def test_a_patch_that_would_bring_dropout_in_is_refused(causal):
    module = tiny.module("gpt2")
    own = module.forward
    module.forward = lambda input_ids: own(input_ids)
    model = lp.load(module, tokenizer=causal.tokenizer)
    module.train()
    with pytest.raises(lp.LogprobeError, match=r"eval\(\)"):
        lp.score(model, STORY)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_that_a_device_map_has_offloaded(tmp_path, dtype):
    def offloaded(module, folder):
        places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.rotary_emb", "model.norm"], "cpu")
        places |= {"model.layers.1": "disk", "lm_head": "disk"}
        return lp.load(dispatch_model(module, places, offload_dir=tmp_path / folder), tokenizer=tiny.causal_tokenizer())

    whole = lp.score(lp.load(tiny.module("llama").to("cpu", dtype), tokenizer=tiny.causal_tokenizer()), STORY)
    model = offloaded(tiny.module("llama").to("cpu", dtype), "first")
    settings = lp.score(model, STORY).settings
    assert settings["identity"] == whole.settings["identity"]
    assert "prefix trees" in settings["engine"]
    (tmp_path / "in.txt").write_text(STORY)
    summary = lp.score_corpus(model, tmp_path / "in.txt", tmp_path / "out")
    assert summary["logprob"] == pytest.approx(whole.summary["logprob"], rel=1e-5 if dtype == torch.float32 else 1e-2)

    other = tiny.module("llama").to("cpu", dtype)
    other.lm_head.weight.data[5, 5] += 1
    with pytest.raises(lp.LogprobeError, match="weights"):
        lp.score_corpus(offloaded(other, "second"), tmp_path / "in.txt", tmp_path / "out")


def test_threads_may_load_at_once(causal_folder):
    code = f"""
import logprobe as lp, torch, transformers
from concurrent.futures import ThreadPoolExecutor
def total(dtype):
    model = lp.load({str(causal_folder)!r}, dtype=dtype)
    assert model.module.lm_head.weight is model.module.transformer.wte.weight
    return lp.score(model, "The ferry").summary["logprob"]
totals = list(ThreadPoolExecutor(4).map(total, ["float32", "bfloat16"] * 6))
assert totals == [total("float32"), total("bfloat16")] * 6
assert torch.get_default_dtype() == torch.float32
"""
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
