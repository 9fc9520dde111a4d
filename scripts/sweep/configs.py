"""Cut a model type's default config down to a tiny one that keeps its peculiarities."""

from typing import Any

import tiny
from overrides import OVERRIDES
from sizes import FILLED, HEAD, HEADS, LAYER_COUNTS, LAYERS, SIZES, SPAN
from transformers import CONFIG_MAPPING, PreTrainedConfig

Settings = dict[str, Any]

_SPECIAL_IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_UNUSED_ID = tiny.VOCABULARY - 1  # for images and the like: the tokenizers never give it


def tiny_config(model_type: str) -> PreTrainedConfig:
    config_class = CONFIG_MAPPING[model_type]
    settings = _shrunk(config_class().to_dict())
    return config_class.from_dict(settings)


def _shrunk(default: Settings) -> Settings:
    settings = {key: _shrunk_value(key, value) for key, value in default.items()}
    settings |= _fewer_layers(default)
    if default.get("num_key_value_heads") == default.get("num_attention_heads", 0):
        settings["num_key_value_heads"] = HEADS  # some can't group their heads
    if default.get("qk_rope_head_dim") and default.get("head_dim") == default["qk_rope_head_dim"]:
        settings["head_dim"] = settings["qk_rope_head_dim"]  # latent attention rotates only that part of a head
    if default.get("use_sliding_window") is False:
        settings |= {"use_sliding_window": True, "sliding_window": SPAN, "max_window_layers": 1}
        settings.pop("layer_types", None)
    if settings.get("rope_parameters"):
        _fit_rotary_sections(settings["rope_parameters"], default.get("model_type", ""))
    return _merged(settings, OVERRIDES.get(default.get("model_type", ""), {}))


def _shrunk_value(key: Any, value: Any) -> Any:
    if isinstance(value, dict):
        return _shrunk(value)
    if key in _SPECIAL_IDS:
        return _SPECIAL_IDS[key]
    if value is None:
        return FILLED.get(key)
    if key == "vocab_size":
        return tiny.VOCABULARY
    if type(value) is not int:
        return value
    if str(key).endswith(("_id", "_token_index")) and value >= tiny.VOCABULARY:
        return _UNUSED_ID
    return min(value, SIZES.get(key, value))


def _fewer_layers(default: Settings) -> Settings:
    """The layer count, and the lists that have an entry a layer."""
    counts = [key for key in LAYER_COUNTS if type(default.get(key)) is int]
    if not counts:
        return {}
    n_layers = default[counts[0]]
    lists = {key: value for key, value in default.items() if isinstance(value, list) and len(value) == n_layers}
    kinds = [value for key, value in lists.items() if "type" in key or key == "no_rope_layers"]
    kept = _varied_layers(kinds, n_layers)
    changes: Settings = dict.fromkeys(counts, len(kept))
    if default.get("per_layer_config"):
        by_layer = {int(layer): own for layer, own in default["per_layer_config"].items()}
        changes["per_layer_config"] = {new: _shrunk(by_layer[old]) for new, old in enumerate(kept) if old in by_layer}
    return changes | {key: [value[i] for i in kept] for key, value in lists.items()}


def _varied_layers(kinds: list[list[Any]], n_layers: int) -> list[int]:
    """The last layer, which logprobe may narrow, the first of each other kind, and others to make up the number."""
    kept = {each.index(kind) for each in kinds for kind in each if kind != each[-1]}
    kept.add(n_layers - 1)
    others = [i for i in range(n_layers) if i not in kept]
    n_missing = max(0, LAYERS - len(kept))
    return sorted([*kept, *others[:n_missing]])


def _fit_rotary_sections(rope: Settings, model_type: str) -> None:
    """Multimodal rotary embeddings share a head's frequencies among time, height and width."""
    known = CONFIG_MAPPING[model_type].ignore_keys_at_rope_validation if model_type in CONFIG_MAPPING else ()
    if "mrope_section" not in {*rope, *(known or ())}:
        return
    n_frequencies = int(HEAD * rope.get("partial_rotary_factor", 1)) // 2
    share = (n_frequencies + 1) // 3
    rope["mrope_section"] = [share, share, n_frequencies - 2 * share]


def _merged(settings: Settings, changes: Settings) -> Settings:
    merged = dict(settings)
    for key, value in changes.items():
        if value is ...:
            merged.pop(key, None)  # so that the config derives it
        elif isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = _merged(merged[key], value)
        else:
            merged[key] = value
    return merged
