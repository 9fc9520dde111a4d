"""Peak memory of scoring one long text, above what the process holds once the model is loaded. Linux only."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import corpora

import logprobe as lp

WORKLOADS = {"HuggingFaceTB/SmolLM2-135M": 8000, "google-bert/bert-base-cased": 500}


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def measure(name: str, wikitext: Path) -> None:
    model = lp.load(name, device="cpu")
    model.module.eval()  # asking for the module converts all weights
    text = corpora.first_tokens(corpora.wikitext(wikitext), model.tokenizer, WORKLOADS[name])
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak of loading
    loaded = megabytes("VmRSS")
    n_scored = lp.score(model, text).summary["n_scored"]
    more = megabytes("VmHWM") - loaded
    print(f"{name}, {n_scored:,} tokens: {loaded:,.0f} MB after loading, {more:,.0f} MB more at the peak")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wikitext", type=Path, required=True, help="wiki.test.raw of WikiText-2")
    parser.add_argument("--model", choices=WORKLOADS, help="by default each, in a process of its own")
    args = parser.parse_args()
    if args.model:
        measure(args.model, args.wikitext)
    else:
        for workload in WORKLOADS:
            subprocess.run([sys.executable, *sys.argv, "--model", workload], check=True)
