"""A model's fingerprint, which is the same wherever it is stored and on whichever device it runs."""

import hashlib
import json
import zlib
from typing import Any

import torch

from logprobe.backends.model import Model

_NOT_THE_MODEL = {"_name_or_path", "transformers_version", "architectures", "dtype", "torch_dtype", "use_cache"}


def identity_of(model: Model) -> dict[str, Any]:
    config = getattr(model.module, "config", None)
    stored = json.loads(config.to_json_string(use_diff=False)) if config and hasattr(config, "to_json_string") else {}
    return {
        "name": model.name,
        "revision": model.revision,
        "kind": model.kind,
        "dtype": str(model.dtype).removeprefix("torch."),
        "weights": _weights(model),
        "tokenizer": _tokenizer(model),
        "config": _essentials(stored),
    }


def _weights(model: Model) -> str:
    """Every byte counts. A CRC for each tensor is several times as fast as a hash of them all."""
    tensors = (parameter.detach().cpu().contiguous().flatten() for parameter in model.module.parameters())
    return _digest(sorted(zlib.crc32(tensor.view(torch.uint8).numpy().data) for tensor in tensors))


def _tokenizer(model: Model) -> str:
    vocabulary = model._vocabulary
    if vocabulary._backend is None:
        rules = model.tokenizer.get_vocab()
    else:
        stored = json.loads(vocabulary._backend.to_str())
        rules = {part: stored[part] for part in ("normalizer", "pre_tokenizer", "model", "added_tokens")}
    markers = [vocabulary.bos_id, vocabulary.eos_id, vocabulary.mask_id, vocabulary.prefix, vocabulary.suffix]
    return _digest([rules, markers])


def _essentials(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _essentials(value) for key, value in config.items() if key not in _NOT_THE_MODEL}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
