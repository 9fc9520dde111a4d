"""From `bias` and `bias_scale` to what the engine must do. No weight of the model is ever edited."""

import math
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from logprobe.analyses.bias.biases import Bias, find_biases, frequency_bias, state_bias, with_scaled
from logprobe.analyses.bias.measure import HeadBias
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
    backend: TorchBackend  # the one to run
    settings: dict[str, Any]


def steer(backend: Backend, bias: BiasLike, scale: float) -> Steered:
    if not (isinstance(scale, Real) and math.isfinite(scale)):
        raise LogprobeError(f"bias_scale must be a finite number, not {scale!r}. 1 is the untouched model.")
    backend = as_torch(backend, "bias_scale" if bias is None else "bias")
    if bias is None and scale == 1:
        return Steered(backend, UNSTEERED)
    chosen = choose_bias(backend, bias)
    if scale == 1:
        return Steered(backend, UNSTEERED)
    settings = {"bias": chosen.name, "bias_scale": float(scale), "bias_source": chosen.source}
    if chosen.effect is not None:
        return Steered(replace(backend, shift=chosen.shift(float(scale))), settings)
    assert chosen.parameter is not None
    scaled = with_scaled(backend.module, chosen.parameter, float(scale))
    return Steered(replace(backend, module=scaled), settings)


def usual_bias(backend: Backend, scale: float) -> str | None:
    """For a caller that tells the user which bias is scaled, and so needs no note on it."""
    if scale == 1 or find_biases(as_torch(backend, "bias_scale")):
        return None
    return "mean_hidden"


def choose_bias(backend: TorchBackend, bias: BiasLike) -> Bias:
    if isinstance(bias, Unigrams):
        return frequency_bias(backend, checked_unigrams(bias, backend))
    if isinstance(bias, HeadBias):
        bias = bias[bias.table.bias[0]]
    if isinstance(bias, Bias) and bias.parameter is None:
        if bias.weights != backend.identity().weights:
            raise LogprobeError(f"That {bias.name} bias is another model's. Run head_bias with this {backend.name}.")
        return bias
    if not isinstance(bias, str | Bias | None):
        raise LogprobeError("bias takes a name, or what logprobe.head_bias or logprobe.unigrams returns.")
    own = find_biases(backend)
    if isinstance(bias, Bias):
        bias = bias.name
    name = bias or next(iter(own), "mean_hidden")
    if name in own:
        return own[name]
    can_write = not sees_ahead(backend)
    if name == "mean_hidden" and can_write and output_layer(backend.module) is not None:
        if bias is None:
            warn(f"The head of {backend.name} has no bias, so its mean hidden state is scaled: bias=mean_hidden.")
        return backend.cached_fact("mean_hidden", _own_mean)
    if name == "frequency":
        raise LogprobeError("The frequency bias needs a corpus. Give bias_corpus, or in Python the unigrams of one.")
    offered = list(own)
    if can_write:
        offered.append("mean_hidden")
    raise LogprobeError(f"{backend.name} has no bias {name!r}. Use {', '.join(offered) or 'one from head_bias'}.")


def _own_mean(backend: TorchBackend) -> Bias:
    """With no corpus, the mean is over text that the model writes itself: then no score depends on the other texts."""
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
