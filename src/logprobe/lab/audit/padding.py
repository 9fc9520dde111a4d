"""Which positions of the example are padding, by its masks."""

import torch
from torch import Tensor

from logprobe.core.errors import LogprobeError
from logprobe.lab.audit import roles
from logprobe.lab.audit.example import Example
from logprobe.lab.audit.parts import own_name, words


def real_positions(example: Example, sources: list[str]) -> Tensor | None:
    """[row, position], false at padding; None if nothing is padded. The masks of `sources` don't count."""
    size = example.values.shape[:2]
    ndim = 1 if example.axes.batch is None else 2
    for name, mask in example.arguments.tensors.items():
        if mask.ndim != ndim or masks_a_source(name, sources):
            continue
        if own_name(name) in ("attention_mask", "decoder_attention_mask"):  # transformers: 0 at padding
            real = example.axes.packed().arranged(mask != 0)
            if real.shape != size:
                real = real.T
        elif name.endswith("key_padding_mask"):  # torch: set at padding, and batch first in either layout
            real = torch.atleast_2d(mask == 0)
        else:
            continue
        if real.shape == size and not real.all():
            if real.sum(1).max() < 2:
                raise LogprobeError(f"{name} leaves no row with two positions that aren't padding. Is it inverted?")
            return real.cpu()
    return None


def masks_a_source(mask: str, sources: list[str]) -> bool:
    if own_name(mask) == "attention_mask":
        return any(own_name(name) in roles.ENCODER_INPUTS or "encoder_outputs" in name for name in sources)
    if any(words(own_name(name)) & words(own_name(mask)) for name in sources):
        return True
    return bool(sources and words(mask) & (roles.ENCODER | roles.SOURCE))
