"""What one watched pass shows of a model: which layers come last, and whether its head is a plain product."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from logprobe.engine.protocol import Backend
from logprobe.engine.torch.chance import fixed_noise
from logprobe.engine.torch.forward import call, exact_inference
from logprobe.engine.torch.head import output_layer
from logprobe.engine.torch.twin import shared_copy

# An indexer or a compressor chooses among the keys of a long row, which a short trial can't show.
_KEY_OR_VALUE = re.compile(r"(?i)(^|[._])(w?k|w?v|kv|key|value|w?qkv|c_attn|in_proj|indexer|compressor)([._]|$)")
_SIZES = [[0, 1, 3], [30, 100, 300]]  # of the head's trial inputs. Large ones expose a cap, and zero a second bias.
_SHAPE = (2, 3)


@dataclass(frozen=True)
class Anatomy:
    linear_head: bool  # the logits are the output layer's product and no more
    late_layers: tuple[str, ...]


def anatomy_of(backend: Backend) -> Anatomy:
    module = shared_copy(backend.module)
    head: Any = output_layer(module)
    calls: list[tuple[str, tuple[int, ...]]] = []
    fed: list[Tensor] = []

    def note(name: str, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        shape = tuple(args[0].shape[:-1]) if args else ()
        calls.append((name, shape))

    def feed(layer: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        direction = fixed_noise(args[0].shape[-1])
        fed.append((torch.tensor(_SIZES, device="cpu")[..., None] * direction).to(args[0]))
        return fed[-1]

    for name, layer in module.named_modules():
        if layer is head:
            layer.register_forward_pre_hook(feed, prepend=True)
        elif isinstance(layer, nn.Linear | Conv1D):
            layer.register_forward_pre_hook(partial(note, name))
    linear = False
    with exact_inference(backend.device), suppress(Exception):  # whatever goes wrong, the model can apply its own head
        logits: Any = call(module, torch.full(_SHAPE, backend.vocabulary.anchor_id, device=backend.device))
        product = nn.functional.linear(fed[0], head.weight, head.bias).float()
        errors = (logits.float() - product).abs().amax(-1)
        linear = bool((errors <= 1e-5 * product.abs().amax(-1)).all())
    return Anatomy(linear, _after_last_attention(calls))


def _after_last_attention(calls: list[tuple[str, tuple[int, ...]]]) -> tuple[str, ...]:
    """The linear layers whose output no other position should see: the last block's, but for its keys and values,
    and any later ones. A layer that runs twice, or on something other than [batch, time, width], is left alone."""
    names = [name for name, _ in calls]
    last = max((i for i, name in enumerate(names) if _KEY_OR_VALUE.search(name)), default=None)
    if last is None or not (block := re.match(r".*?\.\d+\.", names[last])):
        return ()
    return tuple(
        name
        for i, (name, shape) in enumerate(calls)
        if (i > last or name.startswith(block[0]))
        and not _KEY_OR_VALUE.search(name)
        and shape == _SHAPE
        and names.count(name) == 1
    )
