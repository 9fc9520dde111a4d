"""`choose` against lm-evaluation-harness, and what measures cost beside plain scores."""

import argparse
import gzip
import json
import statistics
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
from peers import harness
from race import timed

import logprobe as lp

TEMPLATE = "{query}\nAnswer:"
OF_ONE_MODEL = ["min_k", "min_k_plus", "zlib", "fast_detect", "uid"]


def loglikelihoods(peer: Any, pairs: list[tuple[str, str]], batch_size: int) -> list[tuple[float, bool]]:
    peer.batch_size_per_gpu = batch_size
    return peer.loglikelihood([SimpleNamespace(args=pair) for pair in pairs], True)


def piqa(model: lp.Model, file: Path, n_questions: int, shots: int, batch_sizes: list[int]) -> None:
    """The file's last questions are the examples. The harness gets its best batch size, and no PMI is computed."""
    table = pd.read_json(file, lines=True)
    asked = table[:n_questions]
    shown = table.tail(5).head(shots)
    opening = "".join(f"{row.query.strip()}\nAnswer: {row.choices[row.gold].strip()}\n\n" for row in shown.itertuples())
    rows = asked.itertuples()
    pairs = [(f"{opening}{row.query.strip()}\nAnswer:", f" {each.strip()}") for row in rows for each in row.choices]
    questions, examples = (
        lp.read(each, column="choices", context_template=TEMPLATE) for each in (asked, table.tail(5))
    )
    peer = harness(model.module, model.tokenizer)
    lp.score(model, "warm")
    ours, result = timed(lambda: lp.choose(model, questions, answer="gold", examples=examples, shots=shots, pmi=False))
    runs = {size: timed(lambda size=size: loglikelihoods(peer, pairs, size)) for size in batch_sizes}
    size = min(runs, key=lambda size: runs[size][0])
    theirs, found = runs[size]
    gap = np.abs(result.choices.logprob - [total for total, _ in found]).max()
    print(
        f"{n_questions} questions, {shots} shots: {ours:.1f} s; the harness, batch {size}, {theirs:.1f} s; "
        f"{theirs / ours:.2f}×; largest gap {gap:.0e} nats"
    )


def lambada(model: lp.Model, file: Path, n_texts: int) -> None:
    with gzip.open(file, "rt", encoding="utf-8") as lines:
        texts = [json.loads(line)["text"] for line in lines][:n_texts]
    table = lp.choose(model, lp.read(pd.DataFrame({"text": texts})), last_word=True).table
    pairs = [(text.rpartition(" ")[0], " " + text.rpartition(" ")[2]) for text in texts]
    totals, greedy = zip(*loglikelihoods(harness(model.module, model.tokenizer), pairs, 8), strict=True)
    n_same = (table.correct == list(greedy)).sum()
    gap = np.abs(table.logprob - totals).max()
    print(f"LAMBADA: the same verdict on {n_same} of {n_texts}; largest gap {gap:.0e} nats")


def measures(model: lp.Model, file: Path, n_texts: int, repeats: int) -> None:
    texts = json.loads(file.read_bytes())["original"][:n_texts]
    lp.score(model, texts[:2])
    turns = [
        [timed(lambda own=own: lp.score(model, texts, measures=own))[0] for own in ([], OF_ONE_MODEL)]
        for _ in range(repeats)
    ]
    plain, measured = map(statistics.median, zip(*turns, strict=True))
    print(f"plain {plain:.1f} s; with {', '.join(OF_ONE_MODEL)} {measured:.1f} s: {measured / plain - 1:+.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--piqa", type=Path, help="JSON Lines with query, choices and gold")
    parser.add_argument("--questions", type=int, default=200)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--lambada", type=Path, help="OpenAI's test set, as jsonl.gz")
    parser.add_argument("--stories", type=Path, help="JSON with a list of texts under `original`")
    args = parser.parse_args()
    loaded = lp.load(args.model)
    if args.piqa:
        piqa(loaded, args.piqa, args.questions, 0, args.batch_sizes)
        piqa(loaded, args.piqa, args.questions // 4, 5, args.batch_sizes)
    if args.lambada:
        lambada(loaded, args.lambada, args.questions)
    if args.stories:
        measures(lp.load("openai-community/gpt2"), args.stories, 6, 7)
