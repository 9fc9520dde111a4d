import gc
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import oracle
import pytest
import tiny
import torch
from numpy.testing import assert_allclose
from tiny import STORY

import logprobe as lp
from logprobe.engine.torch import network, runner
from logprobe.engine.torch.lanes import suits_lanes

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


@pytest.fixture
def lanes(monkeypatch):
    """Gives torch two threads, and records which thread ran each pass, with how many of them."""
    seen, before, features = [], torch.get_num_threads(), network.Network.features

    def watched(self, *args, **inputs):
        seen.append((threading.current_thread() is threading.main_thread(), torch.get_num_threads()))
        return features(self, *args, **inputs)

    monkeypatch.setattr(network.Network, "features", watched)
    torch.set_num_threads(2)
    if not suits_lanes(torch.nn.Linear(1, 1, device=tiny.DEVICE)):
        pytest.skip("lanes need a CPU with two cores, and OpenMP")
    yield seen
    torch.set_num_threads(before)


def test_lanes_give_the_reference_scores_and_leave_the_thread_count_alone(causal, masked, lanes):
    texts = [f"{text} {STORY}" for text in TEXTS]
    expected = np.concatenate([oracle.causal(causal.module, causal.tokenizer, text) for text in texts])
    assert_allclose(lp.score(causal, texts).tokens.logprob, expected, atol=1e-4)
    assert set(lanes) - {(True, 2)} == {(False, 1)}
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2
    in_lanes = lp.head_bias(masked, texts).tokens.predicted
    torch.set_num_threads(1)
    assert_allclose(in_lanes, lp.head_bias(masked, texts).tokens.predicted, rtol=1e-4)


def test_lanes_give_way_when_memory_runs_out(masked, memory, lanes):
    expected = oracle.logprobs(lp.score(masked, STORY))
    memory.limit = 400
    assert_allclose(oracle.logprobs(lp.score(masked, STORY)), expected, atol=1e-4)
    assert (False, 1) in lanes


def test_a_model_with_hooks_runs_one_pass_at_a_time(lanes):
    model = lp.load(tiny.module("bert", masked=True), tokenizer=tiny.masked_tokenizer())
    model.module.bert.register_forward_hook(lambda *call: None)
    lp.score(model, STORY)
    assert set(lanes) == {(True, 2)}


def test_ctrl_c_stops_the_lanes_inside_their_passes(masked, lanes, monkeypatch):
    signal.siginterrupt(signal.SIGINT, False)  # as polars leaves it
    features, first, threads = network.Network.features, threading.Lock(), set(threading.enumerate())

    def endless(self, *args, **inputs):
        while threading.current_thread() is not threading.main_thread():
            features(self, *args, **inputs)
            if first.acquire(blocking=False):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return features(self, *args, **inputs)

    monkeypatch.setattr(network.Network, "features", endless)
    with pytest.raises(KeyboardInterrupt):
        lp.score(masked, STORY)
    assert set(threading.enumerate()) <= threads
