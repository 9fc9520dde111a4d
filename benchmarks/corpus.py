"""Corpus scoring: its speed against logprobe.score, two workers against one, and memory at 1× and 10×. Linux only."""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

import logprobe as lp

PARTS = ("speed", "workers", "memory", "filter")
# Runs a command, and prints the most memory that its process has held, in kB.
PEAK = """
import logprobe.cli, re, sys
try:
    logprobe.cli.main(sys.argv[1:])
finally:
    print(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0])
"""


def write_corpus(path: Path, texts: list[str], copies: int = 1) -> Path:
    with gzip.open(path, "wt", compresslevel=1) if path.suffix == ".gz" else path.open("w") as file:
        for copy in range(copies):
            file.writelines(json.dumps({"id": f"{copy}-{i}", "text": text}) + "\n" for i, text in enumerate(texts))
    return path


def speed(name: str, texts: list[str], folder: Path) -> None:
    """Both have the model loaded and warm. score_corpus also reads, fingerprints and writes."""
    model, corpus = lp.load(name, device="cpu"), write_corpus(folder / "speed.jsonl", texts)
    lp.score(model, texts[:2])
    seconds: dict[str, list[float]] = {"score": [], "score_corpus": []}
    for i, kind in enumerate(["score", "score_corpus", "score_corpus", "score"]):
        began = time.perf_counter()
        if kind == "score":
            summary = lp.score(model, texts, progress=False).summary
        else:
            summary = lp.score_corpus(model, corpus, folder / f"speed-{i}", progress=False)
        seconds[kind].append(time.perf_counter() - began)
    for kind, each in seconds.items():
        print(f"{kind}: {summary['n_scored']:,} tokens in {each[0]:.1f} and {each[1]:.1f} s")
    print(f"score_corpus has {sum(seconds['score']) / sum(seconds['score_corpus']):.1%} of the speed of score")


def workers(name: str, texts: list[str], folder: Path) -> None:
    """Scoring runs from the manifest, which is written once every worker has its model, to the last shard."""
    corpus, seconds = write_corpus(folder / "workers.jsonl", texts), []
    for count in (1, 2):
        out, began = folder / f"workers-{count}", time.perf_counter()
        command = ["corpus", corpus, "-m", name, "-o", out, "--device", "cpu", "--workers", str(count)]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run([sys.executable, "-m", "logprobe", *command], env=environment, check=True, capture_output=True)
        whole, last = time.perf_counter() - began, max(shard.stat().st_mtime for shard in out.glob("*.parquet"))
        seconds.append((last - (out / "__logprobe/manifest.json").stat().st_mtime, whole))
        print(f"--workers {count}: {seconds[-1][0]:.1f} s of scoring, {whole:.1f} s with starting and stopping")
    scoring, whole = (one / two for one, two in zip(*seconds, strict=True))
    print(f"two workers score {scoring:.2f}× as fast as one; the whole command is {whole:.2f}× as fast")


def memory(texts: list[str], scales: list[int], folder: Path) -> None:
    """With a tiny random model, which is quick, and leaves the corpus's share of memory in plain view."""
    model = tiny_model(texts, folder / "model")
    for scale in scales:
        corpus, out = write_corpus(folder / f"memory-{scale}.jsonl.gz", texts, scale), folder / f"memory-{scale}"
        scoring = peak("corpus", corpus, "-m", model, "-o", out, "--device", "cpu", "--stride", 127)
        filtering = peak(
            "filter", out, "--thirds", "--length-fair", "--no-drop-duplicates", "-o", folder / f"kept-{scale}"
        )
        lines = folder / f"lines-{scale}.txt"
        lines.write_text("\n".join(text.replace("\n", " ") for text in texts * scale), encoding="utf-8")
        rows = peak("score", lines, "--split", "line", "-m", model, "-o", folder / "rows.csv", "--stride", 127)
        size = f"{scale * len(texts):,} documents, {scale * sum(len(text.encode()) for text in texts) / 1e6:.1f} MB"
        print(f"{scale}× ({size}): corpus peaks at {scoring:,.0f} MB, filter at {filtering:,.0f}, score at {rows:,.0f}")


def filtering(texts: list[str], folder: Path, n_files: int = 24, copies: int = 12) -> None:
    """A bigram model scores the corpus. The time includes starting the workers."""
    from backends import write_arpa

    write_arpa(folder / "lm.arpa", [text.split() for text in texts], order=2)
    (folder / "files").mkdir()
    for number in range(n_files):
        write_corpus(folder / "files" / f"{number}.jsonl.gz", texts, copies)
    lp.score_corpus(folder / "lm.arpa", folder / "files", folder / "scored", progress=False)
    megabytes = n_files * copies * sum(len(text.encode()) for text in texts) / 1e6
    for count in (None, 1, 2):
        began = time.perf_counter()
        lp.filter_corpus(
            folder / "scored", folder / f"kept-by-{count}", max_percentile=50, drop_duplicates=False, workers=count
        )
        seconds = time.perf_counter() - began
        print(f"filter, workers={count}: {megabytes:,.0f} MB in {seconds:.1f} s, {megabytes / seconds:.1f} MB a second")


def peak(*command: object) -> float:
    ran = subprocess.run([sys.executable, "-c", PEAK, *map(str, command)], check=True, capture_output=True)
    return int(ran.stdout.split()[-1]) * 1024 / 1e6


def tiny_model(texts: list[str], folder: Path) -> Path:
    import tokenizers
    import transformers

    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(texts, vocab_size=1000, special_tokens=["<s>"], show_progress=False)
    plain = tokenizers.Tokenizer.from_str(backend.to_str())
    transformers.PreTrainedTokenizerFast(tokenizer_object=plain, bos_token="<s>").save_pretrained(folder)
    size = {"vocab_size": 1000, "n_positions": 128, "n_embd": 8, "n_layer": 1, "n_head": 1}
    transformers.utils.logging.disable_progress_bar()
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**size, bos_token_id=0, eos_token_id=0)).save_pretrained(
        folder
    )
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a csv with a column `text`, such as IMDb reviews")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="for speed and workers")
    parser.add_argument("--documents", type=int, default=50, help="for speed and workers; memory takes them all")
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10], help="copies of the data, for memory")
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    args = parser.parse_args()
    documents = pd.read_csv(args.data).text.tolist()
    with tempfile.TemporaryDirectory() as scratch:
        if "speed" in args.only:
            speed(args.model, documents[: args.documents], Path(scratch))
        if "workers" in args.only:
            workers(args.model, documents[: args.documents], Path(scratch))
        if "filter" in args.only:
            filtering(documents, Path(scratch))
        if "memory" in args.only:
            memory(documents, args.scales, Path(scratch))
