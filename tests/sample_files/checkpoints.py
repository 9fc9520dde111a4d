"""The files of the page on evaluating."""

import pandas as pd
import tiny
from samples import sentences

from logprobe.io.writing.export import write_file


def write(folder):
    for step, noise in {500: 0.1, 1000: 0.4}.items():
        tiny.module("gpt2", noise=noise).save_pretrained(folder / f"runs/checkpoint-{step}")
        tiny.causal_tokenizer().save_pretrained(folder / f"runs/checkpoint-{step}")
    questions = {"question": sentences(12, 5), "choices": [["tea", "the sea"]] * 12, "answer": [0, 1] * 6}
    write_file(pd.DataFrame(questions), folder / "science.jsonl")
    (folder / "heldout").mkdir()
    (folder / "heldout/wiki.txt").write_text(" ".join(sentences(12, 8)))
    (folder / "suite.toml").write_text('[science]\nfile = "science.jsonl"\n')
