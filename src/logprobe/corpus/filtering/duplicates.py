"""Which documents are exact copies of an earlier one. Digests are sorted on disk, a part of them at a time."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from logprobe.core.arrays import Bools, Ints
from logprobe.io.writing.atomic import replacing_file

DIGEST = ["digest_high", "digest_low"]
MOST_SORTED = 4_000_000  # documents at once
_MARKS = "duplicates"  # a byte for each record


def mark_duplicates(blocks: Iterable[pd.DataFrame], n_records: int, folder: Path) -> None:
    if (folder / _MARKS).exists():
        return
    n_parts = n_records // MOST_SORTED + 1
    with replacing_file(folder / _MARKS) as temporary, TemporaryDirectory(dir=folder) as parts:
        marks = np.memmap(temporary, bool, "w+", shape=n_records)
        for documents in blocks:
            documents = documents[[*DIGEST, "text_id"]]
            is_repeated = documents.duplicated(DIGEST)  # so that a million copies of one text don't fill a part
            marks[documents.text_id[is_repeated]] = True
            firsts = documents[~is_repeated]
            for part, own in firsts.groupby(firsts[DIGEST[0]] % n_parts):
                with Path(parts, str(part)).open("ab") as file:
                    file.write(own.to_numpy(np.uint64).tobytes())
        for path in Path(parts).iterdir():
            rows = np.fromfile(path, np.uint64).reshape(-1, 3)
            marks[rows[pd.DataFrame(rows[:, :2]).duplicated(), 2]] = True
        marks.flush()
        del marks  # Windows can't rename a file that is mapped


def duplicates_among(text_id: Ints, folder: Path) -> Bools:
    """`text_id` ascends."""
    if not len(text_id):
        return np.zeros(0, bool)
    first = int(text_id[0])
    return np.fromfile(folder / _MARKS, bool, int(text_id[-1]) - first + 1, offset=first)[text_id - first]
