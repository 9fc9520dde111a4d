"""Weights stay in their files as they are stored, and give the numbers of a model that was loaded in float32."""

import copy
import gc
import json
import os
import pickle
import shutil

import oracle
import peft
import pytest
import tiny
import torch
import transformers
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file
from tiny import STORY

import logprobe as lp
from logprobe.engine.protocol import backend_of
from logprobe.engine.torch import digests, lazy, network, placement, products
from logprobe.engine.torch.lazy import LazyTensor, ReadOnlyError

pytestmark = pytest.mark.skipif(tiny.DEVICE.type != "cpu", reason="a GPU holds its own copy")
TEXTS = [f"{word} {STORY}" for word in STORY.split()[:6]]
SIZES = {"num_key_value_heads": 2, "head_dim": 8}


def saved(folder, family="llama", dtype=torch.bfloat16, **changes):
    tiny.module(family, **SIZES | changes).to(dtype).save_pretrained(folder)
    tiny.causal_tokenizer().save_pretrained(folder)
    return folder


def plain(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()


def lazy_weights(model):
    return [weight for weight in backend_of(model).module.parameters() if isinstance(weight, LazyTensor)]


def assert_scores_as(model, module):
    expected = oracle.causal(module, tiny.causal_tokenizer(), TEXTS[2])
    assert_allclose(oracle.logprobs(lp.score(model, TEXTS, word_boundary=True, rank=True), 2), expected, atol=2e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "mixtral", "mamba"])
def test_scores_and_identity_are_those_of_float32(family, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(lazy, "_BLOCK_IN_CACHE", 24 * 32)  # so that the last block is ragged
    monkeypatch.setattr(lazy, "_BLOCK_ON_CPU", 48 * 32)
    monkeypatch.setattr(digests, "_PIECE", 3000)
    model, module = lp.load(saved(tmp_path, family, dtype)), plain(tmp_path)
    assert {part.dtype for weight in lazy_weights(model) for part in lazy.stored_parts(weight)} == {dtype}
    assert_scores_as(model, module)
    found, expected = (lp.score(each, "tea").settings for each in (model, lp.load(module)))
    names = ("identity", "fingerprint", "engine", "dtype")
    assert [found[name] for name in names] == [expected[name] for name in names]


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="reads /proc")
@pytest.mark.parametrize(("family", "dtype"), [("llama", torch.bfloat16), ("mixtral", torch.float32)], ids=str)
def test_every_matrix_lies_in_the_file(family, dtype, tmp_path):
    model = lp.load(saved(tmp_path, family, dtype))
    with open("/proc/self/maps") as lines:
        spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines if str(tmp_path) in line]
    matrices = filter(lazy.is_matrix, backend_of(model).module.parameters())
    addresses = [part.data_ptr() for weight in matrices for part in lazy.stored_parts(weight)]
    assert len(addresses) > 10
    assert all(any(start <= address < stop for start, stop in spans) for address in addresses)


def test_a_weight_that_is_finer_than_the_config_says_is_not_rounded(tmp_path):
    config = saved(tmp_path, dtype=torch.float32) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "bfloat16"}))
    weights = {
        name: each.bfloat16() if "mlp" in name else each.clone()
        for name, each in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    assert_scores_as(lp.load(tmp_path), plain(tmp_path))


@pytest.mark.parametrize(
    ("stored", "dtype"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float64)], ids=str
)
def test_dtype_is_that_of_the_arithmetic(stored, dtype, tmp_path):
    model = lp.load(saved(tmp_path, dtype=stored), dtype=dtype)
    assert (model.dtype, lazy_weights(model)[0].parts[0].dtype) == (dtype, stored)
    found, expected = (lp.score(each, TEXTS) for each in (model, lp.load(plain(tmp_path, dtype))))
    assert_allclose(found.tokens.logprob, expected.tokens.logprob, atol=0.1 if dtype == torch.bfloat16 else 1e-5)
    assert found.settings["engine"] == expected.settings["engine"]


@pytest.mark.parametrize("most_kept", [0, 2**30])
def test_onednn(most_kept, tmp_path, monkeypatch):
    monkeypatch.setenv("LOGPROBE_PRODUCTS", "onednn")
    monkeypatch.setattr(products, "MOST_KEPT", most_kept)
    assert_scores_as(lp.load(saved(tmp_path, "mixtral")), plain(tmp_path))


def test_the_module_is_an_ordinary_one_that_may_be_changed_and_saved(tmp_path):
    model = lp.load(saved(tmp_path, tie_word_embeddings=True))
    before = lp.score(model, "tea").settings["identity"]
    module = model.module
    assert {(type(weight), weight.dtype) for weight in module.parameters()} == {(torch.nn.Parameter, torch.float32)}
    assert module.lm_head.weight is module.model.embed_tokens.weight
    assert lp.score(model, "tea").settings["identity"] == before
    ids = torch.tensor([[5, 6, 7]])
    module(ids, labels=ids).loss.backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    (tmp_path / "model.safetensors").write_bytes(b"")
    module.save_pretrained(tmp_path)
    assert_scores_as(model, plain(tmp_path))


def test_a_module_that_is_first_asked_for_in_inference_mode_may_be_trained(tmp_path):
    model, ids = lp.load(saved(tmp_path)), torch.tensor([[5, 6, 7]])
    with torch.inference_mode():
        model.module(ids)
    model.module(ids, labels=ids).loss.backward()
    assert model.module.lm_head.weight.grad.any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_copy_outlives_the_model(dtype, tmp_path):
    model = copy.deepcopy(lp.load(saved(tmp_path, dtype=dtype)))
    gc.collect()
    assert_scores_as(model, plain(tmp_path))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_pickle_holds_the_stored_weights_and_needs_no_file(family, tmp_path):
    backend = backend_of(lp.load(saved(tmp_path, family, tie_word_embeddings=True)))
    pickled = pickle.dumps((backend.module, backend.checkpoint))
    module, checkpoint = pickle.loads(pickled)
    assert len(pickled) < 1.5 * (tmp_path / "model.safetensors").stat().st_size
    assert module.lm_head.weight is module.model.embed_tokens.weight
    assert not checkpoint.files
    assert_scores_as(lp.load(module), plain(tmp_path))


def test_a_module_that_would_not_fit_runs_and_refuses_writes(tmp_path, monkeypatch):
    model = lp.load(saved(tmp_path))
    monkeypatch.setattr(placement, "free_memory", lambda device: 1000)
    ids, weight = torch.tensor([[5, 6, 7]]), model.module.lm_head.weight
    assert_allclose(model.module(ids).logits.detach(), plain(tmp_path)(ids).logits.detach(), atol=1e-5)
    for write in (lambda: weight.data[3].add_(1), lambda: setattr(weight, "data", weight * 2), weight.data_ptr):
        with pytest.raises(ReadOnlyError):
            write()
    with pytest.raises(lp.LogprobeError, match="too large to be trained"):
        lp.train(TEXTS * 4, tmp_path / "tuned", from_model=model, steps=1)


def test_a_model_that_writes_to_its_weights_gets_ordinary_ones(tmp_path, monkeypatch):
    mlp = transformers.models.llama.modeling_llama.LlamaMLP
    forward = mlp.forward
    monkeypatch.setattr(
        mlp, "forward", lambda self, x: (self.up_proj.weight.data.clamp_(-0.1, 0.1), forward(self, x))[1]
    )
    assert_scores_as(lp.load(saved(tmp_path)), plain(tmp_path))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("is_cut", [False, True])
def test_a_file_that_is_overwritten_is_refused(dtype, is_cut, tmp_path):
    model = lp.load(saved(tmp_path / "a", dtype=dtype))
    other = (saved(tmp_path / "b", dtype=dtype, noise=0.2) / "model.safetensors").read_bytes()
    batches = lp.stream(model, (TEXTS[0] for _ in range(10**6)))
    next(batches)
    (tmp_path / "a/model.safetensors").write_bytes(other[:100] if is_cut else other)
    for use in (lambda: next(batches), lambda: lp.score(model, "tea"), lambda: lp.generate(model, "tea")):
        with pytest.raises(lp.LogprobeError) as raised:
            use()
        assert raised.value.kind == "changed model"


def test_a_file_that_is_replaced_or_deleted_still_serves_the_model_that_was_loaded(tmp_path):
    model, module = lp.load(saved(tmp_path / "a")), plain(tmp_path / "a")
    os.replace(saved(tmp_path / "b", noise=0.2) / "model.safetensors", tmp_path / "a/model.safetensors")
    assert_scores_as(model, module)
    assert_scores_as(lp.load(tmp_path / "a"), plain(tmp_path / "a"))
    assert lp.score(model, "tea").settings["identity"] != lp.score(tmp_path / "a", "tea").settings["identity"]
    shutil.rmtree(tmp_path / "a")
    assert_scores_as(model, module)


def test_a_second_load_reads_no_weight(tmp_path, monkeypatch):
    identity = backend_of(lp.load(saved(tmp_path))).identity()
    monkeypatch.setattr(digests, "_pieces", None)
    assert backend_of(lp.load(tmp_path)).identity() == identity


ADAPTERS = {
    "lora": {},
    "dora": {"use_dora": True},
    "whole head": {"modules_to_save": ["lm_head"]},
    "pissa": {"init_lora_weights": "pissa"},
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_shares_the_stored_base(kind, tmp_path):
    base = saved(tmp_path / "base")
    module = peft.get_peft_model(plain(str(base)), peft.LoraConfig(target_modules=["q_proj"], r=4, **ADAPTERS[kind]))
    for weight in module.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    module.save_pretrained(tmp_path / "adapter")
    assert bool(lazy_weights(lp.load(tmp_path / "adapter"))) == (kind != "pissa")
    runs = lp.compare([base, tmp_path / "adapter"], TEXTS).scores
    for scores, expected in zip(runs, (plain(base), module.eval()), strict=True):
        assert_allclose(oracle.logprobs(scores), oracle.causal(expected, tiny.causal_tokenizer(), TEXTS[0]), atol=5e-4)


def test_models_past_the_memory_are_streamed_in_large_batches_and_get_their_kl(tmp_path, monkeypatch):
    folders = [saved(tmp_path / str(noise), "gemma2", noise=noise) for noise in (0.15, 0.16)]
    expected = lp.compare(folders, TEXTS).models
    monkeypatch.setattr(placement, "free_memory", lambda device: (folders[0] / "model.safetensors").stat().st_size)
    fetch, fetched = placement.Prefetcher._fetch, []
    monkeypatch.setattr(placement.Prefetcher, "_fetch", lambda *call: fetched.append(1) or fetch(*call))
    with pytest.warns(lp.LogprobeWarning, match="fetched from disk"):
        found = lp.compare(folders, TEXTS)
    assert_allclose(found.models.kl, expected.kl, rtol=1e-3)
    assert "streamed layers" in found.scores[0].settings["engine"]
    assert fetched
    with pytest.warns(lp.LogprobeWarning):
        backend = backend_of(lp.load(folders[0])).optimized_for(100)
    assert backend.budget.tokens == 4 * network.Budget.for_device(backend.device).tokens


def test_a_heads_own_pass_reads_no_other_weight(tmp_path, monkeypatch):
    model = lp.load(saved(tmp_path, "gemma2"))
    assert "own head" in lp.score(model, "tea").settings["engine"]
    linear, shapes = lazy.linear, []
    monkeypatch.setattr(lazy, "linear", lambda inputs, *rest: shapes.append(inputs.shape) or linear(inputs, *rest))
    lp.score(model, STORY)
    assert len(shapes) == 2 * 7 + 1
