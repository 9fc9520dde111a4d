"""Choose the GPUs for a GGUF file, and as many of its layers as fit on them."""

import ctypes
import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from logprobe.core.errors import LogprobeError, optional_module, warn
from logprobe.engine.files import explain_load_errors
from logprobe.engine.gguf.context import BATCH
from logprobe.engine.gguf.library import ALL_LAYERS, LlamaModel, Offload, load_library

_GPU = re.compile(r"(?:cuda|mps|xpu|gpu)(?::(\d+))?|(\d+)")
_DEDICATED, _INTEGRATED = 1, 2  # ggml's types of device
_MARGIN = 3 * 2**29  # bytes on each GPU, for activations and for what its libraries allocate during a pass
_CELLS = 4096  # the cache of the usual window. A larger one that doesn't fit stays on the host.


@dataclass(frozen=True)
class Gpu:
    pointer: int
    name: str  # such as CUDA1


def plan_offload(parts: list[Path], device: Any) -> Offload:
    """Return what goes where. A note says so if the CPU must run some of the layers."""
    gpus = _choose_gpus(device)
    if not gpus:
        return Offload()
    header = LlamaModel(parts[0], vocabulary_only=True)
    reserved = _MARGIN + 4 * BATCH * header.n_tokens  # a batch's logits
    rooms = {gpu: room for gpu in gpus if (room := _free_memory(gpu.pointer) - reserved) > 0}
    n_blocks = int(header.setting("block_count") or 0)
    n_layers = _layers_that_fit(parts, n_blocks, _cache_of_block(header), sum(rooms.values()))
    if n_layers < n_blocks:
        warn(
            "Only {count:layer} of the {n_blocks} in {file} will fit on {gpus}, so the CPU runs the rest, more slowly.",
            kind="partial offload",
            count=n_layers,
            n_blocks=n_blocks,
            file=parts[0].name,
            gpus=" and ".join(gpu.name for gpu in gpus),
        )
    if not n_layers:
        return Offload()
    label = ", ".join([gpu.name for gpu in rooms] + ["cpu"] * (n_layers < n_blocks))
    return Offload({gpu.pointer: room for gpu, room in rooms.items()}, n_layers, label)


def _choose_gpus(device: Any) -> list[Gpu]:
    """Return all GPUs by default and for "auto". A name as in torch means one, and without a number the first."""
    if str(device).partition(":")[0] == "cpu":
        return []
    gpus = _list_gpus() if load_library().llama_supports_gpu_offload() else []
    if device in (None, "auto"):
        return gpus
    if (named := _GPU.fullmatch(str(device))) and (index := int(named[1] or named[2] or 0)) < len(gpus):
        return [gpus[index]]
    if gpus:
        wording = "llama.cpp has no device {device!r}. It finds {count:GPU}, from cuda:0 on. Give one, auto or cpu."
    else:
        wording = "This build of llama.cpp can't use {device!r}. Build it for your GPU, or leave out device=."
    raise LogprobeError(wording, kind="bad value", option="device", device=str(device), count=len(gpus))


def _layers_that_fit(parts: list[Path], n_blocks: int, cache_of_block: int, room: int) -> int:
    """Count the last blocks that fit beside the head. Some releases of llama.cpp offload the head before any block."""
    if sum(part.stat().st_size for part in parts) + n_blocks * cache_of_block <= room:
        return ALL_LAYERS
    reader = optional_module("gguf", "llama-cpp", "A GGUF file").GGUFReader
    sizes: Counter[str] = Counter()  # by the first two parts of a name, such as blk.7 or output.weight
    for part in parts:
        with explain_load_errors(str(part), None):
            for tensor in reader(part).tensors:
                sizes[".".join(tensor.name.split(".")[:2])] += int(tensor.n_bytes)
    head = sizes["output.weight"] or sizes["token_embd.weight"]
    totals = accumulate(sizes[f"blk.{block}"] + cache_of_block for block in reversed(range(n_blocks)))
    n_layers = sum(head + total <= room for total in totals)
    return ALL_LAYERS if n_layers == n_blocks else n_layers


def _cache_of_block(header: LlamaModel) -> int:
    """Return the bytes of one block's keys and values, in half precision."""
    width = int(header.setting("embedding_length") or 0)
    n_heads = int(header.setting("attention.head_count") or 0) or 1
    n_kv_heads = int(header.setting("attention.head_count_kv") or n_heads)
    key, value = (int(header.setting(f"attention.{each}_length") or width // n_heads) for each in ("key", "value"))
    return 2 * _CELLS * n_kv_heads * (key + value)


def _list_gpus() -> list[Gpu]:
    """Return the dedicated GPUs, or else the integrated ones. A build for both CUDA and Vulkan lists each twice."""
    ggml = _ggml()
    pointers = [ggml.get(i) for i in range(ggml.count())]
    found = [each for each in pointers if ggml.type(each) == _DEDICATED]
    # In older releases the second type is that of accelerators such as BLAS, which have no memory.
    found = found or [each for each in pointers if ggml.type(each) == _INTEGRATED and _free_memory(each)]
    return [Gpu(each, ggml.name(each).decode()) for each in found if ggml.backend(each) == ggml.backend(found[0])]


def _free_memory(pointer: int) -> int:
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    _ggml().memory(pointer, ctypes.pointer(free), ctypes.pointer(total))
    return free.value


@cache
def _ggml() -> SimpleNamespace:
    """Return ggml's functions for devices, which llama-cpp-python loads but doesn't expose."""
    bindings = load_library().llama_cpp
    registry, base = (bindings.load_shared_library(name, bindings._base_path) for name in ("ggml", "ggml-base"))
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    return SimpleNamespace(
        count=ctypes.CFUNCTYPE(size)(("ggml_backend_dev_count", registry)),
        get=ctypes.CFUNCTYPE(pointer, size)(("ggml_backend_dev_get", registry)),
        type=ctypes.CFUNCTYPE(ctypes.c_int, pointer)(("ggml_backend_dev_type", base)),
        name=ctypes.CFUNCTYPE(ctypes.c_char_p, pointer)(("ggml_backend_dev_name", base)),
        backend=ctypes.CFUNCTYPE(pointer, pointer)(("ggml_backend_dev_backend_reg", base)),
        memory=ctypes.CFUNCTYPE(None, pointer, pointer, pointer)(("ggml_backend_dev_memory", base)),
    )
