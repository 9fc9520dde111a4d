"""Several models in memory at once, with one copy of a base that they share."""

import gc
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil
import torch
import transformers
from torch import nn

from logprobe.core.errors import LogprobeError
from logprobe.engine.options import LoadOptions
from logprobe.engine.protocol import Backend
from logprobe.engine.torch.adapters import find_adapter
from logprobe.engine.torch.hub import load_pretrained_module, loading
from logprobe.engine.torch.loading import load_torch, move_module, parse_dtype, resolve_device
from logprobe.engine.torch.runner import is_out_of_memory

_SHARE_FOR_WEIGHTS = 0.85  # of the free memory


def load_together(models: Sequence[LoadOptions]) -> list[Backend] | None:
    """None if they don't fit. That is reckoned first, because a system that runs out of memory may end the process."""
    device = resolve_device(models[0].device)
    sizes = dict(map(_size_of, models))
    if len(sizes) > 1 and sum(sizes.values()) > _SHARE_FOR_WEIGHTS * free_memory(device):
        return None
    bases: dict[Any, tuple[nn.Module, torch.dtype | None]] = {}

    def fetch(name: str, dtype: Any, revision: str | None, trusted: bool) -> tuple[nn.Module, torch.dtype | None]:
        if (key := _key(name, revision, dtype)) not in bases:
            module, stored = load_pretrained_module(name, dtype, revision, trusted)
            bases[key] = move_module(module, device), stored
        return bases[key]

    try:
        return [load_torch(**dict(each), fetch=fetch) for each in models]
    except LogprobeError as error:
        if not bases or not _ran_out(error):
            raise
    bases.clear()
    give_memory_back()
    return None


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return int(psutil.virtual_memory().available)


def give_memory_back() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _ran_out(error: BaseException | None) -> bool:
    return error is not None and (is_out_of_memory(error) or _ran_out(error.__cause__))


def _key(name: str, revision: str | None, dtype: Any) -> tuple[Any, ...]:
    return os.path.realpath(name) if os.path.isdir(name) else name, revision, dtype


def _size_of(model: LoadOptions) -> tuple[tuple[Any, ...], int]:
    """Its base, and the bytes of that, or 0 if they can't be told without loading it."""
    name = os.path.expanduser(model.model)
    revision = model.revision
    if adapter := find_adapter(name, revision):
        name = adapter.base
        revision = adapter.base_revision
    dtype = parse_dtype(model.dtype)
    size = 0
    with suppress(LogprobeError), loading(name, revision), torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        kept = dtype if isinstance(dtype, torch.dtype) else config.dtype or torch.float32
        width = 1 if getattr(config, "quantization_config", None) else kept.itemsize
        size = width * transformers.AutoModel.from_config(config, trust_remote_code=False).num_parameters()
    return _key(name, revision, dtype), size
