"""Text in SentencePiece's pieces, with their offsets."""

from collections.abc import Callable
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from logprobe.core.arrays import Ints, bounds_of, ranges
from logprobe.core.errors import LogprobeError, first_line, optional_module


class PieceCutter:
    def __init__(self, path: Path, ids_of: Callable[[list[str]], Ints]) -> None:
        """`ids_of` gives the n-gram model's ids for some pieces."""
        sentencepiece = optional_module("sentencepiece", "ngram", "A SentencePiece tokenizer")
        try:
            self._processor = sentencepiece.SentencePieceProcessor(model_file=str(path))
        except (OSError, RuntimeError) as error:
            raise LogprobeError(
                f"{path} is no SentencePiece model ({first_line(error)}). Give its .model file."
            ) from error
        pieces = self._processor.id_to_piece(list(range(len(self._processor))))
        self._ids_of = ids_of
        self._ids = ids_of(pieces)
        self._lengths = np.array(list(map(len, pieces)))
        self._spellings = pa.array([piece.replace("▁", " ") for piece in pieces])

    def cut(self, string: str) -> tuple[Ints, Ints, Ints]:
        """Each piece's id, start and end.

        SentencePiece takes four times as long when it gives offsets. Where a line's pieces spell it, their lengths do.
        """
        lines = string.split("\n")
        base = bounds_of([len(line) + 1 for line in lines])[:-1]
        rows = self._processor.encode(lines, return_type="numpy")
        counts = np.array(list(map(len, rows)))
        bounds = bounds_of(counts)
        pieces = np.concatenate(rows)
        ids = self._ids[pieces]
        reached = bounds_of(self._lengths[pieces])
        before = np.repeat(reached[bounds[:-1]] + 1, counts)  # the 1 is the space that it puts before a line
        start = np.maximum(reached[:-1] - before, 0)
        end = reached[1:] - before

        spelled = pc.binary_join(pa.LargeListArray.from_arrays(bounds, self._spellings.take(pieces)), "").to_pylist()
        changed = [i for i, line in enumerate(lines) if counts[i] and spelled[i] != f" {line}"]
        slots = ranges(bounds[changed], counts[changed])
        ids[slots], start[slots], end[slots] = self._with_offsets([lines[i] for i in changed])
        shift = np.repeat(base, counts)
        return ids, start + shift, end + shift

    def _with_offsets(self, lines: list[str]) -> tuple[Ints, Ints, Ints]:
        cut = self._processor.encode(lines, return_type="offset_mapping")
        ids = self._ids_of(list(chain.from_iterable(line["pieces"] for line in cut)))
        spans = chain.from_iterable(line["offsets"] for line in cut)
        offsets = np.fromiter(chain.from_iterable(spans), np.int64, 2 * len(ids))
        return ids, offsets[0::2], offsets[1::2]
