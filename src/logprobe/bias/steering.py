"""From `bias` and `bias_scale` to what the engine must do. No weight of the model is ever edited."""

import math
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from logprobe.backends.protocol import Backend
from logprobe.backends.torch.backend import TorchBackend, as_torch
from logprobe.backends.torch.generation import Decoding, continue_rows, exact_strategy
from logprobe.backends.torch.head import output_layer
from logprobe.backends.torch.twin import twin
from logprobe.bias.biases import Bias, find_biases, frequency_bias, state_bias, with_scaled
from logprobe.bias.result import HeadBias
from logprobe.errors import LogprobeError, warn
from logprobe.scoring.measures.unigrams import Unigrams, checked_unigrams
from logprobe.scoring.objectives import sees_ahead
from logprobe.scoring.settings import UNSTEERED

_OWN_TEXTS, _OWN_TOKENS = 8, 64


BiasLike = str | HeadBias | Bias | Unigrams | None


class Steered(NamedTuple):
    backend: TorchBackend  # the one to run
    settings: dict[str, Any]


def steer(backend: Backend, bias: BiasLike, scale: float) -> Steered:
    if not (isinstance(scale, Real) and math.isfinite(scale)):
        raise LogprobeError(f"bias_scale must be a finite number, not {scale!r}. 1 is the untouched model.")
    model = as_torch(backend, "bias_scale" if bias is None else "bias")
    if bias is None and scale == 1:
        return Steered(model, UNSTEERED)
    chosen = choose_bias(model, bias)
    if scale == 1:
        return Steered(model, UNSTEERED)
    settings = {"bias": chosen.name, "bias_scale": float(scale), "bias_source": chosen.source}
    if chosen.effect is not None:
        return Steered(replace(model, shift=chosen.shift(float(scale))), settings)
    assert chosen.parameter is not None
    return Steered(replace(model, module=with_scaled(model.module, chosen.parameter, float(scale))), settings)


def usual_bias(backend: Backend, scale: float) -> str | None:
    """For a caller that tells the user which bias is scaled, and so needs no note on it."""
    return None if scale == 1 or find_biases(as_torch(backend, "bias_scale")) else "mean_hidden"


def choose_bias(model: TorchBackend, bias: BiasLike) -> Bias:
    if isinstance(bias, Unigrams):
        return frequency_bias(model, checked_unigrams(bias, model))
    if isinstance(bias, HeadBias):
        bias = bias[bias.table.bias[0]]
    if isinstance(bias, Bias) and bias.parameter is None:
        if bias.weights != model.identity().weights:
            raise LogprobeError(f"That {bias.name} bias is another model's. Run head_bias with this {model.name}.")
        return bias
    if not isinstance(bias, str | Bias | None):
        raise LogprobeError("bias takes a name, or what logprobe.head_bias or logprobe.unigrams returns.")
    own = find_biases(model)
    name = bias.name if isinstance(bias, Bias) else bias or next(iter(own), "mean_hidden")
    if name in own:
        return own[name]
    can_write = not sees_ahead(model)
    if name == "mean_hidden" and can_write and output_layer(model.module) is not None:
        if bias is None:
            warn(f"The head of {model.name} has no bias, so its mean hidden state is scaled: bias=mean_hidden.")
        return model.learned("mean_hidden", _own_mean)
    if name == "frequency":
        raise LogprobeError("The frequency bias needs a corpus. Give --bias-corpus, or bias=logprobe.unigrams(…).")
    offered = [*own, *["mean_hidden"] * can_write]
    raise LogprobeError(f"{model.name} has no bias {name!r}. Use {', '.join(offered) or 'one from head_bias'}.")


def _own_mean(model: TorchBackend) -> Bias:
    """With no corpus, the mean is over text that the model writes itself: then no score depends on the other texts."""
    module = twin(model.module)
    states: list[Tensor] = []
    layer: Any = output_layer(module)
    layer.register_forward_pre_hook(lambda _, args: states.append(args[0][:, -1].float()))
    start = model.vocabulary.start_id
    rows = [np.array([model.vocabulary.anchor_id if start is None else start])] * _OWN_TEXTS
    decoding = Decoding(min(_OWN_TOKENS, (model.context_length or 2 * _OWN_TOKENS) - 1), may_end=False)
    continue_rows(replace(model, module=module), exact_strategy(model), rows, decoding)
    return state_bias(model, torch.cat(states).mean(0), "the model's own text")
