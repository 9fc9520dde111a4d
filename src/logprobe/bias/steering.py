"""From `bias` and `bias_scale` to what the engine must do. No weight of the model is ever edited."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Protocol, runtime_checkable
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from logprobe.backends.model import Model
from logprobe.backends.torch.generation import Decoding, continue_rows, exact_strategy
from logprobe.backends.torch.head import Shift, output_layer
from logprobe.backends.torch.twin import twin
from logprobe.bias.biases import Bias, find_biases, frequency_bias, state_bias, with_scaled
from logprobe.errors import LogprobeError, warn
from logprobe.scoring.measures.unigrams import Unigrams, checked_unigrams
from logprobe.scoring.options import start_token

_OWN_TEXTS, _OWN_TOKENS = 8, 64


@runtime_checkable
class Measured(Protocol):
    """What `logprobe.head_bias` returns."""

    @property
    def _biases(self) -> dict[str, Bias]: ...


BiasLike = str | Measured | Bias | Unigrams | None


@dataclass(frozen=True)
class Steering:
    model: Model  # the one to run
    shift: Shift | None
    settings: dict[str, Any]


def steer(model: Model, bias: BiasLike, scale: float) -> Steering:
    if not (isinstance(scale, Real) and math.isfinite(scale)):
        raise LogprobeError(f"bias_scale must be a finite number, not {scale!r}. 1 is the untouched model.")
    chosen = None if bias is None and scale == 1 else choose_bias(model, bias)
    if chosen is None or scale == 1:
        return Steering(model, None, {"bias": None, "bias_scale": 1.0, "bias_source": None})
    settings = {"bias": chosen.name, "bias_scale": float(scale), "bias_source": chosen.source}
    if chosen.effect is not None:
        return Steering(model, chosen.shift(float(scale)), settings)
    assert chosen.parameter is not None
    return Steering(replace(model, module=with_scaled(model.module, chosen.parameter, float(scale))), None, settings)


def choose_bias(model: Model, bias: BiasLike) -> Bias:
    if isinstance(bias, Unigrams):
        return frequency_bias(model, checked_unigrams(bias, model))
    if isinstance(bias, Measured):
        bias = next(iter(bias._biases.values()))
    if isinstance(bias, Bias) and bias.parameter is None:
        if bias.weights != model._fingerprint():
            raise LogprobeError(f"That {bias.name} bias is another model's. Run head_bias with this {model.name}.")
        return bias
    if not isinstance(bias, str | Bias | None):
        raise LogprobeError("bias takes a name, or what logprobe.head_bias or logprobe.unigrams returns.")
    own = find_biases(model)
    name = bias.name if isinstance(bias, Bias) else bias or next(iter(own), "mean_hidden")
    if name in own:
        return own[name]
    if name == "mean_hidden" and model.kind == "causal" and output_layer(model.module) is not None:
        if bias is None:
            warn(f"The head of {model.name} has no bias, so its mean hidden state is scaled: bias=mean_hidden.")
        return _own_mean(model)
    if name == "frequency":
        raise LogprobeError("The frequency bias needs a corpus. Give --bias-corpus, or bias=logprobe.unigrams(…).")
    offered = [*own, *(["mean_hidden"] if model.kind == "causal" else [])]
    raise LogprobeError(f"{model.name} has no bias {name!r}. Use {', '.join(offered) or 'one from head_bias'}.")


_means: WeakKeyDictionary[Model, Bias] = WeakKeyDictionary()


def _own_mean(model: Model) -> Bias:
    """With no corpus, the mean is over text that the model writes itself: then no score depends on the other texts."""
    if model not in _means or _means[model].weights != model._fingerprint():
        module, states = twin(model.module), list[Tensor]()
        layer: Any = output_layer(module)
        layer.register_forward_pre_hook(lambda _, args: states.append(args[0][:, -1].float()))
        start = start_token(model)
        rows = [np.array([model._vocabulary.anchor_id if start is None else start])] * _OWN_TEXTS
        decoding = Decoding(min(_OWN_TOKENS, (model.context_length or 2 * _OWN_TOKENS) - 1), may_end=False)
        continue_rows(replace(model, module=module), exact_strategy(model), rows, decoding)
        _means[model] = state_bias(model, torch.cat(states).mean(0), "the model's own text")
    return _means[model]
