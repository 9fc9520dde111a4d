"""The ways that people score text today. Each returns total log-probabilities, to be checked against logprobe's."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

Peer = Callable[[Sequence[str], int], list[float]]  # texts and a batch size


def harness(module: Any, tokenizer: Any, **options: Any) -> Any:
    """lm-evaluation-harness around a loaded module. Nothing is fetched, and no task is loaded."""
    from lm_eval.models.huggingface import HFLM

    return HFLM(module, tokenizer=copy.deepcopy(tokenizer), backend="causal", **options)


def loglikelihood(module: Any, tokenizer: Any) -> Peer:
    peer = harness(module, tokenizer)

    def run(texts: Sequence[str], batch_size: int) -> list[float]:
        peer.batch_size_per_gpu = batch_size
        return [total for total, _ in peer.loglikelihood([SimpleNamespace(args=("", text)) for text in texts], True)]

    return run


def loglikelihood_rolling(module: Any, tokenizer: Any, text: str) -> Peer:
    """Windows of 1,024 tokens that overlap by one. The text's own first token is the start, as with bos=False."""
    first = tokenizer(text[:100], add_special_tokens=False).encodings[0]
    peer = harness(module, tokenizer, max_length=1023, prefix_token_id=first.ids[0])

    def run(texts: Sequence[str], batch_size: int) -> list[float]:
        peer.batch_size_per_gpu = batch_size
        return peer.loglikelihood_rolling(
            [SimpleNamespace(args=(each[first.offsets[0][1] :],)) for each in texts], True
        )

    return run


def minicons(module: Any, tokenizer: Any, masked: bool) -> Peer:
    from minicons import scorer

    tokenizer, device = copy.deepcopy(tokenizer), module.device
    if masked:
        tokenizer.batch_encode_plus = tokenizer.__call__  # minicons 0.3.39 calls a method that transformers 5 removed
        peer = scorer.MaskedLMScorer(module, str(device), tokenizer=tokenizer)
        options: dict[str, Any] = {"PLL_metric": "within_word_l2r"}
    else:
        tokenizer.pad_token = tokenizer.eos_token
        peer = scorer.IncrementalLMScorer(module, str(device), tokenizer=tokenizer)
        options = {"bos_token": True}

    def run(texts: Sequence[str], batch_size: int) -> list[float]:
        totals = []
        for first in range(0, len(texts), batch_size):
            batch = list(texts[first : first + batch_size])
            totals += peer.sequence_score(batch, reduction=lambda scores: scores.float().sum(0).item(), **options)
        return totals

    return run


@torch.inference_mode()
def sorted_padded_loop(module: Any, tokenizer: Any, texts: Sequence[str], batch_size: int) -> list[float]:
    """What a careful engineer writes by hand: sort by length, pad, and take the cross-entropy of the full logits."""
    rows = [torch.tensor([tokenizer.bos_token_id, *ids]) for ids in tokenizer(list(texts)).input_ids]
    order = sorted(range(len(rows)), key=lambda i: len(rows[i]))
    totals = torch.empty(len(rows))
    for first in range(0, len(rows), batch_size):
        batch = order[first : first + batch_size]
        ids = torch.nn.utils.rnn.pad_sequence([rows[i] for i in batch], True, -100).to(module.device)
        logits = module(ids[:, :-1].clamp_min(0), use_cache=False).logits
        losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten(), reduction="none")
        totals[batch] = -losses.view(len(batch), -1).sum(1).cpu()
    return totals.tolist()


def guide_loop(module: Any, tokenizer: Any, text: str, window: int, stride: int) -> list[float]:
    """The recipe of Hugging Face's perplexity guide: a window at a time, with the overlap's labels set to -100."""
    ids = tokenizer(text, return_tensors="pt").input_ids.to(module.device)
    total, done = 0.0, 0
    for begin in range(0, ids.shape[1], stride):
        inputs = ids[:, begin : begin + window]
        labels = inputs.clone()
        labels[:, : done - begin] = -100
        with torch.no_grad():
            total -= module(inputs, labels=labels).loss.item() * (labels[:, 1:] != -100).sum().item()
        done = begin + inputs.shape[1]
        if done == ids.shape[1]:
            break
    return [total]


def llama_cpp(file: Path, rows: list[list[int]], n_given: int, flash: bool) -> Callable[[], list[float]]:
    """As llama-perplexity runs a chunk: one batch, with logits only where they are read, and a cache in float16."""
    import llama_cpp

    threads = torch.get_num_threads()
    length = len(rows[0])
    options = {"n_ctx": length, "n_batch": length, "n_ubatch": length, "n_threads": threads, "n_threads_batch": threads}
    model = llama_cpp.Llama(str(file), flash_attn=flash, verbose=False, **options)
    batch = llama_cpp.llama_batch_init(length, 0, 1)

    def total(row: list[int]) -> float:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(model.ctx), True)
        batch.n_tokens = length - 1
        for i, token in enumerate(row[:-1]):
            batch.token[i] = token
            batch.pos[i] = i
            batch.n_seq_id[i] = 1
            batch.seq_id[i][0] = 0
            batch.logits[i] = i >= n_given - 1
        assert llama_cpp.llama_decode(model.ctx, batch) == 0
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(model.ctx), (length - n_given, model.n_vocab()))
        targets = torch.tensor(row[n_given:])
        return -torch.nn.functional.cross_entropy(torch.from_numpy(logits), targets, reduction="sum").item()

    return lambda: list(map(total, rows))
