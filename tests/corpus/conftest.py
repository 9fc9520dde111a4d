import json
import random
from pathlib import Path

import pandas as pd
import pytest
import tiny

import logprobe as lp


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def documents():
    """Gives that many different records, always the same."""

    def make(count, longest=30):
        chance, words = random.Random(0), tiny.STORY.split()
        texts = (" ".join(chance.choices(words, k=chance.randint(4, longest))) for _ in range(count))
        return [{"id": i, "text": text, "language": "ab"[i % 4 == 0]} for i, text in enumerate(texts)]

    return make


@pytest.fixture(scope="session")
def jsonl():
    """Writes records, and gives the bytes of the file."""

    def write(path, records):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(data := "".join(json.dumps(record) + "\n" for record in records).encode())
        return data

    return write


@pytest.fixture
def scored(causal):
    """Scores into the folder `out`, and gives its table."""

    def run(inputs, output="out", **options):
        lp.score_corpus(causal, inputs, output, **options)
        return pd.read_parquet(output)

    return run
