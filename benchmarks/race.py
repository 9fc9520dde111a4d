"""Time logprobe and its peers in turns, and check that their scores agree."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import yardstick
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
    rows: list[str] = field(default_factory=list)  # of the table, for every race so far

    def race(self, work: str, runs: dict[str, Run], operations: int, every: int = 1, leeway: float = 2e-3) -> None:
        """The first run is logprobe's. With `every`, peers score one part in so many, and their time is scaled.

        `leeway` is how many nats a total may differ by in float32.
        """
        if self.device.type != "cpu":  # each meets every shape once before it is timed
            for run in runs.values():
                run()
        results: dict[str, list[tuple[float, Any]]] = {name: [] for name in runs}
        rates = []
        for _ in range(self.repeats):
            for i, (name, run) in enumerate(runs.items()):
                if i < 2:  # just before and after logprobe's turn
                    rates.append(yardstick.rates(self.device, self.dtype))
                results[name].append(timed(run))
        by_library = {name: statistics.mean(each[name] for each in rates) for name in rates[0]}
        limit = max(by_library.values())
        listed = "; ".join(f"{name} {rate / 1e9:,.0f}" for name, rate in by_library.items())
        print(f"  least work {operations / 1e12:.2f} TFLOP; GFLOP/s: {listed}")

        ours, *others = results
        times = {
            name: [seconds * (every if name != ours else 1) for seconds, _ in own] for name, own in results.items()
        }
        medians = {name: statistics.median(own) for name, own in times.items()}
        for name in (ours, *sorted(others, key=medians.__getitem__)):  # so the fastest peer is always shown first
            gap = self._checked_gap(name, results[name][0][1], results[ours][0][1], leeway)
            ratio = "" if name == ours else f"{medians[name] / medians[ours]:.2f}×"
            share = f"{operations / medians[name] / limit:.0%}"
            about = f"{work} ({limit / 1e9:,.0f} GFLOP/s)" if name == ours else ""
            self.rows.append(f"| {about} | {name} | {medians[name]:.3g} | {ratio} | {share} |")
            each = ", ".join(f"{seconds:.2f}" for seconds in times[name])
            print(
                f"  {name:44} {ratio:6} {share:>4} of the limit  seconds {each}  largest gap {gap:.0e} nats", flush=True
            )

    def table(self) -> str:
        header = ["| work (the limit) | contestant | seconds | times as long | share of the limit |", "|---" * 5 + "|"]
        return "\n".join([*header, *self.rows])

    def _checked_gap(self, name: str, totals: Sequence[float], ours: Sequence[float], leeway: float) -> float:
        expected = ours[: len(totals)]
        if self.dtype == torch.float32:
            np.testing.assert_allclose(totals, expected, atol=leeway, rtol=1e-5, err_msg=name)
        else:
            np.testing.assert_allclose(totals, expected, atol=1, rtol=0.05, err_msg=name)
        return float(np.abs(np.subtract(totals, expected)).max())
