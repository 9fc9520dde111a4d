"""What the name of a file says."""

import os
import re
from pathlib import Path

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
DELIMITER_OF = {".csv": ",", ".tsv": "\t", ".tab": "\t"}


def suffix_of(path: str) -> str:
    """The format's, under that of any compression."""
    return Path(re.sub(r"\.(gz|bz2|xz|zst|zstd)$", "", path.lower())).suffix


def natural_order(path: str) -> list[int | str]:
    """A key that puts part2 before part10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", path))]


def as_text(path: str) -> str:
    """A name's bytes need not be UTF-8, and a table can hold only text that is."""
    return os.fsencode(path).decode(errors="replace")
