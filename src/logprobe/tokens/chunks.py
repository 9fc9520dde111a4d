"""Tokenize each distinct word once. Most of a corpus is repeats, and the tokenizer is the slowest step on the host.

A chunk begins at each space that follows a visible ASCII character. Most tokenizers never look across such a place.
"""

import json
from collections.abc import Callable
from itertools import pairwise, product
from typing import Any

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from logprobe.ragged import Ints, bounds_of, owners, ranges

Arrays = tuple[Ints, ...]  # the tokens in each string; then each token's id, start, end and word
Tokenize = Callable[[list[str]], Arrays]

_RUN = 128  # chunks
_LOCAL_NORMALIZERS = {"NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "BertNormalizer"}
_ENDS, _BEGINNINGS = (
    ["of", "A", "12", ".", "'", "_", ")"],
    ["the", "I", "34", ".", "'s", " a", "\nb", "\tc", "寿", "\u0301", ""],
)


def in_chunks(tokenize: Tokenize, strings: list[str]) -> Arrays:
    data = pa.array(strings, pa.large_string())
    edges, buffer = np.frombuffer(data.buffers()[1], np.int64)[: len(strings) + 1], data.buffers()[2]
    octets = np.frombuffer(buffer, np.uint8)[: edges[-1]]
    opens = np.zeros(len(octets) + 1, bool)
    opens[1:-1] = (octets[1:] == 32) & (octets[:-1] > 32) & (octets[:-1] < 127)
    opens[edges] = True
    cuts = np.flatnonzero(opens)
    chunks = pa.LargeStringArray.from_buffers(len(cuts) - 1, pa.py_buffer(cuts), buffer).dictionary_encode()
    distinct, which = chunks.dictionary.to_pylist(), chunks.indices.to_numpy()
    sizes = np.fromiter(map(len, distinct), np.int64, len(distinct))
    counts, ids, start, end, word = _in_runs(tokenize, distinct, sizes)

    first_chunk, n_tokens = np.searchsorted(cuts, edges), counts[which]
    string, chunk, source = owners(np.diff(first_chunk)), owners(n_tokens), ranges(bounds_of(counts)[which], n_tokens)

    def before(each: Ints) -> Ints:
        """For each token, the total size of the earlier chunks of its string."""
        total = bounds_of(each[which])
        return (total[:-1] - total[first_chunk[string]])[chunk]

    offset = before(sizes)
    n_words = np.where(counts > 0, np.append(word, 0)[np.cumsum(counts) - 1] + 1, 0)
    in_strings = np.diff(bounds_of(n_tokens)[first_chunk])
    return in_strings, ids[source], start[source] + offset, end[source] + offset, word[source] + before(n_words)


def _in_runs(tokenize: Tokenize, chunks: list[str], sizes: Ints) -> Arrays:
    """What `tokenize` gives, at half the cost: chunks that could follow one another in a text go in as one string."""
    joins = np.array([b[0] == " " and " " < a[-1] < "\x7f" for a, b in pairwise(chunks)], bool)
    opens = np.append(True, ~joins)[: len(chunks)] | (np.arange(len(chunks)) % _RUN == 0)
    firsts, place = np.flatnonzero(opens), bounds_of(sizes)
    counts, ids, start, end, word = tokenize(
        ["".join(chunks[a:b]) for a, b in pairwise([*firsts.tolist(), len(chunks)])]
    )
    run_start = np.repeat(place[firsts], counts)
    chunk = np.searchsorted(place, run_start + start, "right") - 1
    counts, shift = np.bincount(chunk, minlength=len(chunks)), place[chunk] - run_start
    return counts, ids, start - shift, end - shift, word - word[bounds_of(counts)[chunk]]


def is_exact_in_chunks(backend: Tokenizer, tokenize: Tokenize) -> bool:
    """The settings rule out what would fail on rare text only. A trial of every kind of cut does the rest."""
    steps: list[Any] = [] if backend.normalizer is None else [json.loads(backend.normalizer.__getstate__())]
    if not {inner["type"] for step in steps for inner in step.get("normalizers", [step])} <= _LOCAL_NORMALIZERS:
        return False
    added = (token for token in backend.get_added_tokens_decoder().values() if not token.special)
    if any(token.rstrip or token.single_word or " " in token.content.lstrip(" ") for token in added):
        return False
    trial = [f"{end} {beginning}" for end, beginning in product(_ENDS, _BEGINNINGS)]
    trial = [*trial, " ".join(trial), "", " a"]
    return all(map(np.array_equal, in_chunks(tokenize, trial), tokenize(trial)))
