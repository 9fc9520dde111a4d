"""lm-evaluation-harness with the model `logprobe` against `hf`, on three tasks whose data are local files."""

import argparse
import logging
import os
from pathlib import Path
from typing import Any

os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # or `datasets` reports each load to a server

import lm_eval
import numpy as np
from lm_eval.tasks import TaskManager
from peers import harness
from race import timed

import logprobe as lp

PROMPTS = {
    "arc": "{{query}}\nAnswer:",
    "piqa": "{{query | trim}}\nAnswer:",
    "hellaswag": "{{activity_label}}: {{ctx}}",
}


def task(name: str, file: Path, sampler: str) -> dict[str, Any]:
    choices, answer = ("endings", "{{label}}") if name == "hellaswag" else ("choices", "gold")
    return {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(file), "train": str(file)}},
        "test_split": "test",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": sampler},
        "output_type": "multiple_choice",
        "doc_to_text": PROMPTS[name],
        "doc_to_choice": "{{" + choices + "}}",
        "doc_to_target": answer,
    }


def run(model: Any, config: dict[str, Any], shots: int, limit: int) -> tuple[float, list[Any], np.ndarray]:
    """Return the seconds that the model took, each question's verdicts, and each choice's log-probability."""
    seconds = []

    def loglikelihood(requests: list[Any]) -> Any:
        own, answers = timed(lambda: type(model).loglikelihood(model, requests))
        seconds.append(own)
        return answers

    model.loglikelihood = loglikelihood
    tasks = TaskManager(include_defaults=False).load([dict(config)])
    [loaded] = tasks["tasks"].values()
    loaded.set_config("num_fewshot", shots)
    loaded.set_fewshot_seed(1234)
    [samples] = lm_eval.evaluate(model, tasks, limit=limit, bootstrap_iters=0)["samples"].values()
    totals = np.array([total for each in samples for total, _ in each["filtered_resps"]])
    return sum(seconds), [(each["acc"], each["acc_norm"]) for each in samples], totals


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--arc", "--piqa", "--hellaswag"):
        parser.add_argument(flag, type=Path, required=True, help="JSON Lines")
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--shots", type=int, default=0)
    parser.add_argument("--sampler", default="first_n", choices=["first_n", "default"], help="default draws anew")
    parser.add_argument("--questions", type=int, default=60, help="of each task")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4, 16], help="hf gets the best")
    args = parser.parse_args()
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    model = lp.load(args.model)
    lp.score(model, "The first call probes the model.")
    peers = [harness(model.module, model.tokenizer, batch_size=size) for size in args.batch_sizes]
    rows = []
    for name in PROMPTS:
        arguments = task(name, getattr(args, name), args.sampler), args.shots, args.questions
        ours, verdicts, totals = run(lp.harness_model(model), *arguments)
        theirs, expected, found = min((run(peer, *arguments) for peer in peers), key=lambda each: each[0])
        n_same = sum(own == other for own, other in zip(verdicts, expected, strict=True))
        rows.append((ours, theirs))
        print(
            f"{name}, {args.shots} shots: {ours:.1f} s; hf {theirs:.1f} s; {theirs / ours:.2f}×; "
            f"the same verdicts on {n_same} of {len(verdicts)}; largest gap {np.abs(totals - found).max():.0e} nats"
        )
    ours, theirs = np.sum(rows, axis=0)
    print(f"all three: {ours:.1f} s; hf {theirs:.1f} s; {theirs / ours:.2f}×")
