"""A peft adapter, from a folder or the hub, on the base that it names."""

import copy
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache
from torch import nn
from transformers.utils import cached_file, find_adapter_config_file

from logprobe.core.errors import LogprobeError, first_line
from logprobe.engine.torch.hub import has_tokenizer, load_pretrained_module, loading
from logprobe.engine.torch.kind import USE_ANOTHER
from logprobe.engine.torch.merged import Fetched, fetch_once_adapted, has_whole_model

Fetch = Callable[[str, torch.dtype | str, str | None, bool], Fetched]

_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save|original_module)(?=\.)")
_CONFIG = "adapter_config.json"
_LANGUAGE_TASKS = (None, "CAUSAL_LM", "FEATURE_EXTRACTION")  # peft has none for masked models


@dataclass(frozen=True)
class Adapter:
    name: str
    revision: str | None
    base: str
    base_revision: str | None
    has_tokenizer: bool
    rewrites_base: bool  # as PiSSA and OLoRA do when they are put on it

    @property
    def tokenizer_at(self) -> tuple[str, str | None]:
        return (self.name, self.revision) if self.has_tokenizer else (self.base, self.base_revision)


def find_adapter(name: str, revision: str | None) -> Adapter | None:
    """None for a whole model."""
    with loading(name, revision):
        if not Path(name).is_dir() and try_to_load_from_cache(name, _CONFIG, revision=revision) is _CACHED_NO_EXIST:
            return None  # without asking the hub again
        file = find_adapter_config_file(name, revision=revision)
    if file is None:
        return None
    if find_spec("peft") is None:
        raise LogprobeError(f"{name} holds an adapter, which needs peft. Run: pip install peft")
    with loading(name, revision):
        config = json.loads(Path(file).read_bytes())
        task = config.get("task_type")
    if task not in _LANGUAGE_TASKS:
        raise LogprobeError(f"{name} is an adapter for the task {task}: it has no language-model head. {USE_ANOTHER}")
    base = config.get("base_model_name_or_path")
    if not base:
        raise LogprobeError(f"{name} doesn't name its base. Set base_model_name_or_path in its adapter_config.json.")
    rewrites_base = config.get("init_lora_weights", True) not in (True, False, "gaussian")
    brings_tokenizer = _brings_tokenizer(name, revision)
    return Adapter(name, revision, _located(base, name), config.get("revision"), brings_tokenizer, rewrites_base)


def load_adapted_module(
    adapter: Adapter, dtype: torch.dtype | str, trust_remote_code: bool, fetch_base: Fetch = load_pretrained_module
) -> Fetched:
    """The module, and the type that its base is stored in. The adapter is not merged, which would round it.

    What `fetch_base` returns is left as it is, so other adapters may share its weights.
    """
    on_base = partial(_on_base, adapter, dtype, trust_remote_code, fetch_base)
    if has_whole_model(adapter.name):
        return fetch_once_adapted(adapter.name, adapter.base, dtype, trust_remote_code, on_base)
    return on_base()


def _fetch_base(adapter: Adapter, dtype: torch.dtype | str, trust_remote_code: bool, fetch: Fetch) -> Fetched:
    """The base may itself lie in a folder beside an earlier adapter."""
    if not has_whole_model(adapter.base) or (earlier := find_adapter(adapter.base, None)) is None:
        return fetch(adapter.base, dtype, adapter.base_revision, trust_remote_code)
    module: Any
    module, stored = load_adapted_module(earlier, dtype, trust_remote_code)
    return module.merge_and_unload() if hasattr(module, "merge_and_unload") else module, stored


def _on_base(adapter: Adapter, dtype: torch.dtype | str, trust_remote_code: bool, fetch_base: Fetch) -> Fetched:
    try:
        shared, stored = _fetch_base(adapter, dtype, trust_remote_code, fetch_base)
    except LogprobeError as error:
        raise LogprobeError(
            f"{adapter.name} is an adapter for {adapter.base}, which can't be loaded. {error} "
            "If the base has moved, correct base_model_name_or_path in adapter_config.json."
        ) from error
    with loading(adapter.name, adapter.revision), torch.random.fork_rng(devices=[]):
        import peft

        try:
            weights = peft.load_peft_weights(adapter.name, device="cpu", revision=adapter.revision)
            base = (
                shared
                if fetch_base is load_pretrained_module
                else _sharing(shared, list(weights), adapter.rewrites_base)
            )
            _resize(base, weights)
            options = {"revision": adapter.revision, "torch_device": "cpu", "strict_adapter_check": "ignore"}
            module = peft.PeftModel.from_pretrained(base, adapter.name, **options)
            _check_placed(module.load_adapter(adapter.name, "default", **options))  # only this call gives a report
        except (RuntimeError, ValueError) as error:
            raise LogprobeError(
                f"The adapter {adapter.name} doesn't fit {adapter.base} ({_gist(error)}). "
                "Check that base_model_name_or_path in its adapter_config.json names the model that it was trained on."
            ) from error
    return module, stored


def _sharing(base: nn.Module, saved: list[str], rewrites_base: bool) -> nn.Module:
    """A copy with the same memory for each weight, but for those that the adapter will write over."""
    overwritten = set(map(_in_base, saved))
    named = list(base.named_parameters(remove_duplicate=False))
    own = {id(weight) for name, weight in named if rewrites_base or name in overwritten}
    same = {id(weight): nn.Parameter(weight.detach()) for _, weight in named if id(weight) not in own}
    return copy.deepcopy(base, same)


def _check_placed(report: Any) -> None:
    """peft saves a layer that is trained whole under two names, and reads only one."""
    if report.missing_keys:
        raise ValueError(f"it lacks {report.missing_keys[0]}")
    for key in report.unexpected_keys:
        if not _WRAPPERS.search(key):
            raise ValueError(f"the model has no place for {key}")


def _in_base(key: str) -> str:
    """The name that a saved weight has in the base."""
    return _WRAPPERS.sub("", key.removeprefix("base_model.model."))


def _gist(error: Exception) -> str:
    """torch gives the cause of a mismatch on its second line."""
    return first_line(ValueError(str(error).split(":\n\t")[-1]))


def _located(base: str, adapter: str) -> str:
    """A relative path was written from where the training ran, which is mostly a folder above the adapter."""
    if not Path(adapter).is_dir() or Path(base).is_dir():
        return base
    places = (folder / base for folder in Path(adapter).resolve().parents)
    return next((str(place) for place in places if (place / "config.json").is_file()), base)


def _brings_tokenizer(name: str, revision: str | None) -> bool:
    if Path(name).is_dir():
        return has_tokenizer(name)
    with loading(name, revision):
        file = cached_file(
            name, "tokenizer_config.json", revision=revision, _raise_exceptions_for_missing_entries=False
        )
    return file is not None


def _resize(base: Any, weights: dict[str, torch.Tensor]) -> None:
    """An adapter that has added tokens must bring the embeddings and the head. Else their new rows would be random."""
    layers = [base.get_input_embeddings(), base.get_output_embeddings()]
    sizes: dict[int, int] = {}  # for each of their weights, which are one if they are tied
    for name, layer in base.named_modules():
        if layer in layers:
            saved = [len(weight) for key, weight in weights.items() if _in_base(key).endswith(f"{name}.weight")]
            sizes[id(layer.weight)] = max([*saved, sizes.get(id(layer.weight), 0)])
    size = max(sizes.values())
    if size in (0, len(layers[0].weight), len(layers[1].weight)):
        return
    if 0 in sizes.values():
        raise ValueError(f"it has {size:,} tokens, but was saved without all of their embeddings")
    base.resize_token_embeddings(size, mean_resizing=False)
