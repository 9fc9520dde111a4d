"""The biases of a model's head, found by what its last layers do and not by what they are called."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from logprobe.backends.torch.backend import TorchBackend
from logprobe.backends.torch.forward import evaluating, forward, rounding_noise
from logprobe.backends.torch.head import Shift, output_layer, uncapped
from logprobe.backends.torch.twin import twin
from logprobe.scoring.measures.unigrams import Unigrams, corpus_of

_HEAD_DEPTH = 6  # layers before the output layer that may belong to the head


@dataclass(frozen=True, eq=False, repr=False)
class Bias:
    """Something in a head that favours the same tokens whatever the text."""

    name: str
    parameter: str | None  # its name in the module, if it is a weight
    effect: Tensor | None  # what it adds to each logit, before any cap. None if that depends on the text.
    direction: Tensor | None = None  # what it adds to the output layer's input
    cap: float | None = None
    weights: str | None = None  # the digest of the model that it holds for, if it is not one of its weights
    source: str | None = None  # and then what text it was taken from

    def shift(self, scale: float) -> Shift:
        assert self.effect is not None
        return Shift((scale - 1) * self.effect, self.cap)

    def __repr__(self) -> str:
        return f"Bias({self.name!r})"


def find_biases(model: TorchBackend) -> dict[str, Bias]:
    """Those that the head has of `norm` (the last normalisation's), `dense` (the layer's before it) and `output`."""
    with evaluating(model.device):
        return {bias.name: bias for bias in model.learned("biases", _search)}


def state_bias(model: TorchBackend, mean: Tensor, source: str) -> Bias:
    """The mean input of the output layer, which does a bias's work in a head that has none."""

    def response(state: Tensor) -> Tensor:
        module = twin(model.module)
        layer = output_layer(module)
        assert layer is not None
        layer.register_forward_pre_hook(lambda _, args: state.to(args[0]).expand_as(args[0]))
        return uncapped(_logits(model, module)[0], cap)

    with evaluating(model.device):
        cap = _cap(model)
        return Bias(
            "mean_hidden", None, response(mean) - response(0 * mean), mean, cap, model.identity().weights, source
        )


def frequency_bias(model: TorchBackend, unigrams: Unigrams) -> Bias:
    """Log frequency: removing it is plain logit adjustment. Special tokens, which no corpus holds, stay neutral."""
    logprobs = torch.from_numpy(unigrams.logprobs)[: model.n_logits]
    effect = torch.zeros(model.n_logits)
    effect[: len(logprobs)] = logprobs - logprobs.exp() @ logprobs
    effect[[number for number in model.vocabulary.special_ids if number < len(effect)]] = 0
    with evaluating(model.device):
        return Bias(
            "frequency", None, effect.to(model.device), None, _cap(model), model.identity().weights, corpus_of(unigrams)
        )


def with_scaled(module: nn.Module, parameter: str, scale: float) -> nn.Module:
    """A twin that has its own, scaled, copy of one weight, wherever that is tied."""
    original, copy = module.get_parameter(parameter), twin(module)
    scaled = nn.Parameter(torch.where(original.isfinite(), original * scale, original).detach(), requires_grad=False)
    for child in copy.modules():
        child._parameters.update({name: scaled for name, own in child._parameters.items() if own is original})
    return copy


def _search(model: TorchBackend) -> list[Bias]:
    module, cap, biases = model.module, _cap(model), []
    layers = _last_layers(model)
    norm = next((name for name, width in layers if _normalises(model, name, width)), None)
    width = dict(layers).get(norm or "", 0)

    def at_state(state: Tensor, of: nn.Module = module) -> Tensor:
        found = _logits(model, _overridden(of, norm, lambda output: state.to(output).expand_as(output)))
        return uncapped(found[0], cap)

    if norm is not None and (parameter := _added_weight(model, norm, width)):
        vector = module.get_parameter(parameter).detach().float()
        biases.append(Bias("norm", parameter, at_state(vector) - at_state(0 * vector), vector, cap))
    earlier = [name for name, _ in layers][[name for name, _ in layers].index(norm) + 1 :] if norm else []
    dense = next((name for name in earlier if isinstance(module.get_submodule(name), nn.Linear)), None)
    if dense is not None and module.get_submodule(dense).bias is not None and _carries_everything(model, dense):
        biases.append(Bias("dense", f"{dense}.bias", None))
    if parameter := _output_bias(model):
        zero = torch.zeros(width)
        effect = at_state(zero) - at_state(zero, with_scaled(module, parameter, 0))
        biases.append(Bias("output", parameter, effect, None, cap))
    return [bias if _is_constant(model, bias) else replace(bias, effect=None) for bias in biases]


def _logits(model: TorchBackend, module: nn.Module) -> Tensor:
    """For three arbitrary tokens, [3, vocabulary]. Give it a twin."""
    layer = output_layer(module)
    if type(layer) is nn.Linear and layer.out_features == model.n_logits:
        layer.register_forward_hook(_in_float32, prepend=True)
    logits = forward(module, torch.from_numpy(model.vocabulary.arbitrary_ids(1, 3)).to(model.device))
    assert logits is not None
    return logits[0].float().clamp_min(-1e9)


def _in_float32(layer: nn.Linear, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """Pythia's bias adds about 400 to every logit, and bfloat16 would round that to steps of 2."""
    if torch.finfo(output.dtype).bits >= 32:
        return output
    logits = torch.cat([args[0].float() @ block.float().T for block in layer.weight.split(8192)], -1)
    return logits if layer.bias is None else logits + layer.bias


def _overridden(module: nn.Module, name: str | None, change: Callable[[Tensor], Tensor]) -> nn.Module:
    copy = twin(module)
    if name is not None:
        copy.get_submodule(name).register_forward_hook(lambda layer, args, output: change(output))
    return copy


def _output_name(model: TorchBackend) -> str | None:
    layer = output_layer(model.module)
    return next((name for name, child in model.module.named_modules() if child is layer), None)


def _cap(model: TorchBackend) -> float | None:
    """The bound that a soft cap puts on the logits: a huge output and a larger one then come out alike."""
    huge, larger = (
        _logits(model, _overridden(model.module, _output_name(model), partial(torch.full_like, fill_value=size)))
        for size in (3e4, 6e4)
    )
    top = huge.max().item()
    return top if larger.max().item() == top and huge.median().item() == top else None


def _last_layers(model: TorchBackend) -> list[tuple[str, int]]:
    """The names and output widths of the last layers to run before the output layer, latest first."""
    module, calls = twin(model.module), []

    def note(name: str, layer: nn.Module, args: object, output: object) -> None:
        is_head = layer is output_layer(module) and isinstance(output, Tensor) and output.shape[-1] == model.n_logits
        if isinstance(output, Tensor) and output.ndim > 1 and not is_head:
            calls.append((name, output.shape[-1]))

    for name, layer in module.named_modules():
        if not any(True for _ in layer.children()):
            layer.register_forward_hook(partial(note, name))
    _logits(model, module)
    return calls[::-1][:_HEAD_DEPTH]


def _normalises(model: TorchBackend, name: str, width: int) -> bool:
    """Whether the layer's output ignores the size of its input, but not its direction."""
    layer = twin(model.module.get_submodule(name))
    state = torch.randn(1, 2, width, generator=torch.Generator().manual_seed(0)).to(model.device, model.dtype)
    try:
        plain, tripled, opposite = (layer(factor * state).float() for factor in (1, 3, -1))
    except Exception:  # a layer that takes something else is not the one that we are looking for
        return False
    return bool((tripled - plain).norm() < 0.02 * (opposite - plain).norm())


def _added_weight(model: TorchBackend, name: str, width: int) -> str | None:
    """The weight of a normalisation that shows in its output even for an input of zeros."""
    layer, zeros = model.module.get_submodule(name), torch.zeros(1, 1, width, device=model.device, dtype=model.dtype)
    for own, weight in layer.named_parameters():
        raised = twin(layer)
        raised._parameters[own] = nn.Parameter(weight.detach() + 1, requires_grad=False)
        if (raised(zeros) - twin(layer)(zeros)).abs().mean() > 0.5:
            return f"{name}.{own}"
    return None


def _carries_everything(model: TorchBackend, name: str) -> bool:
    """Whether the logits depend on the text through this layer alone. One in a block has a residual beside it."""
    logits = _logits(model, _overridden(model.module, name, torch.ones_like))
    return bool((logits - logits[0]).abs().mean() <= rounding_noise(logits, model.dtype))


def _output_bias(model: TorchBackend) -> str | None:
    """A weight with an entry for each token, in the output layer or beside it."""
    if (name := _output_name(model)) is None:
        return None
    for owner in (name, name.rpartition(".")[0]):
        for own, weight in model.module.get_submodule(owner).named_parameters(recurse=False):
            if weight.shape == (model.n_logits,):
                return f"{owner}.{own}".lstrip(".")
    return None


def _is_constant(model: TorchBackend, bias: Bias) -> bool:
    """Whether taking its effect off the logits gives what the model gives without the weight."""
    if bias.effect is None or bias.parameter is None:
        return False
    plain, without = _logits(model, twin(model.module)), _logits(model, with_scaled(model.module, bias.parameter, 0))
    return bool((bias.shift(0)(plain) - without).abs().mean() <= 2 * rounding_noise(plain, model.dtype))
