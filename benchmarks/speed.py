"""Time logprobe and its peers in one run, on a CPU or a GPU, with tokenizing and tables included."""

import argparse
import copy
import logging
import tempfile
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import corpora
import limit
import numpy as np
import peers
import subjects
import torch
import transformers
from race import Run, Track, at_best_batch_size, timed

import logprobe as lp
from logprobe.engine.protocol import OutputRequest
from logprobe.engine.reduce import reduce
from logprobe.engine.torch.head import LinearLogits
from logprobe.engine.torch.probe import exact_tiling
from logprobe.engine.torch.products import Products, use_onednn


def ours(model: lp.Model, texts: Sequence[Any], **options: Any) -> Sequence[float]:
    return list(lp.score(model, texts, progress=False, **options).texts.logprob)


def has(peer: str) -> bool:
    if find_spec(peer) is None:
        print(f"  {peer} is not installed, and is left out")
    return find_spec(peer) is not None


def stretches(texts: list[str], size: int, step: int) -> list[int]:
    """The first `size` of every `step`: stretches of a paradigm, so that a peer pads no more than in the whole."""
    return [i for i in range(len(texts)) if i % step < size]


def short_causal(args: argparse.Namespace, track: Track) -> None:
    model, texts = subjects.load(args), corpora.blimp(args.blimp, 1000 if args.full else args.pairs)
    print(f"{len(texts):,} sentences of BLiMP")
    tenth = stretches(texts, 200, 2000)
    part = [texts[i] for i in tenth] if args.full else texts
    texts = part + [texts[i] for i in sorted(set(range(len(texts))) - set(tenth))] if args.full else texts
    trial = part if args.full else [texts[i] for i in stretches(texts, 128, 4000)]
    sizes, pair = [128, 256, 512, 1024] if args.full else [16, 32, 64], (model.module, model.tokenizer)
    runs: dict[str, Run] = {"logprobe": partial(ours, model, texts)}
    if has("minicons"):
        runs |= at_best_batch_size("minicons", peers.minicons(*pair, masked=False), part, trial, sizes)
    if has("lm_eval"):
        runs |= at_best_batch_size("lm-eval loglikelihood", peers.loglikelihood(*pair), part, trial, sizes)
    runs |= at_best_batch_size("sorted padded loop", partial(peers.sorted_padded_loop, *pair), part, trial, sizes)
    work = f"{subjects.label(args)}, {len(texts):,} sentences"
    track.race(work, runs, limit.of_sentences(model, texts), every=10 if args.full else 1)


def short_masked(args: argparse.Namespace, track: Track) -> None:
    model, texts = (
        subjects.load(args, masked=True),
        corpora.blimp(args.blimp, 100 if args.full else max(1, args.pairs // 10)),
    )
    print(f"{len(texts):,} sentences of BLiMP")
    trial, sizes = (texts[:2048], [32, 64, 128, 256]) if args.full else (texts[:24], [1, 2, 4, 8])
    runs: dict[str, Run] = {"logprobe": partial(ours, model, texts)}
    if has("minicons"):
        peer = peers.minicons(model.module, model.tokenizer, masked=True)
        runs |= at_best_batch_size("minicons", peer, texts, trial, sizes)
    track.race(f"{subjects.label(args, masked=True)}, {len(texts):,} sentences", runs, limit.of_masked(model, texts))


def long_text(args: argparse.Namespace, model: lp.Model, n_tokens: int) -> str:
    return corpora.first_tokens(corpora.wikitext(args.wikitext), model.tokenizer, n_tokens)


def long_causal(args: argparse.Namespace, track: Track) -> None:
    model, n = subjects.load(args), 287_644 if args.full else args.tokens
    text = long_text(args, model, n)
    print(f"{n:,} tokens of WikiText-2, window 1024, stride 512")
    guide = partial(peers.guide_loop, model.module, model.tokenizer, window=1024, stride=512)
    guide(text[:3000])
    plain = partial(ours, model, [text], bos=False, window=1024, stride=512)
    everything = partial(plain, entropy=True, rank=True, top_k=5, word_boundary=True)
    runs: dict[str, Run] = {"logprobe": plain, "with entropy, rank, top-5 and word boundary": everything}
    work = f"{subjects.label(args)}, {n:,} tokens, stride 512"
    track.race(work, runs | {"the guide's loop": partial(guide, text)}, limit.of_windows(model, n, 1024, 512))


def rolling(args: argparse.Namespace, track: Track) -> None:
    model, n = subjects.load(args), 1 + 1023 * (280 if args.full else 10)
    text = long_text(args, model, n)
    print(f"{n:,} tokens of WikiText-2, window 1024, stride 1023")
    peer = peers.loglikelihood_rolling(model.module, model.tokenizer, text)
    trial, sizes = ([text], [4, 16, 32]) if args.full else ([long_text(args, model, 2047)], [1, 2])
    runs: dict[str, Run] = {"logprobe": partial(ours, model, [text], bos=False, window=1024, stride=1023)}
    runs |= at_best_batch_size("lm-eval loglikelihood_rolling", peer, [text], trial, sizes)
    track.race(f"{subjects.label(args)}, {n:,} tokens, stride 1023", runs, limit.of_windows(model, n, 1024, 1023))


def chunks(args: argparse.Namespace, track: Track) -> None:
    """llama-perplexity's job: chunks of 512 tokens, of which the last 255 are scored."""
    model = subjects.load(args, name=subjects.SMOL)
    ids = model.tokenizer(args.wikitext.read_text(encoding="utf-8")[:100_000], verbose=False).input_ids
    rows = [ids[first : first + 512] for first in range(0, 16 * 512, 512)]
    read = partial(ours, model, [row[257:] for row in rows], context=[row[:257] for row in rows], bos=False)
    runs: dict[str, Run] = {"logprobe": read}
    if args.gguf and has("llama_cpp"):
        for name, flash in {"llama.cpp": False, "llama.cpp, flash attention": True}.items():
            runs[name] = peers.llama_cpp(args.gguf, rows, 257, flash)
            runs[name]()
    pairs = 511 * 512 // 2
    least = len(rows) * limit.Costs.of(model).row(511, 255, pairs, pairs - 256 * 257 // 2)
    track.race("SmolLM2-135M, 16 chunks of 512", runs, least, leeway=0.1)


def exact(args: argparse.Namespace, track: Track) -> None:
    """A bfloat16 checkpoint that is scored in float32, against the same one loaded whole in float32."""
    whole = subjects.load(args)
    with tempfile.TemporaryDirectory() as folder:
        copy.deepcopy(whole.module).bfloat16().save_pretrained(folder)
        peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_kernels=False)
        model = lp.load(folder, tokenizer=whole.tokenizer, device=args.device)
        n = 50_000 if args.full else args.tokens
        text = long_text(args, model, n)
        print(f"{n:,} tokens from a bfloat16 checkpoint: {lp.score(model, 'Warm.').settings['engine']}")
        guide = partial(peers.guide_loop, peer.to(args.device), model.tokenizer, text, window=1024, stride=512)
        runs: dict[str, Run] = {"logprobe": partial(ours, model, [text], bos=False, window=1024, stride=512)}
        work = f"{subjects.label(args)} in bfloat16, exactly, {n:,} tokens"
        track.race(work, runs | {"the guide's loop in float32": guide}, limit.of_windows(model, n, 1024, 512))


def head(args: argparse.Namespace, track: Track) -> None:
    model, n = subjects.load(args), 32_768 if args.full else 2048
    layer = model.module.get_output_embeddings()
    tiling = exact_tiling(model.module)
    is_packed = args.device == "cpu" and use_onednn(model.dtype)
    states, target = torch.randn(n, layer.weight.shape[1]).to(layer.weight), np.arange(n) % len(layer.weight)
    print(f"the head alone, {n:,} positions")

    def fused() -> Sequence[float]:
        inputs = (
            LinearLogits.of(layer, states, 1.0, products=Products.for_run([layer], is_packed)),
            np.arange(n),
            target,
        )
        if tiling is None:
            return reduce(*inputs, OutputRequest())["logprob"].cpu().numpy()
        from logprobe.engine.torch.kernel import kernel_logprobs  # only where Triton is installed

        return kernel_logprobs(*inputs, tiling).cpu().numpy()

    def full() -> Sequence[float]:
        labels = torch.from_numpy(target).to(states.device)
        return -torch.nn.functional.cross_entropy(layer(states).float(), labels, reduction="none").cpu().numpy()

    runs: dict[str, Run] = {"logprobe": fused, "full logits and cross-entropy": full}
    with torch.inference_mode():
        track.race(f"{subjects.label(args)}, the head at {n:,} positions", runs, 2 * n * layer.weight.numel())
        for name, run in runs.items() if states.is_cuda else ():
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            run()
            print(f"  {name}: {(torch.cuda.max_memory_allocated() - before) / 1e6:,.0f} MB at the peak")


def scaling(args: argparse.Namespace, track: Track) -> None:
    model, texts = subjects.load(args), list(dict.fromkeys(corpora.blimp(args.blimp, 1000)))
    chosen = [texts[i] for i in np.random.default_rng(0).permutation(len(texts))[:5000]]
    few, many = (timed(partial(ours, model, chosen[:n]))[0] for n in (500, 5000))
    print(f"distinct sentences of BLiMP: 500 in {few:.1f} s, 5,000 in {many:.1f} s, {many / few:.1f} times as long")


WORKLOADS = {"short": short_causal, "masked": short_masked, "long": long_causal}
WORKLOADS |= {"rolling": rolling, "chunks": chunks, "exact": exact, "head": head, "scaling": scaling}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blimp", type=Path, required=True, help="BLiMP's JSON Lines: a folder or one file")
    parser.add_argument("--wikitext", type=Path, required=True, help="wiki.test.raw of WikiText-2")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--full", action="store_true", help="whole data sets and large batches, for a GPU")
    parser.add_argument("--pairs", type=int, default=50, help="of each paradigm; BERT gets a tenth")
    parser.add_argument("--tokens", type=int, default=20_000, help="of the long text")
    parser.add_argument("--gguf", type=Path, help="SmolLM2-135M in float32, for llama.cpp")
    parser.add_argument("--repeats", type=int, default=1)
    subjects.add_options(parser)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    print(f"torch {torch.__version__}, {arguments.device}, {torch.get_num_threads()} threads, {arguments.dtype}")
    course = Track(torch.device(arguments.device), getattr(torch, arguments.dtype), arguments.repeats)
    for workload in arguments.only:
        WORKLOADS[workload](arguments, course)
    print(f"\n{course.table()}")
