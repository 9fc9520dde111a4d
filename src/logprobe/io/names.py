"""The names and addresses of files, and what they tell."""

import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from logprobe.core.errors import LogprobeError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
DELIMITER_OF = {".csv": ",", ".tsv": "\t", ".tab": "\t", ".xls": "\t"}  # programs export tabs under Excel's old name
ARROW_SUFFIXES = (".arrow", ".feather")
FASTA_SUFFIXES = (".fasta", ".fa", ".faa", ".fna", ".ffn", ".fas")
RECORD_SUFFIXES = (*FASTA_SUFFIXES, ".wet")  # of files that are tables only if their content says so
TABLE_SUFFIXES = (*JSON_SUFFIXES, *WORKBOOK_SUFFIXES, *DELIMITER_OF, ".parquet", *ARROW_SUFFIXES)
# The folder for a corpus run's own files.
# pandas passes over a name that begins with one underscore, and `datasets` over two.
SIDE_FOLDER = "__logprobe"

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]{0,20}://)(?:([^/\s]*)@)?([^?#\s]*)(\?(?:(?!::)[^\s'\"])*)?")
_PLAIN_PARAMETER = re.compile(r"(id|gid|file|filename|name|path|download|raw|dl|format|export|ref|rev|version|page)=")


def is_local(url: str) -> bool:
    return "://" not in url


def is_on_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def without_secrets(text: str) -> str:
    """Remove the passwords from the addresses in a text, and all of a query that could be a signature."""

    def public(url: re.Match[str]) -> str:
        protocol, login, place, query = url.groups("")
        if not is_on_web(protocol):
            user = login if ":" not in login else ""
            return protocol + f"{user}@" * bool(user) + without_secrets(place + query)
        kept = "&".join(filter(_PLAIN_PARAMETER.match, query[1:].split("&")))
        return protocol + place + f"?{kept}" * bool(kept)

    return _URL.sub(public, text)


def without_query(url: str) -> str:
    """Return an address without a web URL's query."""
    if not is_on_web(url):
        return url
    return urlsplit(url)._replace(query="", fragment="").geturl()


def suffix_of(url: str) -> str:
    """Return the suffix of the file's format, which lies under that of any compression."""
    return Path(re.sub(r"\.(gz|bz2|xz|zst|zstd)$", "", without_query(url).lower())).suffix


def natural_order(path: str) -> list[int | str]:
    """Return a key for sorting that puts part2 before part10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", path))]


def printable_path(path: str) -> str:
    """Return a path as valid text. A name's bytes need not be UTF-8, and a table can hold only text that is."""
    return os.fsencode(path).decode(errors="replace")


def local_path(path: object, what: str) -> Path:
    """Return a path that is no URL, or refuse it. `what` is the subject of the message."""
    if isinstance(path, str | os.PathLike) and is_local(plain := os.fspath(path).removeprefix("file://")):
        return Path(plain).expanduser()
    raise LogprobeError(f"{what} must be a path on a local or shared file system. Give one.", kind="not local")


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"part-{number:06d}.parquet"
