"""New models with random weights. The transformers are stock ones, so that any program opens them."""

import math
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from logprobe.engine.torch.mlp import MLPConfig
from logprobe.engine.torch.pretrained import no_progress_bars
from logprobe.lab.training.settings import PRESETS, Settings

_TINY_PARAMETERS = 850_000
_FINAL_NORMS = {"stablelm": "model.norm", "modernbert": "head.norm", MLPConfig.model_type: "mlp.norm"}


def new_module(settings: Settings, tokenizer: Any) -> nn.Module:
    assert settings.width is not None
    assert settings.heads is not None
    assert settings.layers is not None
    # A gated layer has three matrices, so this gives it about the weights of the usual two at four times the width.
    unit = math.lcm(8, settings.heads) if settings.kind == "mlp" else 8
    feed_forward = settings.feed_forward or unit * max(1, round(2.625 * settings.width / unit))
    module = _build(settings, tokenizer, feed_forward)
    if _is_plain_tiny(settings) and (excess := module.num_parameters() - _TINY_PARAMETERS) > 0:
        # A large alphabet takes its room from the feed-forward layers.
        narrower = feed_forward - unit * math.ceil(excess / (3 * settings.width * settings.layers * unit))
        module = _build(settings, tokenizer, narrower)
    return module


@torch.no_grad()
def bias_effect(module: Any) -> Tensor | None:
    """What the biases of the final norm and the output layer add to each logit, in the architectures made here."""
    if (name := _FINAL_NORMS.get(module.config.model_type)) is None:
        return None
    bias = module.get_submodule(name).bias
    output = module.get_output_embeddings()
    return output.bias if bias is None else output(bias)


def _is_plain_tiny(settings: Settings) -> bool:
    tiny = PRESETS["tiny"]
    return (
        (settings.kind, settings.size, settings.tokenizer, settings.feed_forward) == ("causal", "tiny", "char", None)
        and (settings.width, settings.layers) == (tiny.width, tiny.layers)
        and (settings.vocab_size or 0) <= tiny.vocab_size
    )


def _build(settings: Settings, tokenizer: Any, feed_forward: int) -> Any:
    frame = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id")}
    # The embedding of the padding token is held at zero, which a start token must not be.
    pad_id = None if tokenizer.pad_token_id in frame.values() else tokenizer.pad_token_id
    shape = frame | {
        "pad_token_id": pad_id,
        "vocab_size": len(tokenizer),
        "hidden_size": settings.width,
        "intermediate_size": feed_forward,
        "num_hidden_layers": settings.layers,
        "max_position_embeddings": settings.context_length,
    }
    if settings.kind == "mlp":
        return _made(MLPConfig(num_groups=settings.heads, **shape))
    shape |= {"num_attention_heads": settings.heads, "tie_word_embeddings": True}
    if settings.kind == "masked":
        shape |= {name: getattr(tokenizer, name) for name in ("cls_token_id", "sep_token_id")}
        return _made(transformers.ModernBertConfig(**shape, **_masked_design(shape)), masked=True)
    shape |= {"num_key_value_heads": settings.heads}
    if settings.head_bias:  # Llama's design, with LayerNorm in place of RMSNorm
        return _made(transformers.StableLmConfig(partial_rotary_factor=1.0, **shape))
    return _made(transformers.LlamaConfig(**shape))


def _made(config: Any, masked: bool = False) -> Any:
    """In float32, whatever torch's default is."""
    auto = transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM
    with no_progress_bars():
        return auto.from_config(config, dtype=torch.float32)


def _masked_design(shape: dict[str, Any]) -> dict[str, Any]:
    """ModernBERT's defaults suit 8,192 positions and a width of 768. Scaled down, a small model learns much sooner."""
    context = shape["max_position_embeddings"]
    return {
        "local_attention": max(16, context // 4),
        "local_rope_theta": 2.0 * context,
        "global_rope_theta": 2.0 * context,
        "initializer_range": (2 * shape["hidden_size"]) ** -0.5,
        "attention_bias": True,  # lets a head attend by distance alone
        "norm_bias": True,
    }
