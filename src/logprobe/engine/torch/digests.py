"""The parts of a torch module's identity, and the digests that version 1 of the stored formats holds instead."""

import hashlib
import json
import re
import sys
import zlib
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from logprobe.engine.identity import digest_of
from logprobe.engine.torch.architecture import text_config
from logprobe.engine.torch.forward import device_and_dtype, is_hooked, n_virtual_tokens
from logprobe.inputs.tokens.vocabulary import Vocabulary

_NOT_THE_MODEL = {"_name_or_path", "transformers_version", "architectures", "dtype", "torch_dtype", "use_cache"}
_SET_FOR_BATCHING = {"pad_token_id"}  # users set it after loading, and it changes no score
_ADAPTER_SWITCHES = ("_disable_adapters", "_active_adapter", "merged_adapters", "scaling")  # on peft's layers
_LIBRARIES = ("torch", "transformers", "peft", "logprobe")
_BLOCK = 1021  # words. It is a prime, so that no rearrangement of rows or columns keeps each block's sum.


def weights_digest(module: nn.Module) -> str:
    """Every byte counts. Blocks are summed on the weights' own device, which takes one pass over its memory.

    Of a tensor's name only its layer's number counts, because names and their order may change with transformers.
    """
    digests = [
        (re.findall(r"\.(\d+)\.", name), hashlib.blake2b(_block_sums(weight).numpy().data).hexdigest())
        for name, weight in _stored_weights(module)
    ]
    return digest_of([sorted(digests), _adapters(module)])


def count_writes(module: nn.Module) -> Hashable:
    """torch counts the writes to each tensor, but for those through .data."""
    counts = tuple((id(weight), 0 if weight.is_inference() else weight._version) for weight in _weights(module))
    return counts, repr(_adapters(module))


def make_of(module: nn.Module) -> str | None:
    """A digest of its layers' classes and settings, or None if it runs code that no library's version vouches for."""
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


def config_of(module: nn.Module) -> dict[str, Any]:
    config: Any = getattr(module, "config", None)
    if not hasattr(config, "to_json_string"):
        return {}
    try:
        return _essentials(json.loads(config.to_json_string(use_diff=False)))
    except (TypeError, ValueError):  # a user has hung something on it that JSON can't hold
        return _essentials(json.loads(json.dumps(config.to_dict(), default=lambda value: type(value).__name__)))


def sampled_weights(module: nn.Module) -> str:
    """As in the `fingerprint` of settings and calibrations."""
    device = device_and_dtype(module)[0]
    flat = (weight.detach().flatten() for weight in _weights(module))
    samples = [weight[:: len(weight) // 61 | 1].to(device, torch.float32) for weight in flat]
    sample = torch.cat([torch.zeros(0, dtype=torch.float32, device=device), *samples])
    return hashlib.blake2b(sample.cpu().numpy().tobytes(), digest_size=8).hexdigest()


def checksummed_weights(module: nn.Module) -> str:
    """As in version 1 of a corpus's manifest."""
    tensors = (parameter.detach().cpu().contiguous().flatten() for _, parameter in _stored_weights(module))
    return digest_of(sorted(zlib.crc32(tensor.view(torch.uint8).numpy().data) for tensor in tensors))


def serialised_tokenizer(vocabulary: Vocabulary) -> str:
    """As in version 1 of a corpus's manifest."""
    if vocabulary.plain is None:
        rules = vocabulary.tokenizer.get_vocab()
    else:
        stored = json.loads(vocabulary.plain.to_str())
        rules = {part: stored[part] for part in ("normalizer", "pre_tokenizer", "model", "added_tokens")}
    return digest_of([rules, vocabulary.markers])


def _weights(module: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in module.parameters() if not weight.is_meta]


def _stored_weights(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Also those that a device map has offloaded, which accelerate fetches one at a time."""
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


def _block_sums(weight: Tensor) -> Tensor:
    values = weight.detach()
    if type(values) is not Tensor:  # a quantised tensor of some library's own may not show its bytes
        values = torch.zeros(values.shape, dtype=torch.float32, device=values.device) + values.to(torch.float32)
    octets = values.contiguous().flatten().view(torch.uint8)
    if octets.storage_offset() % 8:
        octets = octets.clone()
    n_whole = len(octets) - len(octets) % (8 * _BLOCK)
    if not n_whole:
        return octets.cpu()
    sums = octets[:n_whole].view(torch.int64).view(-1, _BLOCK).sum(1)
    return torch.cat([sums.cpu().view(torch.uint8), octets[n_whole:].cpu()])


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
