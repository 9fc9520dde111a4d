"""The slow way to run a plan, against which every shortcut is checked."""

import torch
from torch import Tensor

from logprobe.backends.protocol import Backend
from logprobe.backends.torch.forward import evaluating, forward
from logprobe.backends.torch.twin import twin
from logprobe.plans.plan import Plan
from logprobe.ragged import Ints


def reference_logits(backend: Backend, plan: Plan) -> Tensor:
    """The logits behind each read, [reads, vocabulary]: each row alone, through the model's own forward pass."""
    assert plan.trees is None
    module = twin(backend.module)
    device = backend.device

    def logits(row: Ints) -> Tensor:
        found = forward(module, torch.from_numpy(plan.ids(row[None])).to(device))
        assert found is not None
        return found[0].cpu()

    with evaluating(device):
        rows = {row.item(): logits(row) for row in set(plan.reads.row)}
    places = zip(plan.reads.row.tolist(), plan.reads.column.tolist(), strict=True)
    return torch.stack([rows[row][column] for row, column in places]).double()
