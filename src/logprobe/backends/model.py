"""A loaded model, with what is known about it."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn

from logprobe.backends.torch.forward import placement
from logprobe.tokens.vocabulary import Vocabulary


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A language model that is ready to score. Make one with `logprobe.load`."""

    module: nn.Module
    tokenizer: Any
    name: str
    revision: str | None  # the hub's commit, where the model came from the hub
    kind: Literal["causal", "masked"]
    context_length: int | None  # None for an architecture without a limit
    _vocabulary: Vocabulary = field(kw_only=True)
    _n_logits: int = field(kw_only=True)  # the head can be wider than the tokenizer
    _stored_dtype: torch.dtype | None = field(kw_only=True, default=None)  # as a checkpoint's config gives it

    @property
    def device(self) -> torch.device:
        return placement(self.module)[0]

    @property
    def dtype(self) -> torch.dtype:
        return placement(self.module)[1]

    def _fingerprint(self) -> str:
        """A hash of a sample of every weight. It tells models apart where names can't, and takes milliseconds."""
        device, weights = (
            self.device,
            (each.detach().flatten() for each in self.module.parameters() if not each.is_meta),
        )
        samples = [weight[:: len(weight) // 61 | 1].to(device, torch.float32) for weight in weights]
        sample = torch.cat([torch.zeros(0, device=device), *samples])
        return hashlib.blake2b(sample.cpu().numpy().tobytes(), digest_size=8).hexdigest()

    def __repr__(self) -> str:
        return f"Model({self.name!r}, {self.kind}, context {self.context_length}, {self.dtype}, {self.device})"
