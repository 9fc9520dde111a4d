"""Memory, loading time and speed of a bfloat16 Llama with random weights. Linux only.

With --shape llama-1b, the peer is logprobe on the same model loaded whole in float32. With llama-8b, it is a plain
forward pass of transformers that loads one layer at a time. Each runs in a process of its own.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import corpora
import limit
import numpy as np
import psutil
import torch
import yardstick
from race import timed
from safetensors.torch import load_file, save_file
from subjects import GPT2, SHAPES
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM

import logprobe as lp
from logprobe.engine.torch import loading  # noqa: F401, so that no import is timed

TOKENS = {"llama-1b": 4000, "llama-8b": 1024}


def write_model(folder: Path, shape: str) -> None:
    """Write a file for each layer. Matrices are cut from one pool of noise, since drawing billions is slow."""
    config = AutoConfig.for_model(**SHAPES[shape], max_position_embeddings=8192, dtype="bfloat16")
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in LlamaForCausalLM(config).named_parameters()}
    torch.manual_seed(0)
    pool = (0.02 * torch.randn(2**25 + 13)).bfloat16()
    files = {name: re.sub(r"(\.\d+)\..*", r"\1", name) + ".safetensors" for name in shapes}

    def values(size: torch.Size) -> torch.Tensor:
        noise = pool.roll(int(torch.randint(len(pool), ()))).repeat(size.numel() // len(pool) + 1)
        return noise[: size.numel()].view(size) if len(size) > 1 else torch.ones(size, dtype=torch.bfloat16)

    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(GPT2).save_pretrained(folder)
    for file in set(files.values()):
        save_file({name: values(shapes[name]) for name in shapes if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def private_mb() -> float:
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def with_logprobe(folder: Path, text: str, is_whole: bool) -> list[float]:
    seen = [private_mb()]

    def watch() -> None:
        while True:
            time.sleep(0.02)
            seen.append(private_mb())

    def first_score() -> lp.Model:
        model = lp.load(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32) if is_whole else folder)
        lp.score(model, "The otters slept.")
        return model

    threading.Thread(target=watch, daemon=True).start()
    loading_seconds, model = timed(first_score)
    seconds, scores = timed(partial(lp.score, model, text, progress=False))
    peak = max(seen)
    n = scores.summary["n_scored"]
    rate = max(yardstick.rates(torch.device("cpu"), torch.float32).values())
    share = limit.of_windows(model, n + 1, 4096, 2048) / seconds / rate
    print(
        f"  load and first score {loading_seconds:.1f} s; {n:,} tokens {seconds:.1f} s, {share:.0%} of "
        f"{rate / 1e9:.0f} GFLOP/s; private memory {peak:,.0f} MB; {scores.settings['engine']}"
    )
    return scores.tokens.logprob.tolist()


@torch.inference_mode()
def layer_by_layer(folder: Path, text: str) -> list[float]:
    def fetch(name: str, layer: torch.nn.Module, args: object) -> None:
        stored = load_file(next(folder.glob(f"{name}.*safetensors")))
        layer.load_state_dict({key[len(name) + 1 :]: each.float() for key, each in stored.items()}, assign=True)

    config, tokenizer = AutoConfig.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    with torch.device("meta"):
        module = LlamaForCausalLM(config).float().eval()
    module.model.rotary_emb = type(module.model.rotary_emb)(config)
    for name, layer in module.named_modules():
        if re.fullmatch(r"lm_head|model\.(embed_tokens|norm|layers\.\d+)", name):
            layer.register_forward_pre_hook(partial(fetch, name))
            layer.register_forward_hook(lambda layer, args, output: layer.to("meta") and None)
    ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer(text).input_ids]])
    logits = module(ids[:, :-1], use_cache=False).logits[0]
    return (-torch.nn.functional.cross_entropy(logits, ids[0, 1:], reduction="none")).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the model is written, unless it is there: 2.5 or 16 GB")
    parser.add_argument("--wikitext", type=Path, required=True, help="wiki.test.raw of WikiText-2")
    parser.add_argument("--shape", choices=TOKENS, default="llama-1b")
    parser.add_argument("--free", type=float, help="GB of memory to leave free in the second run, by holding the rest")
    parser.add_argument("--only", choices=["stored", "whole", "plain"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        tokenizer = AutoTokenizer.from_pretrained(args.folder)
        text = corpora.first_tokens(corpora.wikitext(args.wikitext), tokenizer, TOKENS[args.shape])
        run = layer_by_layer if args.only == "plain" else partial(with_logprobe, is_whole=args.only == "whole")
        np.save(Path(os.environ["LOGPROBE_CACHE"], args.only), run(args.folder, text))
        return
    if not args.folder.exists():
        write_model(args.folder, args.shape)
    peer = "whole" if args.shape == "llama-1b" else "plain"
    with tempfile.TemporaryDirectory() as cache:

        def run_alone(label: str, only: str) -> np.ndarray:
            print(label, flush=True)
            subprocess.run(
                [sys.executable, *sys.argv, "--only", only], env=os.environ | {"LOGPROBE_CACHE": cache}, check=True
            )
            return np.load(Path(cache, f"{only}.npy"))

        expected = run_alone("the peer", peer)
        found = [run_alone("as stored, the first time", "stored")]
        ballast = np.ones(
            max(0, int(psutil.virtual_memory().available - 1e9 * args.free)) if args.free else 0, np.uint8
        )
        found.append(run_alone(f"as stored, again, with {ballast.nbytes / 1e9:.1f} GB held", "stored"))
    print(f"largest gap of a token: {np.abs(np.array(found) - expected).max():.1e} nats")


if __name__ == "__main__":
    main()
