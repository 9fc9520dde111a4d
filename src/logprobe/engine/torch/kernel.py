"""The head as one Triton kernel: product, bias, temperature and log-sum-exp, so that no logit reaches memory.

Products are accumulated in float32, so half precision loses nothing here. Import this only where Triton is installed.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from logprobe.core.arrays import Ints
from logprobe.engine.torch.head import LinearLogits


@dataclass(frozen=True)
class Tiling:
    rows: int
    tokens: int
    depth: int
    warps: int
    stages: int


# The first fills the shared memory of an H100 in half precision. The others are for smaller GPUs, and for float32.
TILINGS = (Tiling(128, 256, 64, 8, 4), Tiling(128, 128, 32, 4, 3), Tiling(64, 64, 32, 4, 2))
_READS_AT_ONCE = 8192
_ROW_TILES_TOGETHER = 8  # programs that run at one time then share their features and weights in the L2 cache


def kernel_logprobs(logits: LinearLogits, position: Ints, target: Ints, tiling: int) -> Tensor:
    """Return the log-probability of each (position, target)."""
    where = torch.from_numpy(position).to(logits.device)
    targets = torch.from_numpy(target).to(logits.device)
    picked = torch.cat(list(map(logits.at, where.split(_READS_AT_ONCE), targets.split(_READS_AT_ONCE))))
    return (picked - normalisers(logits, TILINGS[tiling])[where]).clamp_max(0)  # the two are summed in other orders


def normalisers(logits: LinearLogits, tiling: Tiling) -> Tensor:
    """Return the log-sum-exp of each position's logits."""
    n_rows, n_tokens = logits.shape
    weight = logits.weight
    states = logits.states.to(weight.dtype).contiguous()
    n_tiles = triton.cdiv(n_tokens, tiling.tokens)
    partial = torch.empty(n_tiles, n_rows, device=logits.device, dtype=torch.float32)
    bias = partial if logits.bias is None else logits.bias.contiguous()  # without one, any pointer will do
    gpu = logits.device if logits.device.type == "cuda" else -1
    launch: Any = _tile[(triton.cdiv(n_rows, tiling.rows) * n_tiles,)]
    with torch.cuda.device(gpu):  # Triton uses the current one
        launch(
            states,
            weight,
            bias,
            partial,
            n_rows,
            n_tokens,
            *weight.stride(),
            1 / logits.temperature,
            WIDTH=weight.shape[1],
            HAS_BIAS=logits.bias is not None,
            PRECISION="tf32x3" if weight.dtype == torch.float32 else None,  # plain tf32 keeps only ten bits
            ROWS=tiling.rows,
            TOKENS=tiling.tokens,
            DEPTH=tiling.depth,
            TOGETHER=_ROW_TILES_TOGETHER,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
    return partial.logsumexp(0)


@triton.jit(do_not_specialize=["n_rows"])  # type: ignore[untyped-decorator]  # no compiling again for each batch's size
def _tile(
    states: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    partial: tl.tensor,
    n_rows: tl.tensor,
    n_tokens: tl.tensor,
    token_stride: tl.tensor,
    depth_stride: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    TOGETHER: tl.constexpr,
) -> None:
    """Write the log-sum-exp of one tile of the vocabulary for one tile of rows. `bias` is already scaled."""
    in_group = TOGETHER * tl.cdiv(n_tokens, TOKENS)
    first = tl.program_id(0) // in_group * TOGETHER
    height = tl.minimum(tl.cdiv(n_rows, ROWS) - first, TOGETHER)
    place = tl.program_id(0) % in_group
    tile = place // height
    row = (first + place % height) * ROWS + tl.arange(0, ROWS)
    token = tile * TOKENS + tl.arange(0, TOKENS)
    depth = tl.arange(0, DEPTH)

    # Indices past an edge wrap around, so that loads need no mask there. What they give is dropped below.
    left = states + (row % n_rows).to(tl.int64)[:, None] * WIDTH + depth[None, :]
    right = weight + (token % n_tokens).to(tl.int64)[None, :] * token_stride + depth[:, None] * depth_stride
    logits = tl.zeros((ROWS, TOKENS), tl.float32)
    for done in range(0, WIDTH, DEPTH):
        if WIDTH % DEPTH == 0:
            a = tl.load(left)
            b = tl.load(right)
        else:
            a = tl.load(left, mask=depth[None, :] < WIDTH - done, other=0.0)
            b = tl.load(right, mask=depth[:, None] < WIDTH - done, other=0.0)
        logits = tl.dot(a, b, logits, input_precision=PRECISION)
        left += DEPTH
        right += DEPTH * depth_stride
    logits *= scale
    if HAS_BIAS:
        logits += tl.load(bias + token % n_tokens)[None, :]
    logits = tl.where(token[None, :] < n_tokens, logits, float("-inf"))
    peak = tl.maximum(tl.max(logits, 1), -1e30)  # a bias may rule a whole tile out
    total = tl.sum(tl.exp(logits - peak[:, None]), 1)
    tl.store(partial + tile.to(tl.int64) * n_rows + row, peak + tl.log(tl.maximum(total, 1e-30)), mask=row < n_rows)
