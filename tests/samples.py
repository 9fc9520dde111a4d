"""A folder with the files that the manual's examples name, and tiny models under the hub names that they use."""

import gzip
import json
import random
import runpy
from pathlib import Path

import pandas as pd
import peft
import pytest
import tiny
from typer.core import TyperOption

import logprobe as lp
from logprobe.io.writing.export import write_file

ROOT = Path(__file__).parent.parent
needs_flag_types = pytest.mark.skipif(
    not hasattr(TyperOption, "display_type"), reason="This typer is too old to list what follows each flag."
)
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
CAUSAL = {
    "openai-community/gpt2": "gpt2",
    "distilbert/distilgpt2": "gpt_bigcode",
    "EleutherAI/pythia-70m": "gpt_neox",
    "EleutherAI/pythia-14m": "gpt_neox",
    "wiki-model": "llama",
    "HuggingFaceTB/SmolLM2-135M": "llama",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
}


def sentences(n, words, seed=0):
    chance, vocabulary = random.Random(seed), [word.strip(".,") for word in tiny.STORY.split()]
    return [" ".join(chance.choices(vocabulary, k=chance.randint(words, 2 * words))) + "." for _ in range(n)]


def write_all(folder):
    write_models(folder)
    write_texts(folder)
    write_stimuli(folder)
    write_fine_tune(folder)
    (folder / "examples").symlink_to(ROOT / "examples")
    for script in sorted(ROOT.glob("tests/sample_files/*.py")):  # those of one page each
        runpy.run_path(script)["write"](folder)
    (folder / "net.py").write_text("import logprobe as lp\nbuild = lambda: lp.nn.CausalMLP(128, 9, 16, time_dim=0)\n")
    for run, model in {"run": "gpt2", "run1": "gpt2", "run2": "distilgpt2"}.items():
        lp.score(next(folder.glob(f"*/{model}")), sentences(12, 5)).save(folder / run)


def write_models(folder):
    for name, family in CAUSAL.items():
        tokenizer = tiny.causal_tokenizer(**{"chat_template": TEMPLATE} if name.endswith("Instruct") else {})
        tiny.module(family, vocab_size=len(tokenizer)).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    for name in ("google-bert/bert-base-cased", "google-bert/bert-base-multilingual-cased"):
        tiny.module("bert", masked=True).save_pretrained(folder / name)
        tiny.masked_tokenizer().save_pretrained(folder / name)


def write_texts(folder):
    short, long = sentences(30, 5), sentences(24, 30)
    for name in ("sentences.txt", "chapter.txt", "book.txt", "corpus.txt", "human.txt"):
        texts = {"sentences.txt": short, "human.txt": sentences(10, 80)}.get(name, long)
        (folder / name).write_text("\n".join(texts) + "\n")
    for name in ("texts.csv", "reference.csv", "sentences.csv"):
        write_file(pd.DataFrame({"text": short}), folder / name)
    write_file(pd.DataFrame({"abstract": long}), folder / "abstracts.csv")
    for name, field in (("data", "text"), ("reviews", "body")):
        (folder / name).mkdir()
        lines = "".join(json.dumps({field: text}) + "\n" for text in long)
        (folder / name / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))


def write_fine_tune(folder):
    base = tiny.module("llama", vocab_size=len(tiny.causal_tokenizer()))
    base.name_or_path = "HuggingFaceTB/SmolLM2-135M-Instruct"
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(base, lora).save_pretrained(folder / "my-lora", save_embedding_layers=False)
    texts = pd.DataFrame({"prompt": sentences(24, 3), "chosen": sentences(24, 4), "rejected": sentences(24, 5)})
    write_file(texts, folder / "preferences.jsonl")
    write_file(texts.rename(columns={"chosen": "completion"}), folder / "answers.jsonl")
    chats = [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b, _ in texts.to_numpy()]
    write_file(pd.DataFrame({"domain": list("abcdefgh") * 3, "messages": chats}), folder / "chats.jsonl")


def write_stimuli(folder):
    good, bad = sentences(6, 5), sentences(6, 5, seed=1)
    write_file(pd.DataFrame({"item": range(6), "sentence": good}), folder / "items.xlsx")
    garden = {"construction": ["NP/Z", "MV/RR"] * 3, "ambiguous": bad, "ambiguous_at": 3, "control": good}
    write_file(pd.DataFrame(garden | {"control_at": 4}), folder / "garden.xlsx")
    write_file(pd.DataFrame({"good": good, "bad": bad}), folder / "pairs.csv")
    (folder / "blimp").mkdir()
    write_file(pd.DataFrame({"sentence_good": good, "sentence_bad": bad, "UID": "a"}), folder / "blimp/a.jsonl")
    words = [(word, zone, item) for item, text in enumerate(good) for zone, word in enumerate(text.split(), 1)]
    words = pd.DataFrame(words, columns=["word", "zone", "item"])
    words.to_csv(folder / "all_stories.tok", sep="\t", index=False)
