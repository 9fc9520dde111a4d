"""Check logprobe against the forward pass of a tiny random model of every type that transformers lists.

    python scripts/sweep/run.py [TYPE...]

It exits with 1 if any score is wrong, or if logprobe raises anything but a LogprobeError.
"""

import argparse
import os
import sys
import time
import warnings
from pathlib import Path

# These must come before the imports that read them.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # a pool of threads doesn't survive a fork
os.environ["TOKENIZERS_PARALLELISM"] = "false"
sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))

import transformers
from isolation import judge_apart
from models import Case, all_cases
from report import line, table
from verdicts import CRASHED, WRONG, judge


def chosen_cases() -> list[Case]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="a model type, such as gpt2; by default all")
    types = set(parser.parse_args().types)
    cases = all_cases()
    if unknown := types - {case.model_type for case in cases}:
        parser.error(f"transformers lists no language model of the type {', '.join(sorted(unknown))}")
    return [case for case in cases if not types or case.model_type in types]


def main() -> int:
    cases = chosen_cases()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    list(judge(Case("causal", "gpt2")))  # so that each forked process finds the slow imports done

    results = {}
    for case in cases:
        began = time.monotonic()
        results[case] = judge_apart(case)
        print(line(case, results[case], time.monotonic() - began), flush=True)
    print(f"\ntransformers {transformers.__version__}\n\n{table(results)}")
    words = {verdict.word for verdicts in results.values() for verdict in verdicts}
    return int(WRONG in words or CRASHED in words)


if __name__ == "__main__":
    sys.exit(main())
