"""From a GGUF file to llama.cpp or, where that is not installed, to transformers."""

import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from logprobe.core.errors import LogprobeError, optional_module, warn
from logprobe.engine.files import digest_of_files, existing
from logprobe.engine.gguf.backend import GgufBackend
from logprobe.engine.gguf.library import LlamaModel, library
from logprobe.engine.gguf.vocabulary import GgufVocabulary
from logprobe.engine.options import LoadOptions
from logprobe.engine.protocol import Backend, dtype_name
from logprobe.engine.tokenizers import check_same_tokens, named_vocabulary
from logprobe.inputs.tokens.vocabulary import Vocabulary

_MAGIC = b"GGUF"
_ON_HUB = re.compile(r"(\w[\w.-]*/[\w.-]+)/(.+)")
_PART = re.compile(r"-\d{5}(-of-\d{5}\.gguf)$")


def is_gguf(name: str) -> bool:
    """By its name, or by its first bytes: Ollama's files have no suffix."""
    path = os.path.expanduser(name)
    if name.lower().endswith(".gguf") and not os.path.isdir(path):
        return True
    return os.path.isfile(path) and _begins_as_gguf(Path(path))


def has_llama_cpp() -> bool:
    return find_spec("llama_cpp") is not None


def load_gguf(stored: LoadOptions) -> Backend:
    path = _local(stored)
    if not has_llama_cpp():
        optional_module("gguf", "llama-cpp", "A GGUF file")
        from logprobe.engine.torch.gguf import load_dequantised

        backend = load_dequantised(stored, path)
        warn(
            f"llama-cpp-python is not installed, so transformers runs {backend.name} on dequantised weights. Under "
            "llama.cpp a quantised file scores otherwise. For that, run: pip install llama-cpp-python"
        )
        return backend
    model = LlamaModel(path, _uses_gpu(stored.device))
    name = stored.name or stored.model
    if not model.is_causal:
        raise LogprobeError(f"{name} is no causal language model. Give the folder or hub name that it was made from.")
    vocabulary = GgufVocabulary(model) if stored.tokenizer is None else named_vocabulary(stored)
    if stored.tokenizer is not None and model.metadata.get("tokenizer.ggml.model") not in ("none", "no_vocab"):
        check_same_tokens(vocabulary, GgufVocabulary(model), name)
    quantisation = _quantisation(model)
    return GgufBackend(
        name=name,
        source=stored.model,
        vocabulary=vocabulary,
        n_logits=model.n_tokens,
        context_length=stored.context_length or model.llama.llama_model_n_ctx_train(model.pointer) or None,
        context_source="argument" if stored.context_length else "the file",
        module=model,
        weights=digest_of_files(_parts(path)),
        quantisation=quantisation,
        is_exact=quantisation == "F32" if stored.dtype in (None, "auto") else _asks_for_float32(stored.dtype),
    )


def vocabulary_in(name: str) -> Vocabulary:
    path = _local(LoadOptions(model=name))
    if has_llama_cpp():
        return GgufVocabulary(LlamaModel(path, vocabulary_only=True))
    optional_module("gguf", "gguf", "A GGUF file's tokenizer")
    from logprobe.engine.torch.gguf import tokenizer_in

    return Vocabulary(tokenizer_in(path))


def _local(stored: LoadOptions) -> Path:
    """A name such as owner/repository/file.gguf is fetched from the hub, unless there is such a folder here."""
    on_hub = _ON_HUB.fullmatch(stored.model)
    if on_hub and not os.path.exists(stored.model.partition("/")[0]):
        from logprobe.engine.torch.gguf import downloaded

        return downloaded(on_hub[1], on_hub[2], stored.revision)
    path = existing(stored.model)
    if not _begins_as_gguf(path):
        raise LogprobeError(f"{path} is no GGUF file. If it is a pointer of Git LFS, fetch the file itself.")
    return path


def _begins_as_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def _parts(path: Path) -> list[Path]:
    """A large model is split into numbered files."""
    whole = _PART.sub(r"\1", path.name)
    return sorted(each for each in path.parent.iterdir() if _PART.sub(r"\1", each.name) == whole)


def _uses_gpu(device: Any) -> bool:
    has_gpu = bool(library().llama_supports_gpu_offload())
    if device is not None and str(device) != "cpu" and not has_gpu:
        raise LogprobeError(f"This build of llama.cpp can't use {device}. Build it for your GPU, or leave out device=.")
    return has_gpu and str(device) != "cpu"


def _asks_for_float32(dtype: Any) -> bool:
    """The weights stay as they are stored, so this is about the cache and attention alone."""
    if dtype_name(dtype) not in ("float32", "float16", "bfloat16"):
        raise LogprobeError(f"dtype must be float32 or float16 for a GGUF file, not {dtype!r}.")
    return dtype_name(dtype) == "float32"


def _quantisation(model: LlamaModel) -> str:
    types = optional_module("gguf", "llama-cpp", "A GGUF file").LlamaFileType
    names = {str(each.value): each.name.removeprefix("MOSTLY_").removeprefix("ALL_") for each in types}
    return str(names.get(model.metadata.get("general.file_type", ""), "as stored"))
