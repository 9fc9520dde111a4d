"""The model types that transformers lists, and a tiny random model of each."""

from contextlib import suppress
from dataclasses import dataclass

import oracle
import tiny_media
import torch
import transformers
from configs import tiny_config
from sizes import CONTEXT, CONTEXT_KEYS
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

GROUPS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "vision-language": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "with media": tiny_media.FAMILIES,
}
_AUTO_CLASSES = {
    "causal": transformers.AutoModelForCausalLM,
    "masked": transformers.AutoModelForMaskedLM,
    "vision-language": transformers.AutoModelForImageTextToText,
}
_MOST_PARAMETERS = 100_000_000
_NOISE = 0.08  # enough that every weight matters, and too little to make rounding errors grow


@dataclass(frozen=True)
class Case:
    group: str
    model_type: str


def all_cases() -> list[Case]:
    cases = [Case(group, model_type) for group, names in GROUPS.items() for model_type in names]
    return [case for case in cases if case.group != "vision-language" or _is_decoder_only(case.model_type)]


def _is_decoder_only(model_type: str) -> bool:
    try:
        return not transformers.AutoConfig.for_model(model_type).is_encoder_decoder
    except Exception:  # then building it fails too, and gives the reason
        return True


def config_of(case: Case) -> PreTrainedConfig:
    config = tiny_config(case.model_type)
    if case.group == "causal" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    if case.group == "causal" and hasattr(config, "causal"):
        config.causal = True
    return config


def build(case: Case) -> PreTrainedModel:
    """In float32, with weights that bfloat16 holds exactly, so that both precisions compute one function."""
    with torch.device("meta"):
        n_parameters = _fresh(case, torch.float32).num_parameters()
    if n_parameters > _MOST_PARAMETERS:
        raise MemoryError(f"it still has {n_parameters:,} parameters")
    module = _fresh(case, torch.float32)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if parameter.is_floating_point():
                disturbed = parameter + _noise(name, parameter.shape)
                parameter.copy_(disturbed.bfloat16())
    return module


def _noise(name: str, shape: torch.Size) -> torch.Tensor:
    """Experts share theirs. The wrong one still shows in float32, but rounding a near tie can't swamp bfloat16."""
    if "experts" in name and len(shape) == 3:
        shape = shape[1:]
    return _NOISE * torch.randn(shape)


def in_bfloat16(case: Case, module: PreTrainedModel) -> PreTrainedModel:
    """Built anew, because `module.to` would also round buffers that a loaded checkpoint keeps in float32."""
    halved = _fresh(case, torch.bfloat16)
    halved.load_state_dict(module.state_dict())
    return halved


def has_context_length(module: PreTrainedModel) -> bool:
    config = module.config.get_text_config()
    return any(getattr(config, key, None) == CONTEXT for key in CONTEXT_KEYS)


def window_of(module: PreTrainedModel) -> int:
    """The context length, less the positions that the RoBERTa family sets aside. Trying finds those."""
    for length in range(CONTEXT, CONTEXT - 4, -1):
        with suppress(Exception):
            oracle.logits_of(module, [5] * length)
            return length
    return CONTEXT


def _fresh(case: Case, dtype: torch.dtype) -> PreTrainedModel:
    torch.manual_seed(0)
    return _AUTO_CLASSES[case.group].from_config(config_of(case), dtype=dtype).eval()
