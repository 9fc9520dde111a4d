"""The speed and the error of bfloat16 beside float32's, on one text."""

import argparse
import statistics
from functools import partial
from pathlib import Path

import corpora
import subjects
from race import timed

import logprobe as lp

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wikitext", type=Path, required=True, help="wiki.test.raw of WikiText-2")
    args = parser.parse_args()
    for name in (subjects.GPT2, subjects.SMOL):
        models = [lp.load(name, dtype=dtype) for dtype in ("float32", "bfloat16")]
        text = corpora.first_tokens(corpora.wikitext(args.wikitext), models[0].tokenizer, 1023)
        runs = [partial(lp.score, model, text, window=512, stride=511, progress=False) for model in models]
        exact, half = (run() for run in runs)
        turns = [[timed(run)[0] for run in runs] for _ in range(3)]
        slow, fast = map(statistics.median, zip(*turns, strict=True))
        errors = (half.tokens.logprob - exact.tokens.logprob).abs()
        print(
            f"{name}: bfloat16 is {slow / fast:.2f}× as fast ({half.settings['engine']}); a token is off by "
            f"{errors.mean():.3f} nats on average and {errors.max():.2f} at most; perplexity "
            f"{half.summary['perplexity']:.3f} for {exact.summary['perplexity']:.3f}"
        )
