"""The models that the benchmarks run: pretrained, or with random weights in a real shape where there is no network."""

import argparse

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

import logprobe as lp

GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-cased"
SMOL = "HuggingFaceTB/SmolLM2-135M"
SHAPES = {
    "gpt2": {"model_type": "gpt2"},
    "bert": {"model_type": "bert", "vocab_size": 28_996},
    "llama-1b": {
        "model_type": "llama",
        "vocab_size": 128_256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
}
SHAPES["llama-8b"] = SHAPES["llama-1b"] | {
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "tie_word_embeddings": False,
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument(
        "--causal", default=GPT2, help="a hub name or a folder; with --shape, only its tokenizer is used"
    )
    parser.add_argument("--masked", default=BERT, help="likewise")
    parser.add_argument("--shape", choices=["gpt2", "llama-1b"], help="random weights in this shape, and in BERT's")


def label(args: argparse.Namespace, masked: bool = False) -> str:
    if args.shape:
        return f"the shape of {'bert' if masked else args.shape}"
    return (args.masked if masked else args.causal).rpartition("/")[2]


def load(args: argparse.Namespace, masked: bool = False, name: str | None = None) -> lp.Model:
    """logprobe and its peers all run this one module."""
    name = name or (args.masked if masked else args.causal)
    dtype = getattr(torch, args.dtype)
    auto = AutoModelForMaskedLM if masked else AutoModelForCausalLM
    if args.shape:
        torch.manual_seed(0)
        module = auto.from_config(AutoConfig.for_model(**SHAPES["bert" if masked else args.shape]), dtype=dtype)
    else:
        module = auto.from_pretrained(name, dtype=dtype)
    model = lp.load(module.to(args.device).eval(), tokenizer=AutoTokenizer.from_pretrained(name))
    print(f"\n{type(module).__name__}: {lp.score(model, 'The first call probes the model.').settings['engine']}")
    return model
