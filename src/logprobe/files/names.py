"""What the name of a file says."""

import os
import re
from pathlib import Path
from urllib.parse import urlsplit

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
DELIMITER_OF = {".csv": ",", ".tsv": "\t", ".tab": "\t", ".xls": "\t"}  # programs export tabs under Excel's old name
TABLE_SUFFIXES = (*JSON_SUFFIXES, *WORKBOOK_SUFFIXES, *DELIMITER_OF, ".parquet")


def is_local(url: str) -> bool:
    return "://" not in url


def path_in(url: str) -> str:
    """The address without a web URL's query."""
    if not url.startswith(("http://", "https://")):
        return url
    return urlsplit(url)._replace(query="", fragment="").geturl()


def suffix_of(url: str) -> str:
    """The format's, under that of any compression."""
    return Path(re.sub(r"\.(gz|bz2|xz|zst|zstd)$", "", path_in(url).lower())).suffix


def natural_order(path: str) -> list[int | str]:
    """A key that puts part2 before part10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", path))]


def as_text(path: str) -> str:
    """A name's bytes need not be UTF-8, and a table can hold only text that is."""
    return os.fsencode(path).decode(errors="replace")
