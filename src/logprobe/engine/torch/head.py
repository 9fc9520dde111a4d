"""The output layer, and logits that are computed a block of the vocabulary at a time."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from logprobe.engine.torch.products import Products, key_of


def output_layer(module: nn.Module) -> nn.Module | None:
    """The layer that maps hidden states to the vocabulary, if the model names one."""
    find: Any = getattr(module, "get_output_embeddings", None)
    layer = find() if find else None
    return layer if isinstance(layer, nn.Module) else None


@dataclass(frozen=True)
class LogitShift:
    """Adds `offset` to each row of logits, before the head's soft cap if it has one."""

    offset: Tensor  # [vocabulary], in float32
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        offset = self.offset.to(logits.device)
        if self.cap is None:
            return logits + offset
        shifted = self.cap * torch.tanh((undo_soft_cap(logits, self.cap) + offset) / self.cap)
        return torch.where(logits < -1.01 * self.cap, logits, shifted)  # a token that was ruled out stays so


def undo_soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    """What went into `cap × tanh(x / cap)`."""
    if cap is None:
        return logits.float()
    return cap * torch.atanh((logits.float() / cap).clamp(-1 + 1e-7, 1 - 1e-7))


@dataclass(frozen=True)
class LinearLogits:
    """`(states @ weight.T + bias) / temperature`, in float32 whatever the weights are, and never all at once."""

    states: Tensor  # [positions, width], in the model's precision
    weight: Tensor  # [vocabulary, width]
    bias: Tensor | None  # already divided by the temperature
    temperature: float
    products: Products | None = None

    @classmethod
    def of(
        cls,
        layer: Any,
        features: Tensor,
        temperature: float,
        shift: LogitShift | None = None,
        products: Products | None = None,
    ) -> "LinearLogits":
        bias = None if layer.bias is None else layer.bias.float() / temperature
        if shift is not None:
            offset = shift.offset.to(layer.weight.device) / temperature
            bias = offset if bias is None else offset + bias
        return cls(features.to(layer.weight.device), layer.weight, bias, temperature, products)

    @cached_property
    def features(self) -> Tensor:
        return self.states.float() / self.temperature

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.states), len(self.weight)

    @property
    def device(self) -> torch.device:
        return self.states.device

    def block(self, tokens: slice | Tensor) -> Tensor:
        """[positions, tokens], which the caller may overwrite."""
        bias = None if self.bias is None else self.bias[tokens]
        if self.products is None or type(self.weight) is not nn.Parameter:
            return nn.functional.linear(self.features, self.weight[tokens].float(), bias)
        which = (tokens.start, tokens.stop) if isinstance(tokens, slice) else tokens.numpy().tobytes()
        key = (key_of(self.weight), which)
        return self.products.linear(self.features, key, lambda: self.weight[tokens].float(), bias)

    def at(self, position: Tensor, token: Tensor) -> Tensor:
        logits = (self.features[position] * self.weight[token].float()).sum(-1)
        return logits if self.bias is None else logits + self.bias[token]


@dataclass(frozen=True)
class GivenLogits:
    """The same view of logits that the model computed itself."""

    values: Tensor  # [positions, vocabulary]
    temperature: float

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.values.shape[1]

    @property
    def device(self) -> torch.device:
        return self.values.device

    def block(self, tokens: slice | Tensor) -> Tensor:
        return self.values[:, tokens].float() / self.temperature

    def at(self, position: Tensor, token: Tensor) -> Tensor:
        return self.values[position, token].float() / self.temperature


Logits = LinearLogits | GivenLogits
