"""The record of a run, in plain values that JSON can hold."""

import platform
from dataclasses import asdict
from typing import Any

import tokenizers
import torch
import transformers

from logprobe.backends.model import Model
from logprobe.backends.torch.shortcuts import Shortcuts
from logprobe.scoring.options import Options, start_token
from logprobe.version import __version__


def model_settings(model: Model) -> dict[str, Any]:
    libraries = {library.__name__: str(library.__version__) for library in (torch, transformers, tokenizers)}
    return {
        "model": model.name,
        "revision": model.revision,
        "tokenizer": model.tokenizer.name_or_path or type(model.tokenizer).__name__,
        "fingerprint": {"weights": model._fingerprint(), "vocabulary": model._vocabulary.fingerprint},
        "kind": model.kind,
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": str(model.device),
        "versions": {"logprobe": __version__, **libraries, "python": platform.python_version()},
    }


def settings_of(model: Model, options: Options, paths: Shortcuts) -> dict[str, Any]:
    vocabulary = model._vocabulary
    if model.kind == "masked":
        start, source = next(iter(vocabulary.prefix), None), "tokenizer"
    else:
        start, source = start_token(model) if options.bos else None, "eos" if vocabulary.bos_id is None else "bos"
    return {
        **model_settings(model),
        **asdict(options),
        "bos": options.bos if model.kind == "causal" else None,
        "start_token": None if start is None else model.tokenizer.convert_ids_to_tokens(start),
        "start_token_source": None if start is None else source,
        "engine": paths.describe(),
    }
