"""A GGUF file through transformers, which turns its weights back into floats."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import hf_hub_download

from logprobe.core.errors import LogprobeError
from logprobe.engine.options import LoadOptions
from logprobe.engine.tokenizers import check_same_tokens
from logprobe.engine.torch.backend import TorchBackend
from logprobe.engine.torch.hub import from_checkpoint, loading
from logprobe.engine.torch.loading import load_torch, move_module, parse_dtype, resolve_device
from logprobe.inputs.tokens.vocabulary import Vocabulary


def load_dequantised(stored: LoadOptions, path: Path) -> TorchBackend:
    device = resolve_device(stored.device)
    options = {"gguf_file": path.name, "dtype": parse_dtype(stored.dtype)}
    with loading(str(path), None):
        module, missing = from_checkpoint(str(path.parent), options, transformers.AutoModelForCausalLM)
    if missing:
        raise LogprobeError(f"transformers finds no {missing[0]} in {path}. Run: pip install llama-cpp-python")
    backend = load_torch(
        move_module(module, device),
        tokenizer=stored.tokenizer or tokenizer_in(path),
        context_length=stored.context_length,
        name=stored.name or stored.model,
    )
    if stored.tokenizer is not None and (own := _own_vocabulary(path)) is not None:
        check_same_tokens(backend.vocabulary, own, backend.name)
    return replace(backend, source=stored.model, is_dequantised=True)


def _own_vocabulary(path: Path) -> Vocabulary | None:
    try:
        return Vocabulary(tokenizer_in(path))
    except LogprobeError:
        return None


def tokenizer_in(path: Path) -> Any:
    with loading(str(path), None):
        return transformers.AutoTokenizer.from_pretrained(str(path.parent), gguf_file=path.name)


def downloaded(repository: str, file: str, revision: str | None) -> Path:
    with loading(f"{repository}/{file}", revision):
        return Path(hf_hub_download(repository, file, revision=revision))
