"""Make the torch back end from a hub name, a folder or a module, alone or together with other models."""

import gc
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from torch import nn

from logprobe.core.errors import LogprobeError, first_line
from logprobe.core.options import one_of
from logprobe.engine.files import find_folder
from logprobe.engine.options import LoadOptions
from logprobe.engine.protocol import Backend, Kind, dtype_name
from logprobe.engine.tokenizers import check_same_tokens
from logprobe.engine.torch.adapters import LoadBase, find_adapter, load_adapted_module
from logprobe.engine.torch.backend import TorchBackend
from logprobe.engine.torch.kind import declared_kind
from logprobe.engine.torch.modules import device_and_dtype, forward, is_out_of_memory, shared_copy, unwrap_module
from logprobe.engine.torch.numerics import exact_inference
from logprobe.engine.torch.pretrained import (
    LoadedModule,
    guarded_loading,
    load_gguf_module,
    load_gguf_tokenizer,
    load_pretrained_module,
    load_pretrained_tokenizer,
)
from logprobe.inputs.tokens.vocabulary import Vocabulary

_DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}
_SHARE_FOR_WEIGHTS = 0.85  # of the free memory
_TRIAL = "It was one of the first times that they had been able to go to the city, and they did not want to leave."
_TRAINED = 0.75  # a model that knows a tokenizer stays below this share of a blind guess's loss
_CLEARLY_WORSE = 1.25  # times the loss


def load_transformers(options: LoadOptions, load_shared_base: LoadBase | None = None) -> TorchBackend:
    """Load a model or an adapter from the hub or a folder. Several calls may share what `load_shared_base` gives."""
    source = os.path.expanduser(options.model)
    device, dtype = resolve_device(options.device), parse_dtype(options.dtype)
    _, commit = find_folder(source, options.revision)  # from here on, all files come from this commit
    own_tokenizer = source, commit
    if adapter := find_adapter(source, commit):
        module, stored_dtype = load_adapted_module(adapter, dtype, options.trust_remote_code, load_shared_base)
        if not adapter.has_tokenizer:
            own_tokenizer = adapter.base, adapter.base_revision
    else:
        load = load_shared_base or load_pretrained_module
        module, stored_dtype = load(source, dtype, commit, options.trust_remote_code)
    backend = _make_backend(move_module(module, device), source, options, *own_tokenizer, is_as_stored=True)
    return replace(backend, revision=commit, stored_dtype=None if stored_dtype is None else dtype_name(stored_dtype))


def wrap_module(module: object, options: LoadOptions) -> TorchBackend:
    """Return a back end for the user's own module, which is never altered. `options.model` is not read."""
    if not isinstance(module, nn.Module):
        wording = f"A model is a hub name, a folder or a torch module, not {type(module).__name__}."
        raise LogprobeError(wording, kind="no model")
    if options.device is not None or options.dtype is not None or options.revision is not None:
        wording = "device, dtype and revision apply to a name or a folder. Move your own module with .to() first."
        raise LogprobeError(wording, kind="needless option")
    if isinstance(module, torch.jit.ScriptModule):
        wording = "A TorchScript module can't be rewired for scoring. Pass the module that it was made from."
        raise LogprobeError(wording, kind="no model")
    module = unwrap_module(module)
    source = getattr(module, "name_or_path", None) or None
    return _make_backend(module, source, options, source, None, is_as_stored=False)


def load_dequantised(path: Path, options: LoadOptions) -> TorchBackend:
    """Load a GGUF file with transformers, where llama.cpp is not installed."""
    device = resolve_device(options.device)
    module = move_module(load_gguf_module(path, parse_dtype(options.dtype)), device)
    name = options.name or options.model
    tokenizer = options.tokenizer or load_gguf_tokenizer(path)
    backend = wrap_module(module, LoadOptions(tokenizer=tokenizer, context_length=options.context_length, name=name))
    if options.tokenizer is not None:
        own = None
        with suppress(LogprobeError):  # the file may have no tokenizer, which is a reason to give one
            own = Vocabulary(load_gguf_tokenizer(path))
        if own is not None:
            check_same_tokens(backend.vocabulary, own, name)
    return replace(backend, source=options.model, is_dequantised=True)


def _make_backend(
    module: nn.Module,
    source: str | None,
    options: LoadOptions,
    own_tokenizer: str | None,
    own_revision: str | None,
    is_as_stored: bool,
) -> TorchBackend:
    """Pair the module with the user's tokenizer, or else with its own, and try it."""
    name = options.name or source or type(module).__name__
    kind = declared_kind(name, getattr(module, "config", None), [type(module).__name__])  # which may refuse it
    tokenizer = options.tokenizer
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_pretrained_tokenizer(os.path.expanduser(tokenizer), None, options.trust_remote_code)
    elif tokenizer is None:
        if own_tokenizer is None:
            wording = f"This {name} doesn't say where its tokenizer is. Pass tokenizer=."
            raise LogprobeError(wording, kind="no tokenizer", option="tokenizer")
        tokenizer = load_pretrained_tokenizer(own_tokenizer, own_revision, options.trust_remote_code)
    backend = TorchBackend(
        name=name,
        source=source,
        module=module,
        vocabulary=Vocabulary(tokenizer),
        n_logits=0,  # `current` finds this out, and checks the kind
        kind=kind or "causal",
        given_context=options.context_length,
        is_as_stored=is_as_stored,
    )
    if options.tokenizer is not None and own_tokenizer is not None:
        _check_tokenizer(backend, own_tokenizer, own_revision, options.trust_remote_code)
    return backend.current()


def _check_tokenizer(backend: TorchBackend, name: str, revision: str | None, trust_remote_code: bool) -> None:
    """Refuse the back end's tokenizer if its ids mean other tokens than those of the tokenizer with that name.

    A module may have been trained anew and kept only a name, so its weights must also prefer that name's tokenizer.
    """
    given = backend.vocabulary
    if not backend.is_as_stored and name == given.tokenizer.name_or_path:
        return
    try:
        if not backend.is_as_stored:  # the hub is not asked about a name that was never there, such as a lost folder's
            _, revision = find_folder(name, None, offline=True)
        own = Vocabulary(load_pretrained_tokenizer(name, revision, trust_remote_code))
    except LogprobeError:  # it has none, which is a reason to give one
        return
    try:
        check_same_tokens(given, own, backend.name)
    except LogprobeError:
        if backend.is_as_stored or _prefers_own_tokens(backend.module, backend.kind, own, given):
            raise


def _prefers_own_tokens(module: nn.Module, kind: Kind, own: Vocabulary, given: Vocabulary) -> bool:
    """Return whether the module reads plain English well in its own tokens, and clearly worse in the given ones."""
    losses = None if kind == "encoder-decoder" else _trial_losses(module, kind, own)
    if losses is None or not losses.mean() < _TRAINED * math.log(own.size):
        return False
    other = _trial_losses(module, kind, given)
    return other is not None and bool(other.sum() > _CLEARLY_WORSE * losses.sum())


def _trial_losses(module: nn.Module, kind: Kind, vocabulary: Vocabulary) -> torch.Tensor | None:
    """Return the nats of the trial's tokens after the first, or None if the module can't be tried."""
    device, _ = device_and_dtype(module)
    with suppress(Exception), exact_inference(device):  # a tokenizer or a module of any make may refuse the trial
        text = vocabulary.tokenize([_TRIAL]).ids.tolist()
        ids = torch.tensor([*vocabulary.prefix, *text, *vocabulary.suffix], device=device)
        highest = max(int(ids.max()), (vocabulary.mask_id or 0) * (kind == "masked"))
        if highest >= module.get_input_embeddings().weight.shape[0]:  # type: ignore[operator]
            return torch.tensor([math.inf])
        places = torch.arange(1, len(text), device=device) + len(vocabulary.prefix)
        if kind == "masked":
            rows = torch.arange(len(places), device=device)
            inputs = ids.repeat(len(rows), 1).index_put((rows, places), torch.tensor(vocabulary.mask_id, device=device))
            read = (rows, places)
        else:
            inputs, read = ids[None], (torch.zeros_like(places), places - 1)
        if (logits := forward(shared_copy(module), inputs)) is not None:
            return nn.functional.cross_entropy(logits[read].float().cpu(), ids[places].cpu(), reduction="none")
    return None


def load_together(models: Sequence[LoadOptions]) -> list[Backend] | None:
    """Load the models with one copy of each base that they share, or return None if they don't fit in memory.

    Their size is reckoned first, because a system that runs out of memory may end the process.
    """
    device = resolve_device(models[0].device)
    sizes = dict(map(_size_of_base, models))
    if len(sizes) > 1 and sum(sizes.values()) > _SHARE_FOR_WEIGHTS * free_memory(device):
        return None
    bases: dict[Any, LoadedModule] = {}

    def load_base(name: str, dtype: Any, revision: str | None, trust_remote_code: bool) -> LoadedModule:
        if (key := _base_key(name, revision, dtype)) not in bases:
            module, stored_dtype = load_pretrained_module(name, dtype, revision, trust_remote_code)
            bases[key] = move_module(module, device), stored_dtype
        return bases[key]

    try:
        return [load_transformers(each, load_base) for each in models]
    except LogprobeError as error:
        if not bases or not _ran_out(error):
            raise
    bases.clear()
    release_memory()
    return None


def _base_key(name: str, revision: str | None, dtype: Any) -> tuple[Any, ...]:
    return find_folder(name, revision)[0].resolve(), dtype


def _size_of_base(options: LoadOptions) -> tuple[tuple[Any, ...], int]:
    """Return the key of a model's base, and its bytes, or 0 if they can't be told without loading it."""
    name, revision = os.path.expanduser(options.model), options.revision
    if adapter := find_adapter(name, revision):
        name, revision = adapter.base, adapter.base_revision
    dtype = parse_dtype(options.dtype)
    with suppress(LogprobeError), guarded_loading(name, revision), torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        kept = dtype if isinstance(dtype, torch.dtype) else config.dtype or torch.float32
        width = 1 if getattr(config, "quantization_config", None) else kept.itemsize
        n_weights = transformers.AutoModel.from_config(config, trust_remote_code=False).num_parameters()
        return _base_key(name, revision, dtype), width * n_weights
    return (name, revision, dtype), 0


def _ran_out(error: BaseException | None) -> bool:
    return error is not None and (is_out_of_memory(error) or _ran_out(error.__cause__))


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else int(psutil.virtual_memory().available)


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def parse_dtype(dtype: str | torch.dtype | None) -> torch.dtype | str:
    """Return the dtype as `from_pretrained` takes it. The default is float32."""
    name = "float32" if dtype is None else dtype_name(dtype)
    return _DTYPES.get(one_of("dtype", name, (*_DTYPES, "auto")), name)


def resolve_device(device: str | torch.device | None) -> torch.device:
    """Return the device once it has shown that it works. The default is the best there is."""
    device = best_device() if device is None else device
    try:
        torch.zeros(1, device=device).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        wording = "Can't use the device {device!r} ({reason}). Use cpu, or leave the device unset."
        reason = first_line(error)
        raise LogprobeError(wording, kind="bad value", option="device", device=str(device), reason=reason) from error
    return torch.device(device)


def best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def move_module(module: nn.Module, device: torch.device) -> nn.Module:
    if device.type == "mps" and any(weight.dtype == torch.float64 for weight in module.parameters()):
        raise LogprobeError(
            "MPS has no float64. Use dtype float32, or the device cpu.", kind="bad value", option="dtype"
        )
    try:
        return module.to(device)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        wording = f"The model doesn't fit on {device}. Use dtype bfloat16, or the device cpu."
        raise LogprobeError(wording, kind="out of memory", option="dtype") from error
