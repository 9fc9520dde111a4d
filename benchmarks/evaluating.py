"""What `evaluate` costs beyond loading and scoring: four checkpoints on four tasks, each run in its own process."""

import argparse
import multiprocessing
import resource
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import torch
from race import timed
from transformers import AutoModelForCausalLM, AutoTokenizer

import logprobe as lp

STEPS = (1000, 2000, 3000, 4000)
TASKS = ("questions.jsonl", "pairs.jsonl", "passages.jsonl", "text.txt")


def write_files(folder: Path, args: argparse.Namespace) -> None:
    """The last checkpoint is the model, and the earlier ones have more and more noise in their weights."""
    module, tokenizer = AutoModelForCausalLM.from_pretrained(args.model), AutoTokenizer.from_pretrained(args.model)
    torch.manual_seed(0)
    for step in reversed(STEPS):
        for each in (module, tokenizer):
            each.save_pretrained(folder / f"checkpoint-{step}")
        for weight in module.parameters():
            weight.data += 0.03 * weight.data.std() * torch.randn_like(weight)
    sources = {args.arc: args.items, args.blimp: 2 * args.items, args.lambada: args.items // 2}
    for name, (path, n) in zip(TASKS, sources.items(), strict=False):
        rows = pd.read_json(path, lines=True).sample(n, random_state=0)
        rows.to_json(folder / name, orient="records", lines=True)
    (folder / TASKS[-1]).write_text(args.wikitext.read_text()[: 100 * args.items])


def bare(folder: Path, steps: tuple[int, ...]) -> None:
    questions, pairs, passages, text = (lp.read(folder / name) for name in TASKS)
    for step in steps:
        model = lp.load(folder / f"checkpoint-{step}")
        lp.choose(model, questions, pmi=False)
        lp.pairs(model, pairs)
        lp.choose(model, passages)
        lp.score(model, text)
        del model


def evaluated(folder: Path, steps: tuple[int, ...]) -> None:
    lp.evaluate([folder / f"checkpoint-{step}" for step in steps], [folder / name for name in TASKS])


def measure(run, folder: Path, steps: tuple[int, ...]) -> tuple[float, float]:
    """Return the seconds without the imports, and the peak of resident memory in MB."""
    lp.score(folder / f"checkpoint-{steps[0]}", "This imports all that a model needs.")
    _ = lp.evaluate, lp.choose, lp.pairs
    return timed(lambda: run(folder, steps))[0], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def in_a_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def prepare(folder: Path, args: argparse.Namespace) -> None:
    write_files(folder, args)
    for step in STEPS:  # a model is probed once, and the verdict is kept on disk
        lp.score(folder / f"checkpoint-{step}", "This probes the model.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--arc", "--blimp", "--lambada"):
        parser.add_argument(flag, type=Path, required=True, help="JSON Lines")
    parser.add_argument("--wikitext", type=Path, required=True, help="wiki.test.raw of WikiText-2")
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--items", type=int, default=100, help="questions; the other tasks grow with them")
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        in_a_process(prepare, folder, args)
        turns = [[in_a_process(measure, run, folder, STEPS) for run in (bare, evaluated)] for _ in range(args.repeats)]
        _, of_one = in_a_process(measure, bare, folder, STEPS[:1])
    plain, ours = (statistics.median(seconds for seconds, _ in own) for own in zip(*turns, strict=True))
    print(f"loading and scoring {plain:.1f} s; evaluate {ours:.1f} s: {ours / plain:.2f}×")
    print(f"peak memory {max(peak for _, (_, peak) in turns):,.0f} MB; one checkpoint alone {of_one:,.0f} MB")
