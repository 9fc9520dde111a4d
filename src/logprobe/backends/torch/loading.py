"""`logprobe.load`."""

import os
from typing import Any

import torch
from torch import nn

from logprobe.backends.model import Model
from logprobe.backends.torch.architecture import context_length
from logprobe.backends.torch.hub import commit_of, fetch_module, fetch_tokenizer
from logprobe.backends.torch.kind import declared_kind, observe
from logprobe.checks import one_of
from logprobe.errors import LogprobeError, first_line
from logprobe.tokens.vocabulary import Vocabulary

_DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}


def load(
    model: str | os.PathLike[str] | nn.Module,
    *,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """Load a causal or masked language model.

    Args:
        model: A hub name, a folder, or a module of your own. A module and its tokenizer are never altered: they keep
            their device, dtype, mode and vocabulary.
        tokenizer: A tokenizer, or its name or folder. By default the model's own.
        device: By default CUDA if there is one, else MPS, else the CPU.
        dtype: "float32" (the default, whatever the checkpoint holds), "bfloat16", "float16", "float64", or "auto"
            for the checkpoint's.
        revision: A branch, tag or commit on the hub.
        trust_remote_code: Allow a model to run the Python code in its repository.
    """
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
        name, commit, stored = source or type(module).__name__, None, None
    elif isinstance(model, str | os.PathLike):
        name = source = os.path.expanduser(model)
        target = usable_device(device)
        module, stored = fetch_module(name, named_dtype(dtype), revision, trust_remote_code)
        module, commit = moved(module, target), commit_of(name, revision)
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
    return Model(
        module, tokenizer, name, commit, kind, context, _vocabulary=vocabulary, _n_logits=n_logits, _stored_dtype=stored
    )


def unwrapped(module: nn.Module) -> nn.Module:
    """The model inside torch.compile's and data parallelism's wrappers."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = dict(module.named_children()).get("_orig_mod")
    return module if inner is None else unwrapped(inner)


def named_dtype(dtype: str | torch.dtype | None) -> torch.dtype | str:
    name = "float32" if dtype is None else str(dtype).removeprefix("torch.")
    return _DTYPES.get(one_of("dtype", name, (*_DTYPES, "auto")), name)


def usable_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        torch.zeros(1, device=device).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise LogprobeError(
            f"Can't use the device {str(device)!r} ({first_line(error)}). Use cpu, or leave the device unset."
        ) from error
    return torch.device(device)


def moved(module: nn.Module, device: torch.device) -> nn.Module:
    try:
        return module.to(device)
    except torch.OutOfMemoryError as error:
        raise LogprobeError(f"The model doesn't fit on {device}. Use dtype bfloat16, or the device cpu.") from error
