"""GPT-2's perplexity on all of WikiText-2's test set, by the recipe of Hugging Face's perplexity guide."""

import argparse
import time
from pathlib import Path

import corpora

import logprobe as lp

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wikitext", type=Path, required=True, help="wiki.test.raw of WikiText-2")
    text = corpora.wikitext(parser.parse_args().wikitext)
    model, began = lp.load("openai-community/gpt2"), time.perf_counter()
    scores = lp.score(model, text, bos=False, window=1024, stride=512)
    print(scores, f"perplexity {scores.summary['perplexity']:.4f} in {time.perf_counter() - began:.0f} s", sep="\n")
