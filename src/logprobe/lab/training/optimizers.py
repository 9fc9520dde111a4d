"""Muon for the hidden matrices of a new model, AdamW for everything else, and the schedule of both."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

_MUON_RATE = 10 / 3  # as a multiple of AdamW's
_WEIGHT_DECAY = 0.1
_WARMUP, _DECAY = 0.02, 0.7  # shares of the steps
_MOMENTUM = 0.95
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


class Muon(Optimizer):
    """Nesterov momentum, with each matrix's update made nearly orthogonal (Jordan et al. 2024).

    torch.optim.Muon does that in bfloat16 alone, which most CPUs emulate, and one matrix at a time.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        by_shape = defaultdict(list)
        for matrix in group["params"]:
            if matrix.grad is not None:
                state = self.state[matrix]
                state["momentum"] = state.get("momentum", torch.zeros_like(matrix)).lerp_(matrix.grad, 1 - _MOMENTUM)
                by_shape[matrix.shape].append((matrix, matrix.grad.lerp(state["momentum"], _MOMENTUM)))
        for (rows, columns), pairs in by_shape.items():
            updates = _orthogonal(torch.stack([update for _, update in pairs]))
            for (matrix, _), update in zip(pairs, updates, strict=True):
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.sub_(update, alpha=group["lr"] * max(1, rows / columns) ** 0.5)


def optimizers_for(module: Any, rate: float, fine_tuning: bool) -> list[Optimizer]:
    """Each group's `peak` is its highest learning rate."""
    linear = set()
    if not fine_tuning:
        head = module.get_output_embeddings()
        linear = {layer.weight for layer in module.modules() if isinstance(layer, nn.Linear) and layer is not head}
    matrices = [weight for weight in module.parameters() if weight in linear]
    rest = [weight for weight in module.parameters() if weight not in linear]
    optimizers: list[Optimizer] = [AdamW(rest, rate, betas=(0.9, 0.95), weight_decay=0)]
    if matrices:
        optimizers.append(Muon(matrices, _MUON_RATE * rate, _WEIGHT_DECAY))
    for optimizer in optimizers:
        optimizer.param_groups[0]["peak"] = optimizer.param_groups[0]["lr"]
    return optimizers


def set_rates(optimizers: list[Optimizer], step: int, steps: int) -> None:
    """For the step that follows `step` others: a short rise, a plateau, and a straight fall to zero."""
    share = min((step + 1) / (_WARMUP * steps), 1, (steps - step) / (_DECAY * steps))
    for optimizer in optimizers:
        optimizer.param_groups[0]["lr"] = share * optimizer.param_groups[0]["peak"]


def _orthogonal(matrices: Tensor) -> Tensor:
    """Newton-Schulz iterations on [count, rows, columns], which move every singular value close to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonal(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    a, b, c = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices.dtype)
