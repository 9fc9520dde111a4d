"""A model and its tokenizer in llama.cpp, through the C interface that llama-cpp-python exposes."""

import ctypes
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import AddedToken

from logprobe.core.arrays import Ints
from logprobe.core.errors import LogprobeError, first_line, optional_module
from logprobe.inputs.characters import spans_in
from logprobe.inputs.tokens.listed import ListedVocabulary, TokenList
from logprobe.inputs.tokens.vocabulary import Pieces

ALL_LAYERS = 2**16

_log: deque[str] = deque(maxlen=50)


def has_llama_cpp() -> bool:
    return find_spec("llama_cpp") is not None


@cache
def load_library() -> Any:
    try:
        llama = optional_module("llama_cpp", "llama-cpp", "Running a GGUF file")
    except (OSError, RuntimeError) as error:
        raise LogprobeError(f"llama-cpp-python can't be loaded ({first_line(error)}). Install it again.") from error
    llama.llama_log_set(_listener(llama), None)
    llama.llama_backend_init()
    return llama


@cache
def _listener(llama: Any) -> Any:
    """Return the callback that keeps llama.cpp's log off the terminal. It is cached, as C holds no reference."""
    return llama.llama_log_callback(lambda level, text, data: _log.append(text.decode(errors="replace")))


def last_error() -> str:
    complaints = [line for line in _log if "error" in line or "failed" in line]
    _log.clear()
    return complaints[0].partition(": ")[2].strip()[:300] if complaints else "it gave no reason"


@dataclass(frozen=True)
class Offload:
    """Where a model runs. By default no GPU is touched."""

    shares: dict[int, int] = field(default_factory=dict)  # of the layers, by ggml's pointer to each GPU
    n_layers: int = 0  # the last ones, which the GPUs run
    label: str = "cpu"


class LlamaModel:
    def __init__(self, path: Path, offload: Offload | None = None, vocabulary_only: bool = False) -> None:
        self.llama = llama = load_library()
        self.offload = offload = offload or Offload()
        # llama.cpp keeps pointers to these two. The list ends in a null, and without a list it takes every GPU.
        self._devices = (ctypes.c_void_p * (len(offload.shares) + 1))(*offload.shares)
        self._shares = (ctypes.c_float * llama.llama_max_devices())(*offload.shares.values())
        parameters = llama.llama_model_default_params()
        parameters.devices = ctypes.addressof(self._devices)
        parameters.tensor_split = self._shares
        parameters.n_gpu_layers = offload.n_layers
        parameters.vocab_only = vocabulary_only
        _log.clear()
        self.pointer = llama.llama_model_load_from_file(str(path).encode(), parameters)
        if not self.pointer:
            raise LogprobeError(
                f"llama.cpp can't load {path} ({last_error()}). Check that the file is whole, and if its "
                "architecture is new, upgrade llama-cpp-python.",
                kind="damaged model",
            )
        weakref.finalize(self, llama.llama_model_free, self.pointer)
        self.path = path
        self.vocabulary = llama.llama_model_get_vocab(self.pointer)
        self.n_tokens: int = llama.llama_vocab_n_tokens(self.vocabulary)
        key, value = llama.llama_model_meta_key_by_index, llama.llama_model_meta_val_str_by_index
        entries = range(llama.llama_model_meta_count(self.pointer))
        self.metadata = {self._string(key, i): self._string(value, i) for i in entries}

    def setting(self, key: str) -> str | None:
        return self.metadata.get(f"{self.metadata['general.architecture']}.{key}")

    @property
    def is_causal(self) -> bool:
        llama = self.llama
        is_other = llama.llama_model_has_encoder(self.pointer) or llama.llama_model_is_diffusion(self.pointer)
        return not is_other and self.setting("attention.causal") != "false"

    @property
    def has_state(self) -> bool:
        """A recurrent layer keeps one state for a sequence, so such a model can't go back to where a branch begins."""
        parts = {part for key in self.metadata for part in key.split(".")}
        return bool(self.llama.llama_model_is_recurrent(self.pointer) or parts & {"ssm", "wkv", "shortconv", "kda"})

    def _string(self, read: Any, index: int) -> str:
        buffer = ctypes.create_string_buffer(read(self.pointer, index, None, 0) + 1)
        read(self.pointer, index, buffer, len(buffer))
        return buffer.value.decode(errors="replace")


@dataclass(frozen=True, repr=False)
class GgufTokens(TokenList):
    named: dict[str, str] = field(default_factory=dict)  # the tokens that a template may ask for

    def get_chat_template(self, name: str | None, tools: Any) -> str | None:
        return self.chat_template

    def apply_chat_template(self, messages: list[Any], tokenize: bool, **options: Any) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        rendered: Any = render_jinja_template([messages], **options, **self.named)
        return str(rendered[0][0])


class GgufVocabulary(ListedVocabulary):
    """llama.cpp's own tokenizer, so that a file is scored on the tokens that it will be given in use."""

    def __init__(self, model: LlamaModel) -> None:
        self._model = model
        llama = model.llama
        own = model.vocabulary
        if llama.llama_vocab_type(own) == llama.LLAMA_VOCAB_TYPE_NONE:
            wording = f"{model.path} holds no tokenizer. Name the model's with tokenizer=."
            raise LogprobeError(wording, kind="no tokenizer", option="tokenizer")
        names = [llama.llama_vocab_get_text(own, number).decode(errors="replace") for number in range(model.n_tokens)]
        kinds = np.array([llama.llama_vocab_get_attr(own, number) for number in range(model.n_tokens)])

        def of_kind(kind: int) -> list[int]:
            return np.flatnonzero(kinds & kind).tolist()

        # llama.cpp makes up the ids that a file lacks. For a BPE vocabulary that is 11, which is a comma in Qwen.
        # SentencePiece's <s> and </s> do have fixed ids, and older files rely on that.
        control = of_kind(llama.LLAMA_TOKEN_ATTR_CONTROL)
        fixed = control if llama.llama_vocab_type(own) == llama.LLAMA_VOCAB_TYPE_SPM else []

        def stated(role: str, number: int) -> int | None:
            is_known = f"tokenizer.ggml.{role}_token_id" in model.metadata or number in fixed
            return number if is_known and number >= 0 else None

        found = {"bos": stated("bos", llama.llama_vocab_bos(own)), "eos": stated("eos", llama.llama_vocab_eos(own))}
        ends = {f"{role}_token": number for role, number in found.items() if number is not None}
        pad_id = stated("padding", llama.llama_vocab_pad(own))
        added = {number: AddedToken(names[number]) for number in of_kind(llama.LLAMA_TOKEN_ATTR_USER_DEFINED)}
        template = model.metadata.get("tokenizer.chat_template")
        named = {name: names[number] for name, number in ends.items()}
        unknown = of_kind(llama.LLAMA_TOKEN_ATTR_UNKNOWN)
        super().__init__(
            GgufTokens(str(model.path), names, template, pad_id, added_tokens_decoder=added, named=named),
            bos_id=ends.get("bos_token"),
            eos_id=ends.get("eos_token"),
            unknown_id=next(iter(unknown), None),
            special_ids={*control, *unknown, *ends.values()},
            adds_bos=llama.llama_vocab_get_add_bos(own),
        )

    def tokenize(self, strings: list[str], markers: bool = False) -> Pieces:
        rows = [self._ids(string, markers) for string in strings]
        spans = [spans_in(string, self._pieces(row)) for string, row in zip(strings, rows, strict=True)]
        start, end = np.concatenate([np.empty((0, 2), np.int64), *spans]).T
        ids = np.concatenate([np.empty(0, np.int64), *rows])
        return Pieces(np.array(list(map(len, rows)), np.int64), ids, start, end, np.arange(len(ids)))

    def decode(self, rows: list[Ints]) -> list[str]:
        return [b"".join(self._pieces(row[row < self.size])).decode(errors="replace") for row in rows]

    def _ids(self, string: str, markers: bool) -> Ints:
        octets = string.encode()
        room = (ctypes.c_int32 * (3 * len(octets) + 8))()  # a space may become the three bytes of ▁
        tokenize = self._model.llama.llama_tokenize
        count = tokenize(self._model.vocabulary, octets, len(octets), room, len(room), False, markers)
        return np.ctypeslib.as_array(room)[:count].astype(np.int64)

    def _pieces(self, ids: Ints) -> Sequence[bytes]:
        return self._bytes[ids].tolist()

    @cached_property
    def _bytes(self) -> np.ndarray:
        spell = self._model.llama.llama_token_to_piece
        buffer = ctypes.create_string_buffer(4 * max(map(len, self.tokenizer.tokens)) + 8)
        pieces = np.empty(self.size, object)
        for number in range(self.size):
            length = spell(self._model.vocabulary, number, buffer, len(buffer), 0, True)
            pieces[number] = buffer[:length]
        return pieces
