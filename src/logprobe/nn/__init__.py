"""Layers that can't see the future, and BERT's masking rule. The names in `__all__` are public; the files are not."""

from logprobe.nn.layers import CausalLinear, mask_future
from logprobe.nn.masking import mask_tokens
from logprobe.nn.mlp import CausalMLP

__all__ = ["CausalLinear", "CausalMLP", "mask_future", "mask_tokens"]
