"""Tokens and character offsets from the tokenizers written in Python, which report no offsets."""

import re
from collections.abc import Iterable
from itertools import chain
from typing import Any

from logprobe.core.errors import LogprobeError

Piece = tuple[int, int, int, int]  # id, start, end, word

_LONGEST_CHARACTER = 4  # bytes


class PythonTokenizer:
    """A wrapper that works out the offsets and the words of such a tokenizer's tokens."""

    def __init__(self, tokenizer: Any, special_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._markers = set(tokenizer.convert_ids_to_tokens(sorted(special_ids)))
        self._typed_marker = re.compile(f"({_any_of(map(re.escape, self._markers))})")
        added = [token for number, token in tokenizer.added_tokens_decoder.items() if number not in special_ids]
        # Each of these is a word by itself. ESM lists its residues in the second.
        self._whole_words = {token.content for token in added} | set(getattr(tokenizer, "unique_no_split_tokens", ()))
        with_spaces = [token for token in added if token.rstrip or re.search(r"\s", token.content)]
        unbroken = _any_of(re.escape(token.content) + r"\s*" * token.rstrip for token in with_spaces)
        word = rf"(?:{unbroken}|\S)+"
        # The space before a word is part of it for some tokenizers.
        self._word_patterns = [re.compile(rf"\s*{word}|\s+"), re.compile(word)]

    def pieces(self, string: str) -> list[Piece]:
        """Tokenize each word alone, which places its tokens, and check the result against tokenizing the whole."""
        whole = self._tokens(string)
        for pattern in self._word_patterns:
            words = list(pattern.finditer(string))
            tokens = [self._tokens(word[0]) for word in words]
            if list(chain.from_iterable(tokens)) == whole:
                break
        else:
            raise LogprobeError(
                "{tokenizer} gives no offsets, and its tokens for {text!r} can't be matched to words. "
                "Pass a tokenizer that is backed by the tokenizers library.",
                kind="no offsets",
                option="tokenizer",
                tokenizer=type(self._tokenizer).__name__,
                text=string[:40],
            )
        pieces: list[Piece] = []
        number = -1
        for word, own in zip(words, tokens, strict=True):
            ids = self._tokenizer.convert_tokens_to_ids(own)
            opens = True
            for token, token_id, (start, end) in zip(own, ids, self._spans(word, own), strict=True):
                stands_alone = token in self._whole_words
                number += opens or stands_alone
                opens = stands_alone
                pieces.append((token_id, start, end, number))
        return pieces

    def _tokens(self, string: str) -> list[str]:
        """Return the tokens, with a typed marker as text. The tokenizer's own switch turns off added tokens too."""
        parts = self._typed_marker.split(string)
        plain = [self._tokenizer.tokenize(part, split_special_tokens=False) for part in parts[::2]]
        if len(parts) == 1:
            return plain[0]
        if plain == list(map(self._spelled_out, parts[::2])):
            return self._spelled_out(string)
        tokens = plain[0]
        for marker, after in zip(parts[1::2], plain[1:], strict=True):
            tokens += self._spelled_out(marker) + after
        return tokens

    def _spelled_out(self, string: str) -> list[str]:
        tokens = []
        for token in self._tokenizer.tokenize(string, split_special_tokens=True):
            is_typed = token in self._markers and token in string
            tokens += list(token) if is_typed else [token]
        return tokens

    def _spans(self, word: re.Match[str], tokens: list[str]) -> list[tuple[int, int]]:
        """Give tokens their own characters as far as they spell the word. The others share what is left of it."""
        end = word.end()
        at = end - len(word[0].lstrip())
        spans: list[tuple[int, int]] = []
        for stop in range(1, len(tokens) + 1):
            waiting = tokens[len(spans) : stop]  # several, if they are the bytes of one character
            surface = self._tokenizer.convert_tokens_to_string(waiting).strip().removeprefix("##")
            if stop == 1 and not surface and at > word.start():
                spans.append((word.start(), at))
            elif surface and word.string[at : min(at + len(surface), end)].lower() == surface.lower():
                spans += [(at, at + len(surface))] * len(waiting)
                at += len(surface)
            elif len(waiting) == _LONGEST_CHARACTER or surface.strip("\ufffd"):
                break
        return spans + [(min(at, end - 1), end)] * (len(tokens) - len(spans))


def _any_of(patterns: Iterable[str]) -> str:
    """Return a pattern that tries the longest first, and matches nothing if there is none."""
    return "|".join(sorted(patterns, key=len, reverse=True)) or "(?!)"
