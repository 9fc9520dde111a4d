"""The words that an n-gram model knows, which KenLM's Python module doesn't list."""

import bz2
import gzip
import lzma
import mmap
import struct
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import Any

from logprobe.core.errors import LogprobeError

BINARY_MAGIC = b"mmap lm http://kheafield.com/code"
MARKERS = ("<unk>", "<s>", "</s>")

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_N_UNIGRAMS_AT = 108  # in a binary's header: lm/binary_format.cc


def words_in(path: Path) -> list[str]:
    """The markers first and the others sorted, so that an ARPA file and its binary give the same ids."""
    with path.open("rb") as file:
        is_binary = file.read(len(BINARY_MAGIC)) == BINARY_MAGIC
    spelled = _in_binary(path) if is_binary else _in_arpa(path)
    words = b"\n".join(spelled).decode(errors="replace").split("\n")
    return [*MARKERS, *sorted(set(words) - set(MARKERS))]


def _in_arpa(path: Path) -> list[bytes]:
    with _OPENERS.get(path.suffix, open)(path, "rb") as file:
        for line in file:
            if line.strip() == b"\\1-grams:":
                break
        entries = map(bytes.split, takewhile(lambda line: not line.startswith(b"\\"), file))
        return [fields[1] for fields in entries if fields]


def _in_binary(path: Path) -> list[bytes]:
    """They are at the file's end, each closed by a zero byte, from <unk> on."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        (n_words,) = struct.unpack_from("Q", data, _N_UNIGRAMS_AT)
        start = len(data)
        while (start := data.rfind(b"<unk>\0", 0, start)) >= 0:
            if len(words := data[start:].split(b"\0")[:-1]) >= n_words:
                return words
    raise LogprobeError(f"{path} doesn't list its words. Build it again with build_binary, without -v.")
