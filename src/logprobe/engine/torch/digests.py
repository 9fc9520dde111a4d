"""Digests of a torch module and of the machine, which tell whether a stored verdict about them still holds."""

import hashlib
import json
import os
import platform
import re
import sys
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from logprobe.engine.identity import cached_on_disk, digest_of
from logprobe.engine.torch.architecture import text_config
from logprobe.engine.torch.lazy import LazyTensor, dense, is_plain, stored_form, stored_parts
from logprobe.engine.torch.modules import device_and_dtype, is_hooked, n_virtual_tokens

_NOT_THE_MODEL = {"_name_or_path", "transformers_version", "architectures", "dtype", "torch_dtype", "use_cache"}
_SET_FOR_BATCHING = {"pad_token_id"}  # users set it after loading, and it changes no score
_ADAPTER_SWITCHES = ("_disable_adapters", "_active_adapter", "merged_adapters", "scaling")  # on peft's layers
_LIBRARIES = ("torch", "transformers", "peft", "logprobe")
_CPU_SWITCHES = ("MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY", "TRITON_INTERPRET")
_BLOCK = 1021  # words. It is a prime, so that no rearrangement of rows or columns keeps each block's sum.
_PIECE = 256 * _BLOCK  # numbers of a lazy weight at once


def weights_digest(module: nn.Module) -> str:
    """Return a digest of every byte of the weights, and of which adapters are on.

    Blocks are summed on the weights' own device, which takes one pass over its memory. Only the layer's number counts
    in a tensor's name, because names and their order may change with transformers.
    """
    named = [*_stored_weights(module), *((name, each) for name, each in _saved_buffers(module) if _has_numbers(each))]
    digests = [(re.findall(r"\.(\d+)\.", name), _digest(weight)) for name, weight in named]
    return digest_of([sorted(digests), _adapters(module)])


def sample_digest(module: nn.Module) -> str:
    """Return a quick digest of some values of each weight. Stored fingerprints hold it, so it must not change."""
    device = device_and_dtype(module)[0]
    samples = [sample.to(device, torch.float32) for weight in _weights(module) for sample in _samples(weight)]
    sample = torch.cat([torch.zeros(0, dtype=torch.float32, device=device), *samples])
    return hashlib.blake2b(sample.cpu().numpy().tobytes(), digest_size=8).hexdigest()


def count_writes(module: nn.Module) -> Hashable:
    """Return a value that changes with each write to a weight that torch counts: all but those through `.data`."""
    tensors = [*_weights(module), *(buffer for _, buffer in _saved_buffers(module))]
    return tuple((id(each), 0 if each.is_inference() else each._version) for each in tensors), repr(_adapters(module))


def digest_lazy_weights(module: nn.Module, files: list[Any]) -> None:
    """Give each lazy weight its digests. They are kept on disk under the keys of `files`, since all must be read."""
    named = {name: weight for name, weight in module.named_parameters() if isinstance(weight, LazyTensor)}
    key = ["weights", files, [(name, each.shape, str(each.dtype)) for name, each in named.items()]]

    def read() -> list[Any]:
        return list(map(_lazy_digests, named.values()))

    found = cached_on_disk([*key, *environment(torch.device("cpu"))], read) if files and named else read()
    for weight, digests in zip(named.values(), found, strict=True):
        weight.digests = digests


def layers_digest(module: nn.Module) -> str | None:
    """Return a digest of the layers' classes and settings, or None if no library's version vouches for their code."""
    layers = []
    for name, layer in module.named_modules():
        makers = {type(layer).__module__, getattr(type(layer).forward, "__module__", "")}
        if is_hooked(layer) or any(maker.partition(".")[0] not in _LIBRARIES for maker in makers):
            return None
        settings = {key: value for key, value in vars(layer).items() if isinstance(value, int | float | str)}
        layers.append([name, type(layer).__qualname__, settings])
    attention = getattr(text_config(module), "_attn_implementation", None)
    peft_version = sys.modules["peft"].__version__ if hasattr(module, "peft_config") else None
    return digest_of([layers, attention, peft_version])


def setup_of(module: nn.Module) -> Hashable:
    """Return what else could make a shortcut wrong: the device, the kind of attention, the layers and their hooks."""
    layers = []
    for layer in module.modules():
        patch = vars(layer).get("forward")
        may_drop_out = patch is not None and layer.training  # a patch may call the layer itself, and not its copy
        layers.append((id(layer), id(patch), may_drop_out, *layer._forward_hooks, *layer._forward_pre_hooks))
    return device_and_dtype(module), getattr(text_config(module), "_attn_implementation", None), tuple(layers)


def config_of(module: nn.Module) -> dict[str, Any]:
    """Return the module's config as JSON values, without the keys that change no score."""
    config: Any = getattr(module, "config", None)
    if not hasattr(config, "to_json_string"):
        return {}
    try:
        return _essentials(json.loads(config.to_json_string(use_diff=False)))
    except (TypeError, ValueError):  # a user has hung something on it that JSON can't hold
        return _essentials(json.loads(json.dumps(config.to_dict(), default=lambda value: type(value).__name__)))


def _weights(module: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in module.parameters() if not weight.is_meta]


def _stored_weights(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield all weights by name, also those that a device map has offloaded and accelerate fetches one at a time."""
    for name, weight in module.named_parameters():
        if not weight.is_meta:
            yield name, weight
            continue
        parts = name.split(".")
        for depth in range(len(parts) - 1, -1, -1):
            hook = getattr(module.get_submodule(".".join(parts[:depth])), "_hf_hook", None)
            holders = [each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)]
            if holders:
                yield name, holders[0].weights_map[".".join(parts[depth:])].to(weight.dtype)
                break


def _saved_buffers(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the buffers that a checkpoint holds, in which some quantised formats keep their weights."""
    for prefix, layer in module.named_modules():
        for name, buffer in layer.named_buffers(prefix, recurse=False):
            if name.rpartition(".")[2] not in layer._non_persistent_buffers_set and not buffer.is_meta:
                yield name, buffer


def _has_numbers(buffer: Tensor) -> bool:
    """Return whether it is more than a mask or a placeholder, which come and go with the releases of a model's code."""
    return not is_plain(buffer) or bool(((buffer != 0) & (buffer != 1)).any())


def _digest(weight: Tensor) -> str:
    if isinstance(weight, LazyTensor):
        return str(_lazy_digests(weight)[0])
    return _digest_of_pieces(stored_parts(weight))


def _samples(weight: Tensor) -> list[Tensor]:
    if isinstance(weight, LazyTensor):
        return [torch.tensor(_lazy_digests(weight)[1], dtype=torch.float32, device="cpu")]
    return [part.detach().flatten()[:: _sample_step(part)] for part in stored_parts(weight)]


def _sample_step(weight: Tensor) -> int:
    return weight.numel() // 61 | 1


def _lazy_digests(weight: LazyTensor) -> list[Any]:
    """Return the digest and the sample that the weight would have as an ordinary tensor, from one pass over it."""
    if weight.digests is None:
        step, sample = _sample_step(weight), []

        def pieces() -> Iterator[Tensor]:
            done = 0
            for piece in _pieces(weight.moved(next(stored_parts(weight)).device, with_parts=False)):
                sample.extend(piece[-done % step :: step].float().tolist())
                done += len(piece)
                yield piece

        weight.digests = [_digest_of_pieces(pieces()), sample]
    return list(weight.digests)


def _pieces(weight: Tensor) -> Iterator[Tensor]:
    """Yield a lazy weight's values in order, a few at a time."""
    stored = stored_form(weight)
    if stored is not None and stored.is_contiguous():
        yield from (piece.to(weight.dtype) for piece in stored.view(-1).split(_PIECE))
    elif weight.ndim > 2:
        for index in range(len(weight)):
            yield from _pieces(weight[index])
    else:
        yield dense(weight).flatten()


def _digest_of_pieces(pieces: Iterable[Tensor]) -> str:
    """Return a digest of the sums of the blocks of the pieces' bytes, and of the bytes that are left over."""
    digest = hashlib.blake2b()
    rest = torch.empty(0, dtype=torch.uint8, device="cpu")
    for piece in pieces:
        values = piece.detach()
        if type(values) is not Tensor:  # a quantised tensor of some library's own may not show its bytes
            values = torch.zeros(values.shape, dtype=torch.float32, device=values.device) + values.to(torch.float32)
        octets = values.contiguous().flatten().view(torch.uint8)
        if len(rest) or octets.storage_offset() % 8:
            octets = torch.cat([rest.to(octets.device), octets])
        n_whole = len(octets) - len(octets) % (8 * _BLOCK)
        if n_whole:
            digest.update(octets[:n_whole].view(torch.int64).view(-1, _BLOCK).sum(1).cpu().numpy().data)
        rest = octets[n_whole:].cpu()
    digest.update(rest.numpy().data)
    return digest.hexdigest()


def _adapters(module: nn.Module) -> list[Any]:
    layers = (vars(layer) for layer in module.modules())
    switches = [[own.get(name) for name in _ADAPTER_SWITCHES] for own in layers if _ADAPTER_SWITCHES[0] in own]
    if n_virtual_tokens(module):
        switches.append([module.active_adapter])
    return switches


def _essentials(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _essentials(value) for key, value in config.items() if key not in _NOT_THE_MODEL | _SET_FOR_BATCHING}


def processor() -> list[Any]:
    return [_processor_name(), torch.backends.cpu.get_cpu_capability(), *map(os.environ.get, _CPU_SWITCHES)]


def environment(device: torch.device) -> list[Any]:
    """Return all about the machine and the libraries on which a trial's verdict may depend."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return [*processor(), name, torch.__version__, transformers.__version__, _engine_source_digest()]


@cache
def _processor_name() -> str:
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return f"{platform.machine()} {platform.processor()}"


@cache
def _engine_source_digest() -> str:
    """Return a digest of the engine's source, which changes more often than our version number."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
