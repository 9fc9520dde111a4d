"""The Triton kernel against plain torch: on a GPU if there is one, and else through Triton's interpreter."""

import os
import subprocess
import sys

import oracle
import pytest
import tiny
import torch
from numpy.testing import assert_allclose
from tiny import STORY

import logprobe as lp
from logprobe.engine.torch.head import LinearLogits

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # with a GPU Triton compiles, and runs nowhere else


@pytest.fixture
def kernel(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setitem(os.environ, "TRITON_INTERPRET", "1")
    from logprobe.engine.torch import kernel

    return kernel


@pytest.mark.parametrize("tiling", range(3))
@pytest.mark.parametrize(("rows", "tokens", "width"), [(1, 5, 8), (130, 300, 64), (70, 513, 100), (1100, 70, 32)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_every_tiling_at_ragged_edges(kernel, tiling, rows, tokens, width, dtype):
    if DEVICE == "cuda" and (tiling, dtype) == (0, torch.float32):
        pytest.skip("that tiling is for half precision")
    torch.manual_seed(0)
    layer = torch.nn.Linear(width, tokens, bias=rows > 1).to(DEVICE, dtype).requires_grad_(False)
    states = (20 * torch.randn(rows, width)).to(layer.weight)
    expected = (layer.double()(states.double()) / 0.7).logsumexp(1)
    found = kernel.normalisers(LinearLogits.of(layer.to(dtype), states, 0.7), kernel.TILINGS[tiling])
    assert_allclose(found.cpu(), expected.cpu(), atol=5e-5)  # far finer than half precision could give


def test_a_bias_that_rules_a_whole_tile_out_and_a_transposed_weight(kernel):
    weight, bias = torch.randn(16, 200, device=DEVICE).T, torch.full((200,), 900.0, device=DEVICE)
    bias[:70] = -torch.inf
    logits = LinearLogits(torch.randn(3, 16, device=DEVICE), weight, bias, 1.0)
    assert_allclose(
        kernel.normalisers(logits, kernel.TILINGS[2]).cpu(), logits.block(slice(None)).logsumexp(1).cpu(), rtol=1e-6
    )


def test_a_model_scores_through_it(kernel, monkeypatch):
    model = lp.load(tiny.module("gptj", rotary_dim=4).to(DEVICE), tokenizer=tiny.causal_tokenizer())
    assert "Triton kernel" in lp.score(model, "Go").settings["engine"]
    with_ranks = lp.score(model, [STORY, "The ferry sank"], temperature=2, bias_scale=0.5, rank=True)
    monkeypatch.setattr("logprobe.engine.torch.runner.reduce_models", None)
    found = lp.score(model, [STORY, "The ferry sank"], temperature=2, bias_scale=0.5)
    assert_allclose(found.tokens.logprob, with_ranks.tokens.logprob, atol=1e-4)
    plain = oracle.logprobs(lp.score(model, STORY))
    assert_allclose(plain, oracle.causal(model.module.cpu(), model.tokenizer, STORY), atol=1e-4)


def test_a_kernel_that_is_wrong_is_not_used(kernel, monkeypatch):
    right = kernel.normalisers
    monkeypatch.setattr(kernel, "normalisers", lambda *args: right(*args) + 0.01)
    model = lp.load(tiny.module("gpt2").to(DEVICE), tokenizer=tiny.causal_tokenizer())
    assert "Triton" not in lp.score(model, "Go").settings["engine"]


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from logprobe.engine.torch.kernel import TILINGS, _tile

for dtype, precision, tiling in [("bf16", None, TILINGS[0]), ("fp32", "tf32x3", TILINGS[1])]:
    types = [f"*{dtype}", f"*{dtype}", "*fp32", "*fp32", "i32", "i32", "i32", "constexpr", "fp32", *["constexpr"] * 7]
    fixed = [2048, True, precision, tiling.rows, tiling.tokens, tiling.depth, 8]
    constants = dict(zip(_tile.arg_names[9:], fixed), depth_stride=1)
    aligned = {(i,): [["tt.divisibility", 16]] for i in (0, 1, 2, 3, 6)}
    source = triton.compiler.ASTSource(_tile, dict(zip(_tile.arg_names, types)), constants, aligned)
    made = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": tiling.warps, "num_stages": tiling.stages})
    print(made.metadata.shared, made.asm["ptx"].count("wgmma.mma_async"), made.asm["ptx"].count("cp.async"))
"""


def test_it_compiles_for_an_h100_with_tensor_cores_and_fits_its_shared_memory(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", COMPILE], env=environment, text=True)
    half, single = (list(map(int, line.split())) for line in printed.splitlines())
    for shared, products, prefetches in (half, single):
        assert shared <= 227 * 1024
        assert min(products, prefetches) > 0
