"""Read what a model's config and structure say about it, before anything is run."""

import re
from typing import Any

from torch import nn

from logprobe.engine.torch.modules import forward_arguments, n_virtual_tokens

GIVEN = "argument"  # the source of a context length that the user gave
TRIAL_LENGTH = 8  # every model has run on a row of this length when it was loaded

_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "n_positions", "context_length", "max_target_positions")
_CONTEXT_KEYS_OF_OTHERS = ("block_size", "sequence_len")  # nanoGPT's and nanochat's. In transformers they mean less.
_LOCAL_ATTENTION_KEY = re.compile(r"(window|window_size|attention_chunk_size|local_attention|index_topk|floor_scale)$")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


def text_config(module: nn.Module) -> Any:
    config: Any = getattr(module, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def first_position(module: nn.Module) -> int:
    """Return the position id of a text's first token. The RoBERTa family counts on from its padding id."""
    for name, child in module.named_modules():
        if name.endswith("position_embeddings") and (padding := getattr(child, "padding_idx", None)) is not None:
            return int(padding) + 1
    return 0


def context_length(module: nn.Module) -> int | None:
    return stated_context(module, None)[0]


def stated_context(module: nn.Module, given: int | None) -> tuple[int | None, str | None]:
    """Return the most tokens that the model takes at once, and who says so. A tokenizer's is often a placeholder."""
    if given is not None:
        return given, GIVEN
    config = text_config(module)
    keys: tuple[str, ...] = _CONTEXT_KEYS
    if not hasattr(config, "model_type"):
        keys += _CONTEXT_KEYS_OF_OTHERS
    for key in keys:
        if isinstance(length := getattr(config, key, None), int) and length > 0:
            return length - first_position(module) - n_virtual_tokens(module), f"config.{key}"
    return None, None


def n_embeddings(module: Any) -> int | None:
    """Return how many ids the model takes in, if it says. That may be more or fewer than it predicts."""
    try:
        return int(module.get_input_embeddings().weight.shape[0])
    except (AttributeError, NotImplementedError):
        return None


def n_weights(*modules: nn.Module) -> int:
    return max(1, sum(weight.numel() for module in modules for weight in module.parameters()))


def attention_span(module: nn.Module) -> int | None:
    """Return the length past which a prefix tree would upset attention.

    Past it, some layer stops attending to everything, or scales attention by a token's place in the row.
    """
    settings = getattr(text_config(module), "__dict__", {})
    spans = {key: v for key, v in settings.items() if _LOCAL_ATTENTION_KEY.search(key) and type(v) is int and v > 0}
    if "floor_scale" in spans:  # Llama 4 counts a token's place from 1
        spans["floor_scale"] -= 1
    return min(spans.values(), default=None)


def selects_keys(module: nn.Module) -> bool:
    """Return whether attention keeps its top few keys. Where two nearly tie, the least rounding moves a score."""
    return bool(getattr(text_config(module), "index_topk", None))


def is_block_sparse(module: nn.Module) -> bool:
    """Return whether it has BigBird's attention, which turns to full attention for good after one short row."""
    return getattr(text_config(module), "attention_type", None) == "block_sparse"


def why_not_causal_when_long(module: nn.Module) -> str | None:
    """Return the reason and the fix, for a model that passes a short trial but sees the future in long rows."""
    if is_block_sparse(module) and text_config(module).model_type == "big_bird":  # Pegasus has it in its encoder alone
        return "its block-sparse attention has no causal mask. Load it with attention_type='original_full'"
    if "lsh" in (getattr(text_config(module), "attn_layers", None) or ()):
        return "its LSH attention sorts all the tokens of a row into buckets. Use a model without such layers"
    return None


def max_padded_length(module: nn.Module) -> int | None:
    """Return the length past which padding changes every score, as when rotary frequencies follow a batch's length."""
    config = text_config(module)
    rope = getattr(config, "rope_parameters", None) or {}
    lengths = []
    if getattr(getattr(module, "active_peft_config", None), "alora_invocation_tokens", None):
        return 0  # such an adapter looks through the whole row for the place where it begins to act
    for settings in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        kind = settings.get("rope_type") or ""
        if kind == "longrope":
            lengths.append(settings.get("original_max_position_embeddings") or 0)
        elif "dynamic" in kind:
            lengths.append(config.max_position_embeddings)
    return min(lengths) - n_virtual_tokens(module) if lengths else None


def mixes_by_attention_alone(module: nn.Module) -> bool:
    """Return whether a mask and position ids decide all that a token sees: no recurrence, convolution or ALiBi."""
    config = text_config(module)
    return (
        {"attention_mask", "position_ids"} <= forward_arguments(module)
        and not n_virtual_tokens(module)
        and not getattr(module, "_is_stateful", False)
        and not getattr(config, "alibi", False)
        and set(getattr(config, "layer_types", None) or ()) <= _ATTENTION_LAYERS
        and not any(isinstance(child, nn.Conv1d | nn.RNNBase) for child in module.modules())
    )
