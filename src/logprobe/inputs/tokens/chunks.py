"""Tokenize each distinct word once. Most of a corpus is repeats, and the tokenizer is the slowest step on the host.

A chunk begins at each space that follows a visible ASCII character. Most tokenizers never look across such a place.
"""

import json
from collections.abc import Callable
from itertools import pairwise, product

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from logprobe.core.arrays import Ints, bounds_of, owners, ranges

Arrays = tuple[Ints, ...]  # the tokens in each string; then each token's id, start, end and word
Tokenize = Callable[[list[str]], Arrays]

_RUN = 128  # chunks
_LOCAL_NORMALIZERS = {"NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "BertNormalizer"}
_ENDS = ["of", "A", "12", ".", "'", "_", ")"]
_BEGINNINGS = ["the", "I", "34", ".", "'s", " a", "\nb", "\tc", "寿", "\u0301", ""]


def in_chunks(tokenize: Tokenize, strings: list[str]) -> Arrays:
    """Return what `tokenize` would, though it is given only the distinct chunks of the strings."""
    data = pa.array(strings, pa.large_string())
    _, offsets, buffer = data.buffers()
    edges = np.frombuffer(offsets, np.int64)[: len(strings) + 1]
    octets = np.frombuffer(buffer, np.uint8)[: edges[-1]]
    opens = np.zeros(len(octets) + 1, bool)
    opens[1:-1] = (octets[1:] == 32) & (octets[:-1] > 32) & (octets[:-1] < 127)
    opens[edges] = True
    cuts = np.flatnonzero(opens)
    chunks = pa.LargeStringArray.from_buffers(len(cuts) - 1, pa.py_buffer(cuts), buffer).dictionary_encode()
    distinct = chunks.dictionary.to_pylist()
    which = chunks.indices.to_numpy()
    sizes = np.fromiter(map(len, distinct), np.int64, len(distinct))
    counts, ids, start, end, word = _in_runs(tokenize, distinct, sizes)

    first_chunk = np.searchsorted(cuts, edges)
    n_tokens = counts[which]
    string = owners(np.diff(first_chunk))
    chunk = owners(n_tokens)
    source = ranges(bounds_of(counts)[which], n_tokens)

    def before(each: Ints) -> Ints:
        """Return for each token the total size of the earlier chunks of its string."""
        total = bounds_of(each[which])
        return (total[:-1] - total[first_chunk[string]])[chunk]

    offset = before(sizes)
    n_words = np.where(counts > 0, np.append(word, 0)[np.cumsum(counts) - 1] + 1, 0)
    in_strings = np.diff(bounds_of(n_tokens)[first_chunk])
    return in_strings, ids[source], start[source] + offset, end[source] + offset, word[source] + before(n_words)


def _in_runs(tokenize: Tokenize, chunks: list[str], sizes: Ints) -> Arrays:
    """Tokenize the chunks at half the cost, by passing those that could follow one another as one string."""
    joins = np.array([b[0] == " " and " " < a[-1] < "\x7f" for a, b in pairwise(chunks)], bool)
    opens = np.append(True, ~joins)[: len(chunks)] | (np.arange(len(chunks)) % _RUN == 0)
    firsts = np.flatnonzero(opens)
    place = bounds_of(sizes)
    runs = ["".join(chunks[a:b]) for a, b in pairwise([*firsts.tolist(), len(chunks)])]
    counts, ids, start, end, word = tokenize(runs)
    run_start = np.repeat(place[firsts], counts)
    chunk = np.searchsorted(place, run_start + start, "right") - 1
    counts = np.bincount(chunk, minlength=len(chunks))
    shift = place[chunk] - run_start
    return counts, ids, start - shift, end - shift, word - word[bounds_of(counts)[chunk]]


def is_exact_in_chunks(plain: Tokenizer, tokenize: Tokenize) -> bool:
    """Tell whether chunks give the same tokens. The settings show what fails on rare text, and a trial the rest."""
    if plain.normalizer is not None:
        normalizer = json.loads(plain.normalizer.__getstate__())
        steps = normalizer.get("normalizers", [normalizer])
        if any(step["type"] not in _LOCAL_NORMALIZERS for step in steps):
            return False
    added = (token for token in plain.get_added_tokens_decoder().values() if not token.special)
    if any(token.rstrip or token.single_word or " " in token.content.lstrip(" ") for token in added):
        return False
    trial = [f"{end} {beginning}" for end, beginning in product(_ENDS, _BEGINNINGS)]
    trial = [*trial, " ".join(trial), "", " a"]
    return all(map(np.array_equal, in_chunks(tokenize, trial), tokenize(trial)))
