"""Whether the Triton kernel serves a model's head, and scores through it."""

import os
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from logprobe.core.arrays import Ints
from logprobe.engine.protocol import Backend
from logprobe.engine.torch.chance import fixed_noise
from logprobe.engine.torch.forward import exact_inference
from logprobe.engine.torch.head import LinearLogits, output_layer

_TRIAL_ROWS = 131  # a whole tile and a ragged one
_READS_AT_ONCE = 8192


def exact_tiling(backend: Backend) -> int | None:
    """The first tiling that compiles here and matches chunked torch on the model's own weights, if any does."""
    layer: Any = output_layer(backend.module)
    if not (layer.weight.is_cuda or os.environ.get("TRITON_INTERPRET") == "1") or find_spec("triton") is None:
        return None
    if layer.weight.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return None
    from logprobe.engine.torch.kernel import TILINGS, normalisers

    with exact_inference(layer.weight.device):
        states = fixed_noise(_TRIAL_ROWS, layer.weight.shape[1])
        logits = LinearLogits.of(layer, states.to(layer.weight), temperature=0.7)
        expected = logits.block(slice(None)).logsumexp(1)
        first = 1 if layer.weight.dtype == torch.float32 else 0  # the largest is for half precision
        for number, tiling in enumerate(TILINGS[first:], first):
            try:
                if torch.allclose(normalisers(logits, tiling), expected, rtol=1e-5, atol=1e-4):
                    return number
            except Exception:  # too little shared memory, an old GPU or no C compiler: chunked torch serves them all
                continue
    return None


def fused_logprobs(logits: LinearLogits, position: Ints, target: Ints, tiling: int) -> Tensor:
    from logprobe.engine.torch.kernel import TILINGS, normalisers

    where = torch.from_numpy(position).to(logits.device)
    targets = torch.from_numpy(target).to(logits.device)
    picked = torch.cat(list(map(logits.at, where.split(_READS_AT_ONCE), targets.split(_READS_AT_ONCE))))
    return (picked - normalisers(logits, TILINGS[tiling])[where]).clamp_max(0)  # the two are summed in other orders
