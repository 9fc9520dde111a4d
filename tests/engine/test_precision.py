"""A model is scored in the dtype that the settings record, whatever torch or a trainer has been told."""

from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
import tiny
import torch
from numpy.testing import assert_allclose
from tiny import STORY

import logprobe as lp
from logprobe.engine.torch.head import LinearLogits
from logprobe.engine.torch.placement import move_module
from logprobe.lab.training.learner import _usual_precision

TEXTS = [STORY, "The ferry left", "The ferry sank"]


def loaded(module):
    return lp.load(module, tokenizer=tiny.causal_tokenizer())


def test_a_model_that_is_prepared_for_mixed_precision_equals_itself():
    module = tiny.module("llama").cpu()
    model = loaded(module)
    before = lp.score(model, TEXTS)
    tiny.prepare_for_mixed_precision(module)
    after = lp.score(model, TEXTS)
    assert after.tokens.equals(before.tokens)
    assert after.settings == before.settings
    assert abs(oracle.causal(module, model.tokenizer, STORY) - oracle.logprobs(after)).max() > 1e-3


def slightly_wrong_in_trees(dtype):
    """Each position gets a little of the one before it in the row, which in a tree may be of another branch."""
    module = tiny.module("llama")
    module.model.norm.register_forward_hook(lambda _, args, x: x + 0.01 * torch.cat([0 * x[:, :1], x[:, :-1]], 1))
    return module.to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_hides_no_fault_from_the_probe(dtype):
    def shortcuts(dtype):
        engine = lp.score(loaded(slightly_wrong_in_trees(dtype)), TEXTS).settings["engine"]
        return engine.removesuffix(", oneDNN products")  # which float16 never has

    assert "trees" not in (exact := shortcuts(torch.float32))
    assert shortcuts(dtype) == exact


def test_rounding_hides_no_leak():
    module = tiny.module("gpt2").bfloat16()
    module.transformer.drop.register_forward_hook(lambda _, args, x: x + 0.002 * x.roll(-1, 1))
    with pytest.raises(lp.LogprobeError, match="change when later tokens do"):
        loaded(module)


def test_a_weight_in_8_bits_does_not_widen_the_tolerance():
    module = slightly_wrong_in_trees(torch.float32).cpu()
    module.stored = torch.nn.Parameter(torch.ones(4).to(torch.float8_e4m3fn), requires_grad=False)
    scores = lp.score(loaded(module), TEXTS)
    assert scores.settings["dtype"] == "float32"
    assert_allclose(oracle.logprobs(scores, 2), oracle.causal(module, tiny.causal_tokenizer(), TEXTS[2]), atol=2e-4)


@pytest.mark.parametrize("newer", [False, True])
def test_the_tf32_switch_is_off_while_the_model_runs_and_is_put_back(newer):
    def switches():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision

    module = tiny.module("gpt2")
    seen = set()
    module.transformer.drop.register_forward_hook(lambda *_: seen.update(switches()))
    try:
        if newer:
            torch.backends.cuda.matmul.fp32_precision = "tf32"
        else:
            torch.set_float32_matmul_precision("medium")
        before = switches()
        runs = list(ThreadPoolExecutor(3).map(lambda text: lp.score(loaded(module), text), TEXTS))
        assert switches() == before
        assert newer or torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen <= {"ieee", "none"}
    assert runs[0].settings["tf32"] is False


@pytest.mark.parametrize("default", [torch.float64, torch.bfloat16])
def test_a_default_dtype_changes_nothing(causal_folder, masked_folder, default, tmp_path):
    def results(folder):
        model = lp.load(causal_folder)
        scores = lp.score(model, TEXTS, entropy=True, rank=True, top_k=3, word_boundary=True)
        found = [scores.tokens.drop(columns=["top_tokens", "top_logprobs"]), lp.score(masked_folder, "the sea").tokens]
        found.append(lp.score(model, TEXTS, bias=lp.unigrams(model, STORY * 5), bias_scale=0.5).tokens)
        found.append(lp.head_bias(model, STORY * 5).table)
        found.append(lp.generate(model, "The", max_new_tokens=5).table)
        found.append(lp.compare([model, model], TEXTS).models)
        found.append(lp.score(lp.train([STORY] * 20, folder, steps=2, width=16, layers=1), STORY).tokens)
        return [table.to_csv() for table in found], scores.settings

    expected = results(tmp_path / "first")
    torch.set_default_dtype(default)
    try:
        assert results(tmp_path / "second") == expected
        assert torch.get_default_dtype() == default
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_fewer_positions_never_ask_for_a_larger_copy_of_the_head(device):
    weight = torch.empty(50_000, 8, dtype=torch.bfloat16, device=device)
    widths = [LinearLogits(weight[:n], weight, None, 1.0).block_width for n in (8192, 512, 16)]
    assert widths == sorted(widths, reverse=True)


def test_what_mps_lacks_is_said_plainly():
    class Large(torch.nn.Linear):
        def to(self, device):
            raise RuntimeError("MPS backend out of memory (MPS allocated: 17.5 GB)")

    with pytest.raises(lp.LogprobeError, match="doesn't fit on mps"):
        move_module(Large(1, 1), torch.device("mps"))
    with pytest.raises(lp.LogprobeError, match="no float64"):
        move_module(Large(1, 1).double(), torch.device("mps"))


def test_training_follows_accelerate_launch(monkeypatch):
    for flag, precision in {"bf16": "bfloat16", "fp16": "float16", "no": "float32"}.items():
        monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", flag)
        assert _usual_precision(torch.device("cpu")) == precision
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp8")
    with pytest.raises(lp.LogprobeError, match="mixed_precision must be"):
        _usual_precision(torch.device("cpu"))


def test_seeded_generation_is_the_same_in_threads_and_leaves_the_random_state(causal):
    def written(seed):
        return lp.generate(causal, ["The ferry", "She"], seed=seed, max_new_tokens=20, top_k=50).continuations

    alone = list(map(written, range(4)))
    state = torch.get_rng_state()
    assert list(ThreadPoolExecutor(4).map(written, range(4))) == alone
    assert torch.equal(torch.get_rng_state(), state)
    assert alone[0] != alone[1]
