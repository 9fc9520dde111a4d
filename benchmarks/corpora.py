"""The public data that the benchmarks read. docs/benchmarks.md says where to get it."""

import gzip
import json
from collections import Counter
from pathlib import Path
from typing import Any


def blimp(path: Path, pairs_each: int) -> list[str]:
    """The first pairs of each paradigm, good and bad in turn, from a folder of JSON Lines files or from one file."""
    seen: Counter[str] = Counter()
    sentences = []
    for file in sorted(path.glob("*.jsonl*")) if path.is_dir() else [path]:
        with (gzip.open if file.suffix == ".gz" else open)(file, "rt", encoding="utf-8") as lines:
            for pair in map(json.loads, lines):
                seen[pair["UID"]] += 1
                if seen[pair["UID"]] <= pairs_each:
                    sentences += [pair["sentence_good"], pair["sentence_bad"]]
    return sentences


def wikitext(path: Path) -> str:
    """The raw file as Hugging Face's perplexity guide sees it: the data set's rows, joined by blank lines."""
    with path.open(encoding="utf-8") as lines:
        return "\n\n".join(line if line.strip() else "" for line in lines)


def first_tokens(text: str, tokenizer: Any, n_tokens: int) -> str:
    encoding = tokenizer(text[: 12 * n_tokens], add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return text[: encoding.offset_mapping[n_tokens - 1][1]]
