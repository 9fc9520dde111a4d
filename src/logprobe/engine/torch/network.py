"""A model rewired for one run: it stops short of the output layer, and computes late layers only where read."""

from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from logprobe.engine.protocol import Backend
from logprobe.engine.torch.architecture import first_position
from logprobe.engine.torch.forward import at_positions_of, call, device_and_dtype, forward
from logprobe.engine.torch.fused import causal_blocks, fuse
from logprobe.engine.torch.head import GivenLogits, LinearLogits, Logits, LogitShift, output_layer
from logprobe.engine.torch.products import Products
from logprobe.engine.torch.shortcuts import Shortcuts
from logprobe.engine.torch.twin import shared_copy

_DENSE = 0.9  # when this share of positions is read, gathering them costs more than it saves


class _ReachedHead(Exception):
    """Carries the output layer's input out of the forward pass."""


class Network:
    def __init__(self, backend: Backend, shortcuts: Shortcuts, products: Products | None = None) -> None:
        self.products = products if shortcuts.onednn else None
        self.shortcuts = shortcuts
        self.module = shared_copy(backend.module)
        self.device, self.dtype = device_and_dtype(self.module)
        self.first_position = first_position(self.module)
        self._filler = torch.full((1, 2), backend.vocabulary.anchor_id, device=self.device)
        self._shape: tuple[int, ...] = ()  # [batch, time] of the pass under way
        self._narrow_to: tuple[Tensor, Tensor] | None = None
        self._head_input: Tensor | None = None

        if shortcuts.fused:
            fuse(self.module)
        if self.products is not None:
            self.products.take_over(self.module)
        for name in shortcuts.narrowed:
            layer = self.module.get_submodule(name)
            layer.register_forward_pre_hook(self._gather)
            layer.register_forward_hook(self._scatter, prepend=True)
        self.output_layer = output_layer(self.module) if shortcuts.head != "full" else None
        if self.output_layer is not None:
            self.output_layer.register_forward_pre_hook(self._intercept, prepend=True)

    def features(self, ids: Tensor, row: Tensor, column: Tensor, **inputs: Any) -> Tensor:
        """What the head needs at each of the distinct positions (row, column): [positions, width]."""
        self._shape = tuple(ids.shape)
        self._narrow_to = (row, column) if len(row) < _DENSE * ids.numel() else None
        try:
            with self._attention(ids.shape[1]):
                states = forward(self.module, ids, **inputs)
            assert states is not None
            assert self.output_layer is None, "the model did not call its output layer"
        except _ReachedHead as reached:
            states = at_positions_of(self.module, reached.args[0], ids)
        finally:
            self._narrow_to = None
        return states[row.to(states.device), column.to(states.device)]

    def own_head(self, features: Tensor) -> Tensor:
        """The model's own logits, with any cap or scale: run two filler tokens, and swap `features` in at the head."""
        self._head_input = features[None]
        try:
            logits = call(self.module, self._filler)
        finally:
            self._head_input = None
        assert logits is not None
        return logits[0]

    def interrupt(self) -> None:
        """End a pass that another thread is in, at its next layer."""

        def refuse(layer: nn.Module, args: object) -> None:
            raise CancelledError

        for layer in self.module.modules():
            layer.register_forward_pre_hook(refuse)

    def close(self) -> None:
        """Break the cycle through the hooks, so that the weights are freed as soon as the caller drops the model."""
        del self.module, self.output_layer

    def _attention(self, length: int) -> AbstractContextManager[Any]:
        """On CUDA any kernel but cuDNN's, which builds a graph for every new shape, as nearly each batch has."""
        if self.device.type == "cuda":
            return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
        is_tuned = self.shortcuts.fused and self.device.type == "cpu" and self.dtype == torch.float32
        return causal_blocks(length) if is_tuned else nullcontext()

    def _intercept(self, layer: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        if self._head_input is None:
            raise _ReachedHead(args[0])
        return self._head_input

    def _gather(self, layer: nn.Module, args: tuple[Tensor, ...]) -> Tensor | None:
        return None if self._narrow_to is None else args[0][self._narrow_to][None]

    def _scatter(self, layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
        if self._narrow_to is None:
            return None
        return output.new_zeros(*self._shape, output.shape[-1]).index_put_(self._narrow_to, output[0])


@dataclass(frozen=True)
class Head:
    """A network's predictions at some positions, not yet computed."""

    network: Network
    features: Tensor

    def logits(self, temperature: float = 1.0, shift: LogitShift | None = None) -> Logits:
        network = self.network
        if network.shortcuts.head == "chunked":
            return LinearLogits.of(network.output_layer, self.features, temperature, shift, network.products)
        values = self.features
        if network.shortcuts.head == "own":
            values = network.own_head(values)
        if shift is not None:
            values = shift(values)
        return GivenLogits(values, temperature)

    def rows(self) -> Tensor:
        """All the logits, [positions, vocabulary], in float32. A token that is ruled out gets -1e9."""
        return self.logits().block(slice(None)).clamp_min_(-1e9)
