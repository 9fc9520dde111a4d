"""Time logprobe and its peers in turns, and check that their scores agree."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from peers import Peer

Run = Callable[[], Sequence[float]]


def timed(run: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = run()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - began, result


def at_best_batch_size(name: str, peer: Peer, texts: list[str], trial: list[str], sizes: list[int]) -> dict[str, Run]:
    seconds = {}
    for size in sizes:
        peer(trial if torch.cuda.is_available() else [text[:300] for text in trial[:2]], size)
        seconds[size] = timed(partial(peer, trial, size))[0]
    print(f"  {name}, trial seconds by batch size:", ", ".join(f"{size}: {s:.1f}" for size, s in seconds.items()))
    best = min(seconds, key=seconds.__getitem__)
    return {f"{name}, batch {best}": partial(peer, texts, best)}


@dataclass(frozen=True)
class Track:
    device: torch.device
    dtype: torch.dtype
    repeats: int

    def rate(self) -> float:
        """Operations a second on a 4096 × 4096 × 4096 matrix product."""
        matrix = torch.randn(4096, 4096, device=self.device, dtype=self.dtype)
        count = 1 if self.device.type == "cpu" else 100
        seconds = [timed(lambda: [(matrix @ matrix).shape for _ in range(count)])[0] for _ in range(4)]
        return count * 2 * 4096**3 / statistics.median(seconds[1:])

    def race(self, runs: dict[str, Run], operations: int, every: int = 1) -> None:
        """The first run is logprobe's. With `every`, peers score one part in so many, and their time is scaled."""
        if self.device.type != "cpu":  # each meets every shape once before it is timed
            for run in runs.values():
                run()
        results: dict[str, list[tuple[float, Any]]] = {name: [] for name in runs}
        rates = []
        for _ in range(self.repeats):
            for i, (name, run) in enumerate(runs.items()):
                rates += [self.rate()] if i < 2 else []  # just before and after logprobe's turn
                results[name].append(timed(run))
        rate, first = statistics.mean(rates), next(iter(results.values()))
        print(f"  least work {operations / 1e12:.2f} TFLOP; the machine multiplies at {rate / 1e9:,.0f} GFLOP/s")
        for i, (name, timings) in enumerate(results.items()):
            totals = timings[0][1]
            expected, exact = first[0][1][: len(totals)], self.dtype == torch.float32
            np.testing.assert_allclose(
                totals, expected, atol=2e-3 if exact else 1, rtol=1e-5 if exact else 0.05, err_msg=name
            )
            seconds = [timing[0] * (every if i else 1) for timing in timings]
            median = statistics.median(seconds)
            print(
                f"  {name:44} {median / statistics.median(t[0] for t in first):5.2f}×  "
                f"{operations / median / rate:4.0%} of the limit  seconds {', '.join(f'{s:.2f}' for s in seconds)}  "
                f"largest gap {np.abs(np.subtract(totals, expected)).max():.0e} nats"
            )
