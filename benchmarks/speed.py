"""Time logprobe and its peers in one run, with tokenizing and tables included, and check that the scores agree."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import corpora
import numpy as np
import peers
import torch
import transformers

import logprobe as lp

GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-cased"
Run = Callable[[], Sequence[float]]


def ours(model: lp.Model, texts: Sequence[str], **options: Any) -> Sequence[float]:
    scores = lp.score(model, texts, progress=False, **options)
    assert len(scores.tokens) >= len(scores.words) > 0  # the frames are built on first use, and that is timed too
    return list(scores.texts.logprob)


def timed(run: Run) -> tuple[float, Sequence[float]]:
    began = time.perf_counter()
    totals = run()
    return time.perf_counter() - began, totals


def at_best_batch_size(
    name: str, peer: Callable[[Sequence[str], int], list[float]], texts: list[str], trial: list[str], sizes: list[int]
) -> dict[str, Run]:
    peer(trial[: sizes[0]], sizes[0])
    seconds = {size: timed(partial(peer, trial, size))[0] for size in sizes}
    print(f"  {name}, trial seconds by batch size:", ", ".join(f"{size}: {s:.1f}" for size, s in seconds.items()))
    best = min(seconds, key=seconds.__getitem__)
    return {f"{name}, batch {best}": partial(peer, texts, best)}


def race(runs: dict[str, Run], repeats: int) -> None:
    """The first run is logprobe's. The contestants take turns, so that a slow spell of the machine hits them alike."""
    results: dict[str, list[tuple[float, Sequence[float]]]] = {name: [] for name in runs}
    for _ in range(repeats):
        for name, run in runs.items():
            results[name].append(timed(run))
    first = next(iter(results.values()))
    for name, timings in results.items():
        np.testing.assert_allclose(timings[0][1], first[0][1], atol=2e-3, rtol=1e-5, err_msg=name)
        seconds = [timing[0] for timing in timings]
        ratio = statistics.median(seconds) / statistics.median(timing[0] for timing in first)
        gap = np.abs(np.subtract(timings[0][1], first[0][1])).max()
        print(
            f"  {name:34} {ratio:5.2f}×  seconds {', '.join(f'{s:.1f}' for s in seconds)}  largest gap {gap:.0e} nats"
        )


def short_causal(args: argparse.Namespace) -> None:
    model, texts = warm(GPT2), corpora.blimp(args.blimp, 50)
    print(f"GPT-2, {len(texts):,} sentences of BLiMP")
    # Whole stretches of one paradigm, so that the trial's batches are padded no more than the real ones.
    trial = [text for first in (0, 2000, 4000) for text in texts[first : first + 128]]
    loop = partial(peers.sorted_padded_loop, *peers.pretrained(GPT2, model.device))
    runs: dict[str, Run] = {"logprobe": partial(ours, model, texts)}
    runs |= at_best_batch_size("minicons", peers.minicons(GPT2, model.device, False), texts, trial, [16, 32, 64, 128])
    runs |= at_best_batch_size("sorted padded loop", loop, texts, trial, [16, 32, 64, 128])
    race(runs, args.repeats)


def short_masked(args: argparse.Namespace) -> None:
    model, texts = warm(BERT), corpora.blimp(args.blimp, 5)
    print(f"BERT, {len(texts):,} sentences of BLiMP")
    peer = peers.minicons(BERT, model.device, True)
    runs: dict[str, Run] = {"logprobe": partial(ours, model, texts)}
    race(runs | at_best_batch_size("minicons", peer, texts, texts[:64], [2, 4, 8, 16, 32]), args.repeats)


def long_causal(args: argparse.Namespace) -> None:
    model = warm(GPT2)
    text = corpora.first_tokens(corpora.wikitext(args.wikitext), model.tokenizer, 20_000)
    print("GPT-2, 20,000 tokens of WikiText-2, window 1024, stride 512")
    guide = partial(peers.guide_loop, *peers.pretrained(GPT2, model.device), window=1024, stride=512)
    guide(text[:6000])
    runs: dict[str, Run] = {"logprobe": partial(ours, model, [text], bos=False, window=1024, stride=512)}
    race(runs | {"the guide's loop": partial(guide, text)}, args.repeats)


def scaling(args: argparse.Namespace) -> None:
    model, texts = warm(GPT2), list(dict.fromkeys(corpora.blimp(args.blimp, 1000)))
    chosen = [texts[i] for i in np.random.default_rng(0).permutation(len(texts))[:5000]]
    few, many = (timed(partial(ours, model, chosen[:n]))[0] for n in (500, 5000))
    print(
        f"GPT-2, distinct sentences of BLiMP: 500 in {few:.1f} s, 5,000 in {many:.1f} s, {many / few:.1f} times as long"
    )


def matrix_rate() -> float:
    matrix = torch.randn(4096, 4096)
    return 2 * 4096**3 / 1e9 / statistics.median(timed(lambda: matrix @ matrix)[0] for _ in range(5))


def warm(name: str) -> lp.Model:
    model = lp.load(name)
    ours(model, ["The first call probes the model."])
    return model


WORKLOADS = {"short": short_causal, "masked": short_masked, "long": long_causal, "scaling": scaling}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blimp", type=Path, required=True, help="BLiMP's JSON Lines: a folder or one file")
    parser.add_argument("--wikitext", type=Path, required=True, help="wiki.test.raw of WikiText-2")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, float32")
    print(f"the CPU multiplies 4096 × 4096 matrices at {matrix_rate():.0f} GFLOP/s")
    for workload in arguments.only:
        WORKLOADS[workload](arguments)
