"""The output layer, and its logits, which are computed a block of the vocabulary at a time."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from logprobe.engine.reduce import usual_block_width
from logprobe.engine.torch.lazy import LazyTensor, converted, dense, is_plain, stored_form
from logprobe.engine.torch.products import Products, weight_key

_PLAIN = Products()


def output_layer(module: nn.Module) -> nn.Module | None:
    """Return the layer that maps hidden states to the vocabulary, if the model names one."""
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
    """Return the x that went into `cap × tanh(x / cap)`."""
    if cap is None:
        return logits.float()
    return cap * torch.atanh((logits.float() / cap).clamp(-1 + 1e-7, 1 - 1e-7))


@dataclass(frozen=True)
class LinearLogits:
    """The logits `(states @ weight.T + bias) / temperature`, in float32 whatever the weights are, a block at a time."""

    states: Tensor  # [positions, width], in the model's precision
    weight: Tensor  # [vocabulary, width]
    bias: Tensor | None  # already divided by the temperature
    temperature: float
    products: Products = _PLAIN

    @classmethod
    def of(
        cls,
        layer: Any,
        features: Tensor,
        temperature: float,
        shift: LogitShift | None = None,
        products: Products = _PLAIN,
    ) -> "LinearLogits":
        bias = None if layer.bias is None else layer.bias.float() / temperature
        if shift is not None:
            offset = shift.offset.to(layer.weight.device) / temperature
            bias = offset if bias is None else offset + bias
        return cls(features.to(layer.weight.device), layer.weight, bias, temperature, products)

    @cached_property
    def _features(self) -> Tensor:
        return self.states.float() / self.temperature

    @cached_property
    def _weight(self) -> Tensor:
        """The weight as it acts in float32. A quantised one is unpacked once, and not for each block."""
        if is_plain(self.weight) or stored_form(self.weight) is not None:
            return converted(self.weight, torch.float32)
        return dense(self.weight).float() if isinstance(self.weight, LazyTensor) else self.weight

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.states), len(self.weight)

    @property
    def device(self) -> torch.device:
        return self.states.device

    @property
    def block_width(self) -> int:
        """The width is fixed where a block's weights must first be copied, as float32 or packed.

        Otherwise a retry with fewer positions, after memory has run out, would ask for a larger copy.
        """
        if self.weight.dtype != torch.float32 or not is_plain(self.weight) or self.products.onednn:
            return 1024 if self.device.type == "cpu" else 8192
        return usual_block_width(self)

    def block(self, tokens: slice | Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias[tokens]
        is_ordinary = is_plain(self.weight) or isinstance(self.weight, LazyTensor)
        if self.products.packed is None or not is_ordinary:
            products = self.products if is_ordinary else _PLAIN
            return products.linear(self._features, converted(self._weight[tokens], torch.float32), bias)
        which = (tokens.start, tokens.stop) if isinstance(tokens, slice) else tokens.numpy().tobytes()
        key = weight_key(self.weight), which  # a converted block has no address of its own
        return self.products.kept_linear(self._features, key, lambda: dense(self._weight[tokens]), bias)

    def at(self, position: Tensor, token: Tensor) -> Tensor:
        logits = (self._features[position] * self._weight[token].float()).sum(-1)
        return logits if self.bias is None else logits + self.bias[token]
