"""From a name, a folder or a module to the torch back end."""

import os
from typing import Any

import torch
from torch import nn

from logprobe.core.errors import LogprobeError, first_line
from logprobe.core.options import one_of
from logprobe.engine.protocol import dtype_name
from logprobe.engine.torch.adapters import Fetch, find_adapter, load_adapted_module
from logprobe.engine.torch.backend import TorchBackend
from logprobe.engine.torch.encoder_decoder import EncoderDecoderBackend
from logprobe.engine.torch.hub import commit_of, load_pretrained_module, load_pretrained_tokenizer
from logprobe.engine.torch.kind import declared_kind
from logprobe.engine.torch.own_tokenizer import check_tokenizer
from logprobe.engine.torch.runner import is_out_of_memory
from logprobe.engine.torch.twin import unwrap_module
from logprobe.inputs.tokens.vocabulary import Vocabulary

_DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}


def load_torch(
    model: str | os.PathLike[str] | nn.Module,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    context_length: int | None = None,
    name: str | None = None,
    fetch: Fetch = load_pretrained_module,
) -> TorchBackend:
    """The arguments are those of `logprobe.load`, and what gets a whole model from a name."""
    commit = stored = None
    tokenizer_at: tuple[str | None, str | None]  # a name and a revision
    if isinstance(model, nn.Module):
        if device is not None or dtype is not None or revision is not None:
            raise LogprobeError(
                "device, dtype and revision apply to a name or a folder. Move your own module with .to() first."
            )
        if isinstance(model, torch.jit.ScriptModule):
            raise LogprobeError(
                "A TorchScript module can't be rewired for scoring. Pass the module that it was made from."
            )
        module = unwrap_module(model)
        source = getattr(module, "name_or_path", None) or None
        tokenizer_at = (source, None)
    elif isinstance(model, str | os.PathLike):
        source = os.path.expanduser(model)
        target = resolve_device(device)
        if adapter := find_adapter(source, revision):
            module, stored = load_adapted_module(adapter, parse_dtype(dtype), trust_remote_code, fetch)
            tokenizer_at = adapter.tokenizer_at
        else:
            module, stored = fetch(source, parse_dtype(dtype), revision, trust_remote_code)
            tokenizer_at = (source, revision)
        module = move_module(module, target)
        commit = commit_of(source, revision)
    else:
        raise LogprobeError(f"A model is a hub name, a folder or a torch module, not {type(model).__name__}.")

    name = name or source or type(module).__name__
    kind = declared_kind(name, getattr(module, "config", None), [type(module).__name__])  # which may refuse it
    has_given_tokenizer = tokenizer is not None
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_pretrained_tokenizer(os.path.expanduser(tokenizer), None, trust_remote_code)
    elif tokenizer is None:
        if tokenizer_at[0] is None:
            raise LogprobeError(f"This {name} doesn't say where its tokenizer is. Pass tokenizer=.")
        tokenizer = load_pretrained_tokenizer(tokenizer_at[0], tokenizer_at[1], trust_remote_code)
    make = EncoderDecoderBackend if kind == "encoder-decoder" else TorchBackend
    backend = make(
        name=name,
        source=source,
        module=module,
        vocabulary=Vocabulary(tokenizer),
        n_logits=0,
        given_context=context_length,
        is_as_stored=not isinstance(model, nn.Module),
        revision=commit,
        stored_dtype=None if stored is None else dtype_name(stored),
    )
    if has_given_tokenizer:
        check_tokenizer(backend, kind, tokenizer_at, trust_remote_code)
    return backend.current()


def parse_dtype(dtype: str | torch.dtype | None) -> torch.dtype | str:
    name = "float32" if dtype is None else dtype_name(dtype)
    return _DTYPES.get(one_of("dtype", name, (*_DTYPES, "auto")), name)


def n_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def resolve_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        device = best_device()
    try:
        torch.zeros(1, device=device).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise LogprobeError(
            f"Can't use the device {str(device)!r} ({first_line(error)}). Use cpu, or leave the device unset."
        ) from error
    return torch.device(device)


def best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def move_module(module: nn.Module, device: torch.device) -> nn.Module:
    if device.type == "mps" and any(weight.dtype == torch.float64 for weight in module.parameters()):
        raise LogprobeError("MPS has no float64. Use dtype float32, or the device cpu.")
    try:
        return module.to(device)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise LogprobeError(f"The model doesn't fit on {device}. Use dtype bfloat16, or the device cpu.") from error
