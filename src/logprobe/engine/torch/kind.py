"""Tell a model's kind, and refuse one that has no language-model head or that sees the future."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

from logprobe.core.arrays import Ints
from logprobe.core.errors import LogprobeError, first_line
from logprobe.engine.protocol import Backend, Kind
from logprobe.engine.torch.architecture import TRIAL_LENGTH, n_weights, text_config, why_not_causal_when_long
from logprobe.engine.torch.digests import layers_digest
from logprobe.engine.torch.mlp import MLPConfig
from logprobe.engine.torch.modules import (
    device_and_dtype,
    forward,
    forward_arguments,
    may_fail,
    raise_if_out_of_memory,
    shared_copy,
)
from logprobe.engine.torch.network import ModuleBackend
from logprobe.engine.torch.numerics import HALF, exact_inference, rounding_noise, upcast_copy
from logprobe.io.media import Medium

USE_ANOTHER = "Use a causal model such as openai-community/gpt2, or a masked one such as google-bert/bert-base-cased."

_OTHER_TASK = re.compile(r"For\w*(Classification|QuestionAnswering|MultipleChoice|NextSentencePrediction)")
_STOCK_ATTENTION = re.compile(r"eager|sdpa|flex_attention|flash_attention_\d")
_ONE_LOGIT = 64  # rounding may move a single logit this many times as far as the mean
_HALF_LEEWAY = 8  # in half precision, rounding sends some tokens of a long row to other experts
# The trial on a long row finds leaks that a short one can't show, such as those within whole blocks of 64 tokens.
_LONG_BUDGET = 2**35  # weights × positions, for each of its three rows
_LEAST_POSITIONS = 256  # are tried whatever they cost
_MOST_POSITIONS = 4096  # is the length of scoring's windows in a model without a limit
_GUESSED_LIMIT = 512
_MOST_NUMBERS = 2**26  # in the input or the output of one pass


def declared_kind(name: str, config: Any, classes: list[str]) -> Kind | None:
    """Return the kind by the config's account, or None for an architecture that transformers doesn't list."""
    model_type = getattr(config, "model_type", None)
    has_encoder = getattr(config, "is_encoder_decoder", False)
    if classes and all(_OTHER_TASK.search(each) or (has_encoder and each.endswith("EncoderModel")) for each in classes):
        wording = "{model} is a {model_class}: it has no language-model head. " + USE_ANOTHER
        raise LogprobeError(wording, kind="no head", model=name, model_class=classes[0])
    if has_encoder:
        if model_type not in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES and not source_medium(config):
            wording = "{model} is an encoder-decoder that writes no text for a text, an image or speech. " + USE_ANOTHER
            raise LogprobeError(wording, kind="no text model", model=name)
        return "encoder-decoder"
    decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    if model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not decoder:
        return "masked"
    if model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or model_type == MLPConfig.model_type:
        return "causal"
    takes_images = model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return "causal" if takes_images or is_audio_decoder(config) else None


def source_medium(config: Any) -> Medium | None:
    """Return what the encoder of an encoder-decoder reads, unless that is text."""
    model_type = getattr(config, "model_type", None)
    reads_text = model_type in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    if reads_text or not getattr(config, "is_encoder_decoder", False):
        return None
    if model_type in modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES:
        return "audio"
    return "image" if model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES else None


def takes_media(module: nn.Module) -> bool:
    return bool(forward_arguments(module) & {"pixel_values", "image_pixel_values", "input_features", "input_values"})


def is_audio_decoder(config: Any) -> bool:
    """Return whether it is a causal model with recordings among its tokens. transformers lists those as seq2seq."""
    is_listed = getattr(config, "model_type", None) in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    return is_listed and hasattr(config, "audio_config") and not config.is_encoder_decoder


def observe_kind(backend: ModuleBackend) -> tuple[Kind, int]:
    """Return the kind, by whether changing later tokens moves earlier predictions, and the number of logits."""
    name, module, dtype = backend.name, backend.module, backend.dtype
    declared = declared_kind(name, getattr(module, "config", None), [type(module).__name__])
    length = min(TRIAL_LENGTH, backend.context_length or TRIAL_LENGTH)
    ids = torch.from_numpy(backend.vocabulary.arbitrary_ids(3, length)).to(backend.device)
    kept = length // 2
    ids[1, :kept] = ids[0, :kept]
    ids[2, :-1] = ids[0, :-1]
    logits = _checked_logits(backend, ids)
    if dtype in HALF:
        with may_fail(), exact_inference(backend.device):  # if it runs in half precision alone, that must do
            logits = _bounded(forward(upcast_copy(module), ids, **backend.trial_source(len(ids))))
            module, dtype = upcast_copy(module), torch.float32
    logits = _bounded(logits)
    n_logits = logits.shape[2]
    moved = torch.cat([logits[1, :kept] - logits[0, :kept], logits[2, :-1] - logits[0, :-1]])
    leaks = _exceeds(moved, rounding_noise(logits, dtype))

    has_mask = backend.vocabulary.mask_id is not None
    if declared == "masked" and not has_mask:
        wording = f"{name} is a masked model, but the tokenizer has no mask token. Pass its own."
        raise LogprobeError(wording, kind="wrong tokenizer", option="tokenizer")
    if declared == "masked" or (leaks and declared is None and has_mask):
        return "masked", n_logits
    if declared == "encoder-decoder":
        if not leaks:
            return declared, n_logits
        wording = f"The decoder of {name} sees later tokens, so its scores would be too good. {USE_ANOTHER}"
    elif leaks:
        wording = (
            f"{name} should be causal, but its predictions change when later tokens do, so its scores would be "
            "too good. logprobe audit finds the layer. If it is a masked model, load it with AutoModelForMaskedLM."
        )
    elif reason := why_not_causal_when_long(module):
        wording = f"In a long text, later tokens change the predictions of {name}: {reason}."
    elif not _is_stock(backend.module) and (n_tokens := _leaking_length(backend, module, n_logits, dtype)):
        wording = (
            f"{name} sees the future: in a row of {n_tokens:,} tokens its predictions change when later ones do, so "
            "its scores would be too good. logprobe audit finds the layer that leaks."
        )
    else:
        return "causal", n_logits
    raise LogprobeError(wording, kind="sees the future")


def observe_start(backend: ModuleBackend) -> list[int]:
    """Return the start of a decoder that follows a medium. Its tokenizer's own is a part only if the model writes it.

    TrOCR's published checkpoints were trained without their tokenizer's <s>, and most of their fine-tunes with it.
    """
    assert backend.encoder is not None
    first, *later = backend.encoder.start
    is_forced = getattr(getattr(backend.module, "generation_config", None), "forced_bos_token_id", None) is not None
    if not later or is_forced:
        return [first, *later]
    ids = torch.tensor([[first]], device=backend.device)
    return [first, *later] if _checked_logits(backend, ids)[0, 0].argmax().item() == later[0] else [first]


def _checked_logits(backend: ModuleBackend, ids: Tensor) -> Tensor:
    """Return the model's logits for a trial input. Refuse a model that fails, gives none, or gives others each time."""
    name, module = backend.name, backend.module
    source = backend.trial_source(len(ids))
    # A copy is in evaluation mode, but a patched forward pass may call the original.
    may_drop_out = any(layer.training and "forward" in vars(layer) for layer in module.modules())
    try:
        with exact_inference(backend.device):
            logits = forward(shared_copy(module), ids, **source)
            again = forward(shared_copy(module), ids, **source) if may_drop_out else logits
    except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise_if_out_of_memory(error)
        fix = (
            "Check that it takes token ids of shape [batch, time], and that the tokenizer is its own. "
            f"If it takes fewer than {ids.shape[1]} tokens at once, give its context_length."
        )
        if source:
            fix = "Check that it has a language-model head: load an encoder-decoder with AutoModelForSeq2SeqLM."
        raise LogprobeError(f"{name} failed on a trial input ({first_line(error)}). {fix}", kind="no model") from error
    if logits is None or logits.ndim != 3 or logits.shape[:2] != ids.shape or logits.shape[2] <= ids.max():
        classes = "AutoModelForSeq2SeqLM" if source else "AutoModelForCausalLM or AutoModelForMaskedLM"
        raise LogprobeError(
            f"{name} has no language-model head: it returns no logits of shape [batch, time, vocabulary]. "
            f"If it predicts a text's tokens, load it with {classes}.",
            kind="no head",
        )
    if logits.isnan().any():
        raise LogprobeError(f"{name} returns NaN. Use float32, and if that doesn't help, check its weights.")
    if again is not None and (again - logits).abs().nanmean().item() > rounding_noise(logits, backend.dtype):
        raise LogprobeError(f"{name} gives other predictions each time, as with dropout. Call its eval() first.")
    return logits


def _is_stock(module: nn.Module) -> bool:
    """Return whether it is transformers' own model, with nothing patched. Its config then tells what long rows do."""
    attention = getattr(text_config(module), "_attn_implementation", None)
    return bool(_STOCK_ATTENTION.fullmatch(str(attention))) and layers_digest(module) is not None


def _leaking_length(backend: Backend, module: nn.Module, width: int, dtype: torch.dtype) -> int | None:
    """Try the longest row that the model takes and the budget allows, and return its length if it shows a leak."""
    device, _ = device_and_dtype(module)
    pool = np.unique(backend.vocabulary.arbitrary_ids(1, 2000))

    def run(places: Ints) -> Tensor:
        ids = torch.from_numpy(pool[places % len(pool)])[None].to(device)
        with exact_inference(device):
            return _bounded(forward(shared_copy(module), ids))[0]

    for length in leak_trial_lengths(backend.context_length, _LONG_BUDGET // n_weights(module), width, device):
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


def leak_trial_lengths(limit: int | None, affordable: int, width: int, device: torch.device) -> list[int]:
    """Return the lengths of a long row to try, longest first, until the model takes one.

    `limit` is the model's own, `affordable` is the most positions that there is time for, and `width` is how many
    numbers a position has.
    """
    if limit is None and device.type == "cuda":  # an index past a table of positions would end the process's use of it
        return []
    fitting = max(_LEAST_POSITIONS, min(affordable, _MOST_NUMBERS // width))
    first = min(limit or _GUESSED_LIMIT, fitting, _MOST_POSITIONS, 4 * _MOST_NUMBERS // width)
    powers = [2**power for power in reversed(range(first.bit_length()))]
    return [first, *powers] if first == limit and first not in powers else powers


def leak_trial_cuts(length: int) -> list[int]:
    """Return positions from which to change a row, with the most telling first.

    A leak shows when the cut falls between the position that reads and the one that is read. So the first cuts lie
    inside the first and the last block, whatever a block's size, and the next ones on the borders of blocks.
    """
    borders = [2**power for power in (6, 7, 8, 9, 10, 11, 5)]
    cuts = [11, length - 3, length // 2 + 5, *borders, length - 1]
    return [cut for cut in dict.fromkeys(cuts) if 0 < cut < length]


def _bounded(logits: Tensor | None) -> Tensor:
    assert logits is not None
    return logits.float().clamp(-1e4, 1e4)


def _exceeds(moved: Tensor, noise: float) -> bool:
    """Return whether logits [position, vocabulary] moved by more than rounding. A copied next token moves just two."""
    moved = moved.abs()
    return moved.mean(-1).max().item() > noise or moved.max().item() > _ONE_LOGIT * noise
