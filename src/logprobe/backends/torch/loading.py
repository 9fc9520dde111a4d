"""From a name, a folder or a module to the torch back end."""

import os
from typing import Any

import torch
from torch import nn

from logprobe.backends.protocol import dtype_name
from logprobe.backends.torch.architecture import context_length
from logprobe.backends.torch.backend import TorchBackend
from logprobe.backends.torch.hub import commit_of, fetch_module, fetch_tokenizer
from logprobe.backends.torch.kind import declared_kind, observe
from logprobe.checks import one_of
from logprobe.errors import LogprobeError, first_line
from logprobe.tokens.vocabulary import Vocabulary

_DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}


def load_torch(
    model: str | os.PathLike[str] | nn.Module,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> TorchBackend:
    """The arguments are those of `logprobe.load`."""
    commit = stored = None
    if isinstance(model, nn.Module):
        if device is not None or dtype is not None or revision is not None:
            raise LogprobeError(
                "device, dtype and revision apply to a name or a folder. Move your own module with .to() first."
            )
        if isinstance(model, torch.jit.ScriptModule):
            raise LogprobeError(
                "A TorchScript module can't be rewired for scoring. Pass the module that it was made from."
            )
        module = unwrapped(model)
        source = getattr(module, "name_or_path", None)
        name = source or type(module).__name__
    elif isinstance(model, str | os.PathLike):
        name = source = os.path.expanduser(model)
        target = usable_device(device)
        module, stored = fetch_module(name, named_dtype(dtype), revision, trust_remote_code)
        module = moved(module, target)
        commit = commit_of(name, revision)
    else:
        raise LogprobeError(f"A model is a hub name, a folder or a torch module, not {type(model).__name__}.")

    declared = declared_kind(name, getattr(module, "config", None), [type(module).__name__])
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = fetch_tokenizer(os.path.expanduser(tokenizer), None, trust_remote_code)
    elif tokenizer is None:
        if not source:
            raise LogprobeError(f"This {name} doesn't say where its tokenizer is. Pass tokenizer=.")
        tokenizer = fetch_tokenizer(source, revision, trust_remote_code)
    vocabulary = Vocabulary(tokenizer)
    context = context_length(module)
    kind, n_logits = observe(name, module, vocabulary, declared, length=min(8, context or 8))
    return TorchBackend(
        name=name,
        module=module,
        vocabulary=vocabulary,
        n_logits=n_logits,
        kind=kind,
        context_length=context,
        revision=commit,
        stored_dtype=None if stored is None else dtype_name(stored),
    )


def unwrapped(module: nn.Module) -> nn.Module:
    """The model inside torch.compile's and data parallelism's wrappers."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = dict(module.named_children()).get("_orig_mod")
    return module if inner is None else unwrapped(inner)


def named_dtype(dtype: str | torch.dtype | None) -> torch.dtype | str:
    name = "float32" if dtype is None else dtype_name(dtype)
    return _DTYPES.get(one_of("dtype", name, (*_DTYPES, "auto")), name)


def n_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def usable_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        device = _best_device()
    try:
        torch.zeros(1, device=device).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise LogprobeError(
            f"Can't use the device {str(device)!r} ({first_line(error)}). Use cpu, or leave the device unset."
        ) from error
    return torch.device(device)


def _best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def moved(module: nn.Module, device: torch.device) -> nn.Module:
    try:
        return module.to(device)
    except torch.OutOfMemoryError as error:
        raise LogprobeError(f"The model doesn't fit on {device}. Use dtype bfloat16, or the device cpu.") from error
