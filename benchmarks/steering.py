"""What scaling the head's bias costs, against transformers' plain `generate` on the same prompts."""

import argparse
import statistics
import time

import torch

import logprobe as lp

PROMPTS = [f"On day {day} of the voyage, the captain" for day in range(10, 26)]
TOKENS = 40

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    model = lp.load(args.model)
    inputs = model.tokenizer([model.tokenizer.eos_token + prompt for prompt in PROMPTS], return_tensors="pt")
    options = {"do_sample": True, "top_k": 0, "top_p": 0.9, "max_new_tokens": TOKENS}
    options |= {"pad_token_id": model.tokenizer.eos_token_id, **inputs.to(model.device)}
    processor = lp.logits_processor(model, bias_scale=0.7)
    runs = {
        "plain generate": lambda: model.module.generate(**options),
        "with the processor": lambda: model.module.generate(**options, logits_processor=[processor]),
        "logprobe.generate": lambda: lp.generate(model, PROMPTS, bias_scale=0.7, max_new_tokens=TOKENS, progress=False),
    }
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(args.repeats + 1):  # in turns, and the first round only warms up
        for name, run in runs.items():
            began = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - began)
    print(f"{args.model}, {len(PROMPTS)} prompts, {TOKENS} new tokens, {torch.get_num_threads()} threads")
    for name, own in seconds.items():
        ratio = statistics.median(own[1:]) / statistics.median(seconds["plain generate"][1:])
        print(f"  {name:20} {ratio:.3f}×  seconds {', '.join(f'{s:.2f}' for s in own[1:])}")
