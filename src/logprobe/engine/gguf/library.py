"""A model in llama.cpp, through the C interface that llama-cpp-python exposes."""

import ctypes
import weakref
from collections import deque
from functools import cache
from pathlib import Path
from typing import Any

from logprobe.core.errors import LogprobeError, first_line, optional_module

_said: deque[str] = deque(maxlen=50)


@cache
def library() -> Any:
    try:
        llama = optional_module("llama_cpp", "llama-cpp", "Running a GGUF file")
    except (OSError, RuntimeError) as error:
        raise LogprobeError(f"llama-cpp-python can't be loaded ({first_line(error)}). Install it again.") from error
    llama.llama_log_set(_listener(llama), None)
    llama.llama_backend_init()
    return llama


@cache
def _listener(llama: Any) -> Any:
    """It keeps llama.cpp's many lines off the terminal. It is cached because C holds no reference to it."""
    return llama.llama_log_callback(lambda level, text, data: _said.append(text.decode(errors="replace")))


def last_complaint() -> str:
    complaints = [line for line in _said if "error" in line or "failed" in line]
    _said.clear()
    return complaints[0].partition(": ")[2].strip()[:300] if complaints else "it gave no reason"


class LlamaModel:
    def __init__(self, path: Path, on_gpu: bool = False, vocabulary_only: bool = False) -> None:
        self.llama = llama = library()
        parameters = llama.llama_model_default_params()
        parameters.n_gpu_layers = 2**16 if on_gpu else 0
        parameters.vocab_only = vocabulary_only
        _said.clear()
        self.pointer = llama.llama_model_load_from_file(str(path).encode(), parameters)
        if not self.pointer:
            raise LogprobeError(
                f"llama.cpp can't load {path} ({last_complaint()}). Check that the file is whole, and if its "
                "architecture is new, upgrade llama-cpp-python."
            )
        weakref.finalize(self, llama.llama_model_free, self.pointer)
        self.path = path
        self.on_gpu = on_gpu
        self.vocabulary = llama.llama_model_get_vocab(self.pointer)
        self.n_tokens: int = llama.llama_vocab_n_tokens(self.vocabulary)
        keys = range(llama.llama_model_meta_count(self.pointer))
        self.metadata = {
            self._string(llama.llama_model_meta_key_by_index, i): self._string(
                llama.llama_model_meta_val_str_by_index, i
            )
            for i in keys
        }

    def setting(self, key: str) -> str | None:
        return self.metadata.get(f"{self.metadata['general.architecture']}.{key}")

    @property
    def is_causal(self) -> bool:
        llama = self.llama
        is_other = llama.llama_model_has_encoder(self.pointer) or llama.llama_model_is_diffusion(self.pointer)
        return not is_other and self.setting("attention.causal") != "false"

    @property
    def has_state(self) -> bool:
        """A recurrent layer keeps one state for a sequence, and so can't go back to where a branch begins."""
        parts = {part for key in self.metadata for part in key.split(".")}
        return bool(self.llama.llama_model_is_recurrent(self.pointer) or parts & {"ssm", "wkv", "shortconv", "kda"})

    def _string(self, read: Any, index: int) -> str:
        buffer = ctypes.create_string_buffer(read(self.pointer, index, None, 0) + 1)
        read(self.pointer, index, buffer, len(buffer))
        return buffer.value.decode(errors="replace")
