"""The files of the pages on models, choices, measures, studies and corpora."""

import json

import numpy as np
import pandas as pd
import tiny
import tiny_files
import transformers
from sample_files.readers import suite
from samples import sentences

from logprobe.io.writing.export import write_file


def write(folder):
    write_models(folder)
    short, other = sentences(24, 5), sentences(24, 5, seed=1)
    tables = {
        "piqa.jsonl": {"query": short, "choices": [["tea", "the sea"]] * 24, "gold": [0, 1] * 12},
        "arc_challenge.jsonl": {"query": [f"Question: {text}" for text in short], "choices": [["tea", "sea"]] * 24}
        | {"gold": [0, 1] * 12},
        "sst2.csv": {"text": short, "label": [0, 1] * 12},
        "questions.csv": {"question": short, "A": "tea", "B": "the sea", "key": ["A", "B"] * 12},
        "tasks.jsonl": {"instruction": short, "response": other},
        "pool.jsonl": {"text": short},
        "cloze.tsv": {"Sentence": short, "Answer_1": "tea", "Percent_1": 0.5},
        "jaeger.tsv": {"Sentence": [text.replace(" ", "*") for text in short]},
        "cprag.tsv": {"context_s1": short, "context_s2": other, "expected": "tea", "within_category": "sea"}
        | {"between_category": "dog"},
    }
    words = [
        (word, zone, item) for item, text in enumerate(sentences(12, 20)) for zone, word in enumerate(text.split(), 1)
    ]
    word, zone, item = zip(*words, strict=True)
    times = np.random.default_rng(0).normal(300, 30, len(word))
    tables["stories.tsv"] = tables["times.tsv"] = {
        "word": word,
        "zone": zone,
        "item": item,
        "meanItemRT": times,
        "rt": times,
    }
    tables["meco.tsv"] = {"ref_token": word, "word_id": zone, "text_id": item, "time": times}
    for name, columns in tables.items():
        write_file(pd.DataFrame(columns), folder / name)
    for split, questions in (("test", short[:3]), ("dev", other[:2])):
        (folder / "mmlu" / split).mkdir(parents=True)
        rows = "".join(f"{question},tea,sea,dog,cat,B\n" for question in questions)
        (folder / "mmlu" / split / f"anatomy_{split}.csv").write_text(rows)
    (folder / "stories.json").write_text(json.dumps({"original": short, "sampled": other}))
    (folder / "number_prep.json").write_text(suite("(3;%match%) < (3;%mismatch%)"))
    (folder / "wiki.txt").write_text(tiny.STORY * 3)
    (folder / "wiki.test.raw").write_text(tiny.STORY * 70)


def write_models(folder):
    module = tiny_files.llama()
    module.save_pretrained(folder / "HuggingFaceTB/SmolLM2-135M")
    for name in ("F32", "Q8_0", "Q4_K_M"):
        tiny_files.write_gguf(folder / f"smol-{name}.gguf", module, quantised=name != "F32")
    tiny_files.write_arpa(folder / "news.arpa", [tiny.STORY.split()])
    config = transformers.T5Config(vocab_size=600, d_model=16, d_ff=16, num_layers=1, decoder_start_token_id=0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder / "google/flan-t5-small")
    tiny.causal_tokenizer().save_pretrained(folder / "google/flan-t5-small")
