import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
import tiny
import torch
from numpy.testing import assert_allclose
from tiny import STORY

import logprobe as lp
from logprobe.engine import network, runner

TEXTS = [STORY[i:] for i in range(40)]


@pytest.fixture
def memory(monkeypatch):
    """Records the shape of each pass, and fails those of more than `limit` slots as a device would."""

    class Memory:
        limit, error, passes = 10**9, torch.OutOfMemoryError("CUDA out of memory"), ()

    features = network.Network.features

    def limited(self, ids, *args, **inputs):
        if ids.numel() > Memory.limit:
            raise Memory.error
        Memory.passes += (ids.shape,)
        return features(self, ids, *args, **inputs)

    monkeypatch.setattr(network.Network, "features", limited)
    return Memory


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory"), MemoryError()])
@pytest.mark.parametrize("context", [None, STORY])
def test_batches_shrink_when_memory_runs_out(causal, memory, error, context):
    expected = lp.score(causal, TEXTS, context=context).tokens.logprob
    memory.limit, memory.error = 170, error
    assert_allclose(lp.score(causal, TEXTS, context=context).tokens.logprob, expected, atol=1e-4)


def test_a_row_that_cannot_fit_is_an_error_with_the_fix(causal, memory):
    lp.score(causal, "warm")
    memory.limit = 20
    with pytest.raises(lp.LogprobeError, match="smaller window"):
        lp.score(causal, STORY)


def test_the_cpu_allocators_own_error_is_recognised():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**55)
    assert runner.is_out_of_memory(raised.value)
    assert not runner.is_out_of_memory(RuntimeError("shape mismatch"))


def test_no_pass_exceeds_the_budget(masked, memory):
    lp.score(masked, TEXTS[:4])
    assert max(rows * length for rows, length in memory.passes) <= runner.Budget.for_device(masked.device).tokens


def test_a_context_shared_by_many_texts_is_run_once(causal, memory):
    alone = lp.score(causal, STORY * 3).summary["n_tokens"]
    memory.passes = ()
    scores = lp.score(causal, [f"{i} gulls followed it" for i in range(400)], context=STORY * 3)
    assert len(memory.passes) > 1
    assert sum(rows * length for rows, length in memory.passes) <= alone + scores.summary["n_tokens"]


def test_nan_is_an_error_and_not_a_null():
    model = lp.load(tiny.module("gpt2"), tokenizer=tiny.causal_tokenizer())
    model.module.transformer.wpe.weight.data[30] = torch.nan
    with pytest.raises(lp.LogprobeError, match="NaN"):
        lp.score(model, STORY)


def test_threads_can_share_a_model(masked):
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda text: lp.score(masked, text[:60]), TEXTS[:8]))
    for text, scores in zip(TEXTS, together, strict=False):
        assert_allclose(oracle.logprobs(scores), oracle.logprobs(lp.score(masked, text[:60])), atol=1e-5)


def test_the_callers_autocast_does_not_reach_the_scores(causal):
    with torch.autocast("cpu"):
        scores = lp.score(causal, STORY)
    assert_allclose(oracle.logprobs(scores), oracle.causal(causal.module, causal.tokenizer, STORY), atol=1e-4)


def test_scoring_keeps_no_weights_alive():
    model = lp.load(tiny.module("gpt2"), tokenizer=tiny.causal_tokenizer())
    scores, weight = lp.score(model, STORY), weakref.ref(model.module.lm_head.weight)
    del model
    gc.collect()
    assert weight() is None
    assert scores.summary["n_scored"] > 0
