"""Character offsets for the tokenizers written in Python, which report none."""

import re
from typing import Any

from logprobe.errors import LogprobeError

Piece = tuple[int, int, int, int]  # id, start, end, word


def tokenize_with_offsets(tokenizer: Any, string: str) -> list[Piece]:
    """Tokenize each word alone, which places its tokens, and check the result against tokenizing the whole."""
    whole = tokenizer.tokenize(string, split_special_tokens=True)
    for pattern in (r"\s*\S+|\s+", r"\S+"):  # the space before a word is part of it for some tokenizers
        words = list(re.finditer(pattern, string))
        tokens = [tokenizer.tokenize(word[0], split_special_tokens=True) for word in words]
        if [token for word in tokens for token in word] == whole:
            break
    else:
        raise LogprobeError(
            f"{type(tokenizer).__name__} gives no offsets, and its tokens for {string[:40]!r} can't be matched to "
            "words. Pass a tokenizer that is backed by the tokenizers library."
        )
    pieces: list[Piece] = []
    for number, (word, own) in enumerate(zip(words, tokens, strict=True)):
        surfaces = [tokenizer.convert_tokens_to_string([token]).strip().removeprefix("##") for token in own]
        ids = tokenizer.convert_tokens_to_ids(own)
        for token_id, (start, end) in zip(ids, _spans(word, surfaces), strict=True):
            pieces.append((token_id, start, end, number))
    return pieces


def _spans(word: re.Match[str], surfaces: list[str]) -> list[tuple[int, int]]:
    """Tokens get their own characters as far as they spell the word. The others share what is left of it."""
    string = word.string
    end = word.end()
    at = end - len(word[0].lstrip())
    spans: list[tuple[int, int]] = []
    for surface in surfaces:
        if not spans and not surface and at > word.start():
            spans.append((word.start(), at))
        elif surface and string[at : min(at + len(surface), end)].lower() == surface.lower():
            spans.append((at, at + len(surface)))
            at += len(surface)
        else:
            break
    return spans + [(min(at, end - 1), end)] * (len(surfaces) - len(spans))
