"""Tell a model's kind, and refuse one that gives no probability to a text."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

from logprobe.core.arrays import Ints
from logprobe.core.errors import LogprobeError, first_line
from logprobe.engine.protocol import Kind
from logprobe.engine.torch.architecture import text_config, why_not_causal_when_long
from logprobe.engine.torch.digests import make_of
from logprobe.engine.torch.forward import device_and_dtype, exact_inference, forward, rounding_noise
from logprobe.engine.torch.long_rows import leak_trial_cuts, leak_trial_lengths, n_weights
from logprobe.engine.torch.mlp import MLPConfig
from logprobe.engine.torch.precision import HALF, upcast_copy
from logprobe.engine.torch.twin import shared_copy
from logprobe.inputs.tokens.vocabulary import Vocabulary

USE_ANOTHER = "Use a causal model such as openai-community/gpt2, or a masked one such as google-bert/bert-base-cased."
TRIAL_LENGTH = 8
_LONG_BUDGET = 2**35  # weights × positions, for each of the long trial's three rows
_ONE_LOGIT = 64  # times the mean that rounding may move logits, for a single one
_HALF_LEEWAY = 8  # in half precision, rounding sends some tokens of a long row to other experts
_STOCK_ATTENTION = re.compile(r"eager|sdpa|flex_attention|flash_attention_\d")
_OTHER_TASK = re.compile(r"For\w*(Classification|QuestionAnswering|MultipleChoice|NextSentencePrediction)")


def declared_kind(name: str, config: Any, classes: list[str]) -> Kind | None:
    """The kind by the config's account, or None for an architecture that transformers doesn't list."""
    if classes and all(_OTHER_TASK.search(class_name) for class_name in classes):
        raise LogprobeError(f"{name} is a {classes[0]}: it has no language-model head. {USE_ANOTHER}")
    model_type = getattr(config, "model_type", None)
    if getattr(config, "is_encoder_decoder", False):
        if model_type not in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
            raise LogprobeError(f"{name} is an encoder-decoder whose source is no text. {USE_ANOTHER}")
        if classes and all(class_name.endswith("EncoderModel") for class_name in classes):
            raise LogprobeError(f"{name} is a {classes[0]}: it has no language-model head. {USE_ANOTHER}")
        return "encoder-decoder"
    decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    if model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not decoder:
        return "masked"
    if model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or model_type == MLPConfig.model_type:
        return "causal"
    if model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return "causal"
    return None


def observe(
    name: str, module: nn.Module, vocabulary: Vocabulary, declared: Kind | None, context: int | None
) -> tuple[Kind, int]:
    """The kind, by whether changing later tokens moves earlier predictions, and the number of logits."""
    device, dtype = device_and_dtype(module)
    length = min(TRIAL_LENGTH, context or TRIAL_LENGTH)
    ids = torch.from_numpy(vocabulary.arbitrary_ids(3, length)).to(device)
    kept = length // 2
    ids[1, :kept] = ids[0, :kept]
    ids[2, :-1] = ids[0, :-1]
    try:
        with exact_inference(device):
            logits = forward(shared_copy(module), ids)
            again = forward(shared_copy(module), ids) if _may_drop_out(module) else logits
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise LogprobeError(
            f"{name} failed on a trial input ({first_line(error)}). "
            "Check that it takes token ids of shape [batch, time], and that the tokenizer is its own. "
            f"If it takes fewer than {length} tokens at once, give its context_length."
        ) from error
    if logits is None or logits.ndim != 3 or logits.shape[:2] != ids.shape or logits.shape[2] <= ids.max():
        raise LogprobeError(
            f"{name} has no language-model head: it returns no logits of shape [batch, time, vocabulary]. "
            "If it predicts a text's tokens, load it with AutoModelForCausalLM or AutoModelForMaskedLM."
        )
    if logits.isnan().any():
        raise LogprobeError(f"{name} returns NaN. Use float32, and if that doesn't help, check its weights.")

    if again is not None and (again - logits).abs().nanmean().item() > rounding_noise(logits, dtype):
        raise LogprobeError(f"{name} gives other predictions each time, as with dropout. Call its eval() first.")

    tried = module
    if dtype in HALF:
        with suppress(Exception), exact_inference(device):  # if it runs in half precision alone, that must do
            logits = forward(upcast_copy(module), ids)
            tried = upcast_copy(module)
            dtype = torch.float32
    assert logits is not None
    logits = _bounded(logits)
    moved = torch.cat([logits[1, :kept] - logits[0, :kept], logits[2, :-1] - logits[0, :-1]])
    leaks = _exceeds(moved, rounding_noise(logits, dtype))
    if declared == "masked" or (leaks and declared is None and vocabulary.mask_id is not None):
        if vocabulary.mask_id is None:
            raise LogprobeError(f"{name} is a masked model, but the tokenizer has no mask token. Pass its own.")
        return "masked", logits.shape[2]
    if leaks:
        raise LogprobeError(
            f"{name} should be causal, but its predictions change when later tokens do, so its scores would be "
            "too good. logprobe audit finds the layer. If it is a masked model, load it with AutoModelForMaskedLM."
        )
    if reason := why_not_causal_when_long(module):
        raise LogprobeError(f"In a long text, later tokens change the predictions of {name}: {reason}.")
    if not _is_stock(module) and (n_tokens := _leaking_length(tried, vocabulary, context, logits.shape[2], dtype)):
        raise LogprobeError(
            f"{name} sees the future: in a row of {n_tokens:,} tokens its predictions change when later ones do, so "
            "its scores would be too good. logprobe audit finds the layer that leaks."
        )
    return "causal", logits.shape[2]


def _is_stock(module: nn.Module) -> bool:
    """Whether it is a model of transformers' own, with nothing patched. Its config then tells what long rows do."""
    attention = getattr(text_config(module), "_attn_implementation", None)
    return bool(_STOCK_ATTENTION.fullmatch(str(attention))) and make_of(module) is not None


def _leaking_length(
    module: nn.Module, vocabulary: Vocabulary, context: int | None, width: int, dtype: torch.dtype
) -> int | None:
    """Try the longest row that the model takes and the budget allows, and return its length if it shows a leak."""
    device = device_and_dtype(module)[0]
    pool = np.unique(vocabulary.arbitrary_ids(1, 2000))

    def run(places: Ints) -> Tensor:
        with exact_inference(device):
            logits = forward(shared_copy(module), torch.from_numpy(pool[places % len(pool)])[None].to(device))
        assert logits is not None
        return _bounded(logits[0])

    for length in leak_trial_lengths(context, _LONG_BUDGET // n_weights(module), width, device):
        if length <= TRIAL_LENGTH:
            break
        places = np.random.default_rng(0).integers(len(pool), size=length)
        with suppress(Exception):  # it takes fewer tokens than that, which scoring explains if it comes to matter
            base = run(places)
            noise = rounding_noise(base, dtype) * (_HALF_LEEWAY if dtype in HALF else 1)
            for cut in leak_trial_cuts(length)[:2]:
                changed = places + (np.arange(length) >= cut) * (len(pool) // 2)
                if _exceeds(run(changed)[:cut] - base[:cut], noise):
                    return length
            break
    return None


def _bounded(logits: Tensor) -> Tensor:
    return logits.float().clamp(-1e4, 1e4)


def _exceeds(moved: Tensor, noise: float) -> bool:
    """Whether logits of [position, vocabulary] moved by more than rounding. A copy of the next token moves just two."""
    moved = moved.abs()
    return moved.mean(-1).max().item() > noise or moved.max().item() > _ONE_LOGIT * noise


def _may_drop_out(module: nn.Module) -> bool:
    """A twin is in evaluation mode, but a patched forward pass may call the original."""
    return any(layer.training and "forward" in vars(layer) for layer in module.modules())
