"""How much of a text repeats itself. It needs no model and no spaces, so it is the same for every tokenizer."""

import numpy as np

from logprobe.core.arrays import Floats
from logprobe.scoring.job import Job, Measure, Summary, Tables

_SPAN = 16
_MIXERS = {1: 0x9E3779B97F4A7C15, 2: 0xC2B2AE3D27D4EB4F, 4: 0xFF51AFD7ED558CCD, 8: 0xC4CEB9FE1A85EC53}


class Repetition(Measure):
    option = "repetition"
    needs_every_token = False

    def add(self, job: Job, tables: Tables, summary: Summary, progress: bool | None) -> None:
        tables["texts"]["repetition"] = repetitions(job.passages.texts)


def repetitions(texts: list[str]) -> Floats:
    return np.array([repetition(text) for text in texts], float)


def repetition(text: str) -> float:
    """The share of its spans of 16 characters that occurred earlier in it. A run of whitespace is one character."""
    spans = np.frombuffer(" ".join(text.split()).encode("utf-32-le"), np.uint32).astype(np.uint64)
    if len(spans) <= _SPAN:
        return 0.0
    for width, mixer in _MIXERS.items():  # the hashes of two neighbouring spans give that of one twice as wide
        spans = spans[:-width] * np.uint64(mixer) + spans[width:]
    spans.sort()
    return float(np.count_nonzero(spans[1:] == spans[:-1]) / len(spans))
