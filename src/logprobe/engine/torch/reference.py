"""The slow way to run a plan, against which every shortcut is checked."""

import torch
from torch import Tensor

from logprobe.core.arrays import Ints
from logprobe.core.errors import LogprobeError, first_line
from logprobe.engine.plans.plan import Plan
from logprobe.engine.protocol import Backend
from logprobe.engine.torch.architecture import GIVEN
from logprobe.engine.torch.forward import exact_inference, forward
from logprobe.engine.torch.kind import TRIAL_LENGTH
from logprobe.engine.torch.twin import shared_copy


def reference_logits(backend: Backend, plan: Plan) -> Tensor:
    """The logits behind each read, [reads, vocabulary]: each row alone, through the model's own forward pass."""
    assert plan.trees is None
    module = shared_copy(backend.module)
    device = backend.device

    def logits(row: Ints) -> Tensor:
        ids = torch.from_numpy(plan.ids(row[None])).to(device)
        try:
            found = forward(module, ids)
        except Exception as error:
            blame_length(backend, ids.shape[1], error)
            raise
        assert found is not None
        return found[0].cpu()

    with exact_inference(device):
        rows = {row.item(): logits(row) for row in set(plan.reads.row)}
    places = zip(plan.reads.row.tolist(), plan.reads.column.tolist(), strict=True)
    return torch.stack([rows[row][column] for row, column in places]).double()


def blame_length(backend: Backend, length: int, error: Exception) -> None:
    """The module has run on a short row. If no config told its limit, that is likely why it fails on this one."""
    is_like_a_limit = isinstance(error, AssertionError | IndexError | RuntimeError | ValueError)
    if is_like_a_limit and backend.context_source in (None, GIVEN) and length > TRIAL_LENGTH:
        raise LogprobeError(
            f"{backend.name} failed on a row of {length:,} tokens ({first_line(error)}). "
            "If it takes fewer at once, say how many when you load it, with context_length."
        ) from error
