"""The definitions in docs/definitions.md as plain loops over transformers. Shares no code with logprobe."""

import math

import torch


def ids_of(tokenizer, text):
    return tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids


@torch.inference_mode()
def logits_of(module, ids, **inputs):
    """For one row, in float64 on the CPU, wherever the module is."""
    device = next(module.parameters()).device
    return module(torch.as_tensor(ids, device=device)[None], **inputs).logits[0].cpu().double()


@torch.inference_mode()
def predictions(module, ids, start=(0,), window=256, stride=128, temperature=1.0):
    """The log-probabilities of the whole vocabulary before each token; None if nothing comes before it."""
    found = [] if start else [None]
    begin = 0
    while len(found) < len(ids):
        row = [*start, *ids[begin : begin + window - len(start)]]
        logits = logits_of(module, row, use_cache=False) / temperature
        for column in range(len(row) - 1):
            if begin + column + 1 - len(start) == len(found):
                found.append(logits[column].log_softmax(-1))
        begin += stride
    return found


def causal(module, tokenizer, text, **options):
    ids = ids_of(tokenizer, text)
    found = predictions(module, ids, **options)
    return [math.nan if row is None else row[token].item() for row, token in zip(found, ids, strict=True)]


@torch.inference_mode()
def masked(module, tokenizer, text, method="word-l2r", window=256, stride=128):
    encoding = tokenizer(text, add_special_tokens=False, split_special_tokens=True)
    ids, words = encoding.input_ids, encoding.word_ids()
    scores = []
    for i in range(len(ids)):
        span = home_window(i, len(ids), window - 2, stride)
        same = [j for j in span if words[j] == words[i]]
        hidden = {"original": [i], "word-l2r": [j for j in same if j >= i], "whole-word": same}[method]
        inner = [tokenizer.mask_token_id if j in hidden else ids[j] for j in span]
        logits = logits_of(module, [tokenizer.cls_token_id, *inner, tokenizer.sep_token_id])
        scores.append(logits[1 + i - span[0]].log_softmax(-1)[ids[i]].item())
    return scores


def home_window(i, n, room, stride):
    windows = [range(min(room, n))]
    while windows[-1].stop < n:
        begin = windows[-1].start + stride
        windows.append(range(begin, min(begin + room, n)))
    return min((span for span in windows if i in span), key=lambda span: abs(i - (span[0] + span[-1]) / 2))


def logprobs(scores, text_id=0):
    return scores.tokens.logprob[scores.tokens.text_id == text_id].to_numpy()
