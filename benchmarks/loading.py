"""The time of a fresh process that scores one word with a cached GPT-2, with logprobe and with plain transformers."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

PLAIN = """
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
module, tokenizer = (auto.from_pretrained("openai-community/gpt2") for auto in (AutoModelForCausalLM, AutoTokenizer))
with torch.inference_mode():
    module(**tokenizer("Go.", return_tensors="pt"))
"""
OURS = """
import logprobe as lp
lp.score(lp.load("openai-community/gpt2", device="cpu"), "Go.")
"""


def seconds(program: str, **variables: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", program], capture_output=True, check=True, env=os.environ | variables)
    return time.perf_counter() - began


if __name__ == "__main__":
    seconds(OURS)  # which fills the caches
    os.environ["HF_HUB_OFFLINE"] = "1"
    runs: dict[str, list[float]] = {"transformers": [], "logprobe": [], "logprobe, the first time": []}
    for _ in range(5):
        runs["transformers"].append(seconds(PLAIN))
        runs["logprobe"].append(seconds(OURS))
        with tempfile.TemporaryDirectory() as empty:
            runs["logprobe, the first time"].append(seconds(OURS, LOGPROBE_CACHE=empty))
    plain = statistics.median(runs["transformers"])
    for name, own in runs.items():
        median = statistics.median(own)
        print(f"{name:25} {median:.2f} s ({min(own):.2f} to {max(own):.2f})  {median / plain - 1:+.0%}")
