"""Steering turns `bias` and `bias_scale` into a back end to run. No weight of the model is ever edited."""

import math
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from logprobe.analyses.bias.biases import Bias, find_biases, frequency_bias, scale_parameter, state_bias
from logprobe.analyses.bias.measure import HeadBias
from logprobe.analyses.options import conflict
from logprobe.core.errors import LogprobeError, warn
from logprobe.engine.protocol import Backend
from logprobe.engine.torch.backend import TorchBackend, as_torch
from logprobe.engine.torch.generation import Decoding, exact_strategy, generate_rows
from logprobe.engine.torch.head import output_layer
from logprobe.engine.torch.modules import shared_copy
from logprobe.scoring.measures.frequency import Unigrams, checked_unigrams
from logprobe.scoring.objectives import checked_frame, sees_ahead
from logprobe.scoring.steps import UNSTEERED

_OWN_TEXTS, _OWN_TOKENS = 8, 64
BiasLike = str | HeadBias | Bias | Unigrams | None


class Steered(NamedTuple):
    """The back end to run, and what the settings record of its bias."""

    backend: TorchBackend
    settings: dict[str, Any]


def steer(backend: Backend, bias: BiasLike, scale: float) -> Steered:
    """Return the back end with one bias of its head scaled."""
    if not (isinstance(scale, Real) and math.isfinite(scale)):
        wording = f"bias_scale must be a finite number, not {scale!r}. 1 is the untouched model."
        raise LogprobeError(wording, kind="bad value", option="bias_scale")
    backend = as_torch(backend, "bias_scale" if bias is None else "bias")
    chosen = None if bias is None and scale == 1 else resolve_bias(backend, bias)
    if chosen is None or scale == 1:
        return Steered(backend, UNSTEERED)
    settings = {"bias": chosen.name, "bias_scale": float(scale), "bias_source": chosen.source}
    if chosen.effect is not None:
        return Steered(replace(backend, shift=chosen.shift(float(scale))), settings)
    scaled = scale_parameter(backend.module, str(chosen.parameter), float(scale))
    return Steered(replace(backend, module=scaled), settings)


def usual_bias(backend: Backend, scale: float) -> str | None:
    """Return a `bias=` that means the default and gives no note, for a caller that names the bias itself."""
    return None if scale == 1 or find_biases(as_torch(backend, "bias_scale")) else "mean_hidden"


def resolve_bias(backend: TorchBackend, bias: BiasLike) -> Bias:
    """Return the bias of this model that the argument `bias=` stands for."""
    if isinstance(bias, Unigrams):
        return frequency_bias(backend, checked_unigrams(bias, backend))
    if isinstance(bias, HeadBias):
        bias = bias[bias.table.bias[0]]
    if isinstance(bias, Bias) and bias.parameter is None and bias.effect is not None:  # it came from a corpus
        if bias.weights != backend.identity().weights:
            wording = "That {bias} bias is another model's. Run head_bias with this {model}."
            raise LogprobeError(wording, kind="another model", option="bias", bias=bias.name, model=backend.name)
        return replace(bias, effect=bias.effect.to(backend.device))
    if not isinstance(bias, str | Bias | None):
        wording = "bias takes a name, or what logprobe.head_bias or logprobe.unigrams returns."
        raise LogprobeError(wording, kind="bad value", option="bias")
    own = find_biases(backend)
    name = bias.name if isinstance(bias, Bias) else bias or next(iter(own), "mean_hidden")
    if name in own:
        return own[name]
    if name == "mean_hidden" and not sees_ahead(backend) and output_layer(backend.module) is not None:
        if bias is None:
            wording = "The head of {model} has no bias, so its mean hidden state is scaled: bias=mean_hidden."
            warn(wording, kind="head without a bias", option="bias", model=backend.name)
        return backend.cached_fact("mean_hidden", _mean_of_own_text)
    if name == "frequency":
        wording = "The frequency bias needs a corpus. Give bias_corpus, or in Python the unigrams of one."
        raise conflict(wording, "bias_corpus")
    offered = ", ".join(own if sees_ahead(backend) else [*own, "mean_hidden"]) or "one from head_bias"
    wording = "{model} has no bias {name!r}. Use {offered}."
    raise LogprobeError(wording, kind="no such bias", option="bias", model=backend.name, name=name, offered=offered)


def _mean_of_own_text(backend: TorchBackend) -> Bias:
    """Return the mean hidden state over text that the model writes itself, so that no score depends on other texts."""
    module = shared_copy(backend.module)
    states: list[Tensor] = []
    layer: Any = output_layer(module)
    layer.register_forward_pre_hook(lambda _, args: states.append(args[0][:, -1].float()))
    start = checked_frame(backend, backend.vocabulary.start_ids) or (backend.vocabulary.anchor_id,)
    rows = [np.array(start)] * _OWN_TEXTS
    room = (backend.context_length or 2 * _OWN_TOKENS) - len(start)
    decoding = Decoding(min(_OWN_TOKENS, room), may_end=False)
    generate_rows(replace(backend, module=module), exact_strategy(backend), rows, decoding)
    return state_bias(backend, torch.cat(states).mean(0), "the model's own text")
