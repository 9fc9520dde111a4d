"""A tokenizer as the engine needs it: typed text stays text, nothing is cut or added, and the caller's is untouched."""

import copy
import hashlib
import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from logprobe.core.arrays import Bools, Ints
from logprobe.core.errors import LogprobeError
from logprobe.inputs.tokens.chat_template import ChatTemplate
from logprobe.inputs.tokens.chunks import in_chunks, is_exact_in_chunks
from logprobe.inputs.tokens.python_tokenizer import Piece, PythonTokenizer

_TEXTS_AT_ONCE = 4096  # bounds the memory that the tokenizer's own result objects take
_TRIAL = "The  Café's cafe\u0301 ﬁ Ａ, 12345.6!\n\n\t寿司 İs it? "
_WORTH_CHUNKING = 20_000  # characters
_SAMPLE = 200_000  # characters
_SEPARATORS = ("<|endoftext|>", "<|end_of_text|>", "<s>", "</s>", "<bos>", "<eos>")  # between documents in training
# Byte-level vocabularies spell a byte as itself if it is printable, and else as a character from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(0x100) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in range(0x100)} | {chr(0x100 + i): byte for i, byte in enumerate(_OTHERS)}
_STRAY_BYTE = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Pieces:
    """The tokens of several strings, end to end."""

    counts: Ints  # tokens in each string
    ids: Ints
    start: Ints
    end: Ints
    word: Ints  # the tokenizer's own word number, within the string


class Vocabulary:
    """A tokenizer of transformers, with what we have found out about it."""

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "all_special_ids"):
            raise LogprobeError(
                f"A {type(tokenizer).__name__} is not a tokenizer of transformers. Pass one from AutoTokenizer, "
                "or wrap yours: PreTrainedTokenizerFast(tokenizer_object=…).",
                kind="bad tokenizer",
                option="tokenizer",
            )
        self.tokenizer = tokenizer
        self.size: int = len(tokenizer)
        self.bos_id: int | None = tokenizer.bos_token_id
        self.eos_id: int | None = tokenizer.eos_token_id
        self.mask_id: int | None = tokenizer.mask_token_id
        self.unknown_id: int | None = tokenizer.unk_token_id
        added = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.special_ids = frozenset(added | set(tokenizer.all_special_ids))
        if self.size <= len(self.special_ids) + 1:
            raise LogprobeError(
                "The tokenizer has no vocabulary, so its files are probably missing. "
                "Save it beside the model, or pass tokenizer=.",
                kind="bad tokenizer",
                option="tokenizer",
            )
        has_rules = hasattr(tokenizer, "backend_tokenizer")  # one that is written in Python has none
        self.takes_templates = has_rules
        self.plain = _plain_copy(tokenizer.backend_tokenizer) if has_rules else None  # which adds and cuts nothing
        self.prefix, self.suffix = self._find_special_tokens()
        self._made_from = _state_of(tokenizer)
        self._shared: dict[Any, Pieces] | None = None

    def current(self) -> "Vocabulary":
        """Return this vocabulary, unless the tokenizer's owner has since given it other tokens or rules."""
        return self if _state_of(self.tokenizer) == self._made_from else Vocabulary(self.tokenizer)

    def tokenize(self, strings: list[str], markers: bool = False) -> Pieces:
        """Tokenize the strings, and add no token. Only with `markers` is a typed special token read as that token."""
        if self._shared is None:
            return self._tokenize_afresh(strings, markers)
        if (key := (self.digest, markers, *strings)) not in self._shared:
            self._shared[key] = self._tokenize_afresh(strings, markers)
        return copy.deepcopy(self._shared[key])

    def sharing(self, tokenized: dict[Any, Pieces]) -> "Vocabulary":
        """Return a copy that keeps all that it tokenizes in this dict, where an equal tokenizer will find it."""
        other = copy.copy(self)
        other.digest = self.digest
        other._shared = tokenized
        return other

    def _tokenize_afresh(self, strings: list[str], markers: bool) -> Pieces:
        if not markers and sum(map(len, strings)) >= _WORTH_CHUNKING and self._chunks_are_exact:
            return Pieces(*in_chunks(self._in_batches, strings))
        return Pieces(*self._in_batches(strings, markers))

    def arbitrary_ids(self, rows: int, length: int) -> Ints:
        """Return ordinary tokens for trial runs: always the same ones, and all different if the vocabulary allows."""
        ordinary = np.setdiff1d(np.arange(min(self.size, 2000)), list(self.special_ids))
        return np.resize(np.random.default_rng(0).permutation(ordinary), (rows, length))

    def labels(self, ids: Ints) -> list[str]:
        """Return how each token reads after another, with its leading space if it has one."""
        labels = self.decode(list(ids[:, None]))
        for i, number in enumerate(ids.tolist()):
            if number >= self.size:  # a head can be wider
                labels[i] = f"<unused {number}>"
            elif "\ufffd" in labels[i] or not labels[i]:
                labels[i] = _show_bytes(self.tokenizer.convert_ids_to_tokens(number) or "")
        return labels

    def decode(self, rows: list[Ints]) -> list[str]:
        """Return how each row of tokens reads after another token. Ids that the tokenizer lacks are left out."""
        known = ([number for number in row.tolist() if number < self.size] for row in rows)
        pairs = [[self.anchor_id, *row] for row in ([], *known)]
        if self.plain is None:
            first, *decoded = self.tokenizer.batch_decode(pairs, clean_up_tokenization_spaces=False)
        else:
            first, *decoded = self.plain.decode_batch(pairs, skip_special_tokens=False)
        return [text.removeprefix(first) for text in decoded]

    def opening(self, row: Ints) -> str:
        """Return how the tokens read at the start of a text, where a tokenizer may have put a space of its own."""
        return str(self.tokenizer.decode(row.tolist()))

    @cached_property
    def start_ids(self) -> tuple[int, ...]:
        """The tokens that a causal model sees before a text: the tokenizer's prefix, or else the document separator.

        A chat model's BOS and EOS often mark turns, and after such a token it expects a role's name, not a text.
        """
        if self.prefix:
            return self.prefix
        candidates = [number for number in (self.bos_id, self.eos_id) if number is not None]
        if candidates and self.turn_markers:
            separators = [name for name in _SEPARATORS if name in self.marker_names]
            candidates += self.tokenizer.convert_tokens_to_ids(separators)
        names = self.tokenizer.convert_ids_to_tokens(candidates)
        usable = [number for number, name in zip(candidates, names, strict=True) if name not in self.turn_markers]
        return tuple(usable[:1])

    def starting_with(self, start_ids: tuple[int, ...], eos_id: int | None) -> "Vocabulary":
        """Return a copy under which a text has those start tokens and that end token."""
        other = copy.copy(self)
        other.start_ids = start_ids
        other.eos_id = eos_id
        other.digest = self.digest
        return other

    @cached_property
    def turn_markers(self) -> list[str]:
        """The tokens that the chat template writes around turns, if there is a template."""
        has_template = self.tokenizer.chat_template and self.takes_templates
        return self.chat_template("the model").turn_markers() if has_template else []

    def chat_template(self, name: str) -> ChatTemplate:
        """Return the chat template, or refuse conversations for the model `name`."""
        if not self.tokenizer.chat_template or not self.takes_templates:
            raise LogprobeError(
                "The tokenizer of {model} has no chat template. Use a chat model, such as "
                "HuggingFaceTB/SmolLM2-135M-Instruct, or the tokenizer of one; "
                "or give a context and a text as strings.",
                kind="no chat template",
                option="tokenizer",
                model=name,
            )
        return ChatTemplate(self.tokenizer, self.marker_names)

    @property
    def bos_else_eos(self) -> tuple[int, ...]:
        declared = [number for number in (self.bos_id, self.eos_id) if number is not None]
        return tuple(declared[:1])

    def share_lost(self, texts: list[str], n_characters: int = _SAMPLE) -> float:
        """Return the share of the characters that the tokens don't spell, such as capitals that were made small.

        It is measured on a sample of the texts, unless the tokenizer has no normaliser and keeps all of a hard text.
        """
        if self._keeps_everything:
            return 0.0
        step = sum(map(len, texts)) // n_characters + 1
        sample = [text[:n_characters] for text in texts[::step]]
        return self._n_lost(sample) / max(sum(map(len, sample)), 1)

    def _n_lost(self, texts: list[str]) -> int:
        pieces = self.tokenize(texts)
        spelled = self.decode(np.split(pieces.ids, np.cumsum(pieces.counts))[:-1])
        pairs = zip(texts, spelled, strict=True)
        return sum((Counter(text) - Counter(back)).total() for text, back in pairs if text != back)

    @cached_property
    def _keeps_everything(self) -> bool:
        with suppress(Exception):  # one without an unknown token refuses what it can't spell
            return self.plain is not None and self.plain.normalizer is None and not self._n_lost([f" {_TRIAL}\r\n"])
        return False

    @property
    def markers(self) -> list[Any]:
        """The ids that frame or mask a text, which are a part of the `digest`."""
        return [self.bos_id, self.eos_id, self.mask_id, self.prefix, self.suffix]

    @cached_property
    def digest(self) -> str:
        """A hash of the tokens and of how a trial text is cut. A tokenizer's file changes with its library."""
        spread = np.arange(0, self.size, self.size // 500 + 1)
        trial = _TRIAL + "".join(self.decode(list(spread[:, None])))
        try:
            ids = self.tokenize([trial]).ids.tolist() if self.plain else self.tokenizer.tokenize(trial)
        except Exception:  # one without an unknown token refuses what it can't spell
            ids = None
        described = json.dumps([self.fingerprint, self.markers, ids], default=repr)
        return hashlib.sha256(described.encode()).hexdigest()

    @cached_property
    def fingerprint(self) -> str:
        """A hash that is equal for tokenizers that give the same tokens the same ids, whatever they are called."""
        tokens = json.dumps(self.tokenizer.get_vocab(), sort_keys=True)
        return hashlib.blake2b(tokens.encode(), digest_size=8).hexdigest()

    def agrees_with(self, other: "Vocabulary") -> bool:
        """Tell whether every id that both have is the same token. A fine-tuned model may have added some."""
        if self.fingerprint == other.fingerprint:
            return True
        smaller, larger = sorted((self.tokenizer.get_vocab(), other.tokenizer.get_vocab()), key=len)
        if smaller.items() <= larger.items():
            return True
        spaced = {number: token.replace("▁", " ") for token, number in larger.items()}  # as GGUF has added tokens
        return all(spaced.get(number) == token.replace("▁", " ") for token, number in smaller.items())

    @cached_property
    def marker_names(self) -> list[str]:
        """The special tokens as they are typed, the longest first."""
        names = self.tokenizer.convert_ids_to_tokens(sorted(self.special_ids))
        return sorted((name for name in names if name and len(name.strip()) > 1), key=len, reverse=True)

    @cached_property
    def typed_marker(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.marker_names)) or "(?!)")

    @cached_property
    def opens_word(self) -> Bools:
        """A mask of the tokens that begin with a space."""
        opens = np.array([label.startswith(" ") for label in self.labels(np.arange(self.size))])
        opens[[number for number in self.special_ids if number < self.size]] = False
        return opens

    @cached_property
    def attaches_spaces(self) -> bool:
        """Tell whether a word's first token holds the space before it. Among characters a space stands alone."""
        labels = self.labels(np.arange(0, self.size, self.size // 5000 + 1))
        return any(label.startswith(" ") and label.strip() for label in labels)

    @cached_property
    def splits_at_spaces(self) -> bool:
        """Tell whether the tokenizer's words are words at all. Without a pre-tokenizer a whole text is one."""
        word = self.decode([np.array([self.anchor_id])])[0].strip()
        return len(set(self.tokenize([f"{word} {word}"]).word.tolist())) > 1

    @cached_property
    def anchor_id(self) -> int:
        """One plain token, for when any will do."""
        ids = []
        with suppress(Exception):  # one without an unknown token refuses what it can't spell
            ids = self.tokenize(["a"]).ids.tolist()
        ordinary = [number for number in ids if number not in self.special_ids]
        return int(ordinary[-1] if ordinary else self.arbitrary_ids(1, 1)[0, 0])

    @cached_property
    def _with_markers(self) -> Tokenizer:
        rules = _plain_copy(self.tokenizer.backend_tokenizer)
        rules.encode_special_tokens = False
        return rules

    @cached_property
    def _chunks_are_exact(self) -> bool:
        return self.plain is not None and is_exact_in_chunks(self.plain, self._in_batches)

    def _in_batches(self, strings: list[str], markers: bool = False) -> tuple[Ints, ...]:
        firsts = range(0, len(strings) or 1, _TEXTS_AT_ONCE)
        batches = [self._tokenize(strings[first : first + _TEXTS_AT_ONCE], markers) for first in firsts]
        return tuple(np.concatenate(arrays) for arrays in zip(*batches, strict=True))

    def _find_special_tokens(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the tokens that the tokenizer puts before and after a text, such as [CLS] and [SEP]."""
        trial = "a"
        if self.tokenizer.convert_tokens_to_ids(trial) in (None, self.unknown_id):  # as for DNA
            trial = self.tokenizer.decode(self.arbitrary_ids(1, 8)[0].tolist())
        if self.plain is None:
            ids = self.tokenizer(trial)["input_ids"]
            inner = self.tokenizer(trial, add_special_tokens=False)["input_ids"]
        else:
            encoding = self.plain.encode(trial)
            processor = self.tokenizer.backend_tokenizer.post_processor
            inner = encoding.ids
            ids = processor.process(encoding).ids if processor else inner
        at = next(i for i in range(len(ids) + 1) if ids[i : i + len(inner)] == inner)
        return tuple(ids[:at]), tuple(ids[at + len(inner) :])

    def _tokenize(self, strings: list[str], markers: bool) -> tuple[Ints, ...]:
        if self.plain is None:
            in_python = PythonTokenizer(self.tokenizer, frozenset() if markers else self.special_ids)
            return as_arrays(list(map(in_python.pieces, strings)))
        encodings = (self._with_markers if markers else self.plain).encode_batch(strings)
        ids = np.fromiter(chain.from_iterable(e.ids for e in encodings), np.int64)
        if not markers and np.isin(ids, list(self.special_ids)).any():
            return as_arrays(list(map(self._split_typed_markers, encodings, strings)))
        offsets = np.fromiter(chain.from_iterable(chain.from_iterable(e.offsets for e in encodings)), np.int64)
        word = np.fromiter(chain.from_iterable(e.word_ids for e in encodings), np.int64)
        return np.array([len(e) for e in encodings], np.int64), ids, offsets[0::2], offsets[1::2], word

    def _split_typed_markers(self, encoding: Any, string: str) -> list[Piece]:
        """Return the tokens with typed markers split up. SentencePiece holds `<mask>` as an ordinary piece."""
        assert self.plain is not None
        pieces = []
        for number, (start, end), word in zip(encoding.ids, encoding.offsets, encoding.word_ids, strict=True):
            typed = string[start:end]
            if number in self.special_ids and len(typed) > 1 and typed == self.plain.id_to_token(number):
                for at, part in ((start, typed[0]), (start + 1, typed[1:])):
                    for token in self.plain.model.tokenize(part):
                        first, last = (len(part.encode()[:byte].decode(errors="ignore")) for byte in token.offsets)
                        pieces.append((token.id, at + first, at + last, word))
            else:
                pieces.append((number, start, end, word))
        return pieces


def _state_of(tokenizer: Any) -> list[Any]:
    """Return what add_tokens, add_bos_token and the like change. That takes far less time than a new `Vocabulary`."""
    state = [
        tokenizer.added_tokens_decoder,
        tokenizer.special_tokens_map,
        tokenizer.all_special_ids,
        tokenizer.chat_template,
    ]
    if not hasattr(tokenizer, "backend_tokenizer"):
        return [*state, tokenizer.build_inputs_with_special_tokens([])]
    rules = tokenizer.backend_tokenizer
    steps = (rules.normalizer, rules.pre_tokenizer, rules.post_processor)
    return [*state, *map(repr, steps)]


def _plain_copy(original: Tokenizer) -> Tokenizer:
    """Return a copy without truncation, padding or the post-processor, which adds tokens and may trim offsets."""
    added = original.get_added_tokens_decoder()
    plain = Tokenizer(original.model)  # sharing it saves most of the time
    plain.normalizer = original.normalizer
    plain.pre_tokenizer = original.pre_tokenizer
    plain.decoder = original.decoder
    plain.add_tokens([added[number] for number in sorted(added)])
    if getattr(plain.model, "dropout", None) or plain.get_added_tokens_decoder() != added:
        plain = Tokenizer.from_str(original.to_str())
        plain.no_truncation()
        plain.no_padding()
        plain.post_processor = None
        if getattr(plain.model, "dropout", None):
            plain.model.dropout = None
    plain.encode_special_tokens = True
    return plain


def as_arrays(strings: list[list[Piece]]) -> tuple[Ints, ...]:
    columns = np.array(list(chain.from_iterable(strings)), np.int64).reshape(-1, 4).T
    return np.array([len(pieces) for pieces in strings], np.int64), *columns


def _show_bytes(token: str) -> str:
    """Decode a token from its byte-level spelling. A stray byte is written as SentencePiece writes it: <0xE3>."""
    if not all(character in _BYTE_OF for character in token):
        return token
    octets = bytes(_BYTE_OF[character] for character in token)
    text = octets.decode(errors="surrogateescape")
    return _STRAY_BYTE.sub(lambda stray: f"<0x{ord(stray[0]) - 0xDC00:02X}>", text)


def count_bytes(label: str) -> int:
    """Return how many bytes of text a token holds, from a label in which each stray one is shown."""
    return len(re.sub("<0x[0-9A-F]{2}>", "?", label).encode())
