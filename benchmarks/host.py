"""How many tokens a second the host can handle: all of `logprobe.score` but the device's own work.

The model's passes and the head are replaced by stand-ins that cost nothing, and batches are as large as on a GPU.
"""

import argparse
import statistics
from pathlib import Path
from unittest.mock import patch

import corpora
import torch
from race import timed

import logprobe as lp
from logprobe.engine.torch import runner
from logprobe.engine.torch.network import Network

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blimp", type=Path, required=True, help="BLiMP's JSON Lines: a folder or one file")
    parser.add_argument("--wikitext", type=Path, required=True, help="wiki.test.raw of WikiText-2")
    args = parser.parse_args()
    model = lp.load("openai-community/gpt2", device="cpu")
    lp.score(model, "The first call probes the model.")
    budget = runner.Budget(tokens=32768, stage=2048, positions=32768)
    with (
        patch.object(runner.Budget, "for_device", lambda device: budget),
        patch.object(runner, "suits_lanes", lambda module: False),
        patch.object(Network, "_tree_inputs", lambda *arrays: {}),
        patch.object(Network, "features", lambda self, ids, row, column: torch.zeros(len(row), 1)),
        patch.object(Network, "logits", lambda *options: None),
        patch.object(
            runner, "reduce_models", lambda logits, position, target, request: {"logprob": -torch.ones(len(target))}
        ),
    ):
        for name, texts in {
            "BLiMP": corpora.blimp(args.blimp, 1000),
            "WikiText-2": corpora.wikitext(args.wikitext),
        }.items():
            runs = [timed(lambda: lp.score(model, texts).summary["n_tokens"]) for _ in range(5)]  # noqa: B023
            seconds, n = statistics.median(run[0] for run in runs), runs[0][1]
            print(f"{name}: {n:,} tokens in {seconds:.2f} s, {n / seconds:,.0f} a second")
