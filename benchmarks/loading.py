"""The time from a fresh process to the first score of a cached GPT-2, with logprobe and with plain transformers."""

import os
import statistics
import subprocess
import sys
import time

PROGRAMS = {
    "transformers": """
import time, torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2LMHeadModel
began = time.perf_counter()
module, tokenizer = (auto.from_pretrained("openai-community/gpt2") for auto in (AutoModelForCausalLM, AutoTokenizer))
with torch.inference_mode():
    module(**tokenizer("Go.", return_tensors="pt"))
""",
    "logprobe": """
import time
from logprobe import load, score
from transformers import GPT2LMHeadModel
began = time.perf_counter()
score(load("openai-community/gpt2", device="cpu"), "Go.")
""",
}

if __name__ == "__main__":
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in PROGRAMS}
    for turn in range(6):  # the first fills the caches
        for name, program in PROGRAMS.items():
            command = [sys.executable, "-c", f"{program}print(time.perf_counter() - began)"]
            began, offline = time.perf_counter(), {"HF_HUB_OFFLINE": "1"} if turn else {}
            ran = subprocess.run(command, capture_output=True, check=True, env=os.environ | offline)
            runs[name].append((time.perf_counter() - began, float(ran.stdout)))
    for name, own in runs.items():
        whole, loading = map(statistics.median, zip(*own[1:], strict=True))
        print(f"{name:13} {whole:.2f} s in all; {loading:.2f} s after the imports")
