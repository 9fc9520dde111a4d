"""The processes that share a run: one, or those that `accelerate launch` or `torchrun` started."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, reduce
from torch import Tensor

from logprobe.core.errors import LogprobeError, first_line
from logprobe.engine.torch.loading import resolve_device

Result = TypeVar("Result")

_PATIENCE = timedelta(hours=24)  # the others wait while the first process tokenizes


@dataclass(frozen=True)
class Processes:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Only the first process reads the texts, makes the batches, validates and writes."""
        return self.rank == 0

    def after_leader(self, work: Callable[[], Result]) -> Result | None:
        """The leader does the work while the others wait, and get None. If it is refused, all stop with the reason."""
        result = refusal = None
        try:
            if self.leads:
                result = work()
        except LogprobeError as error:
            refusal = error
        if (refusal := self.from_leader(refusal)) is not None:
            raise refusal
        return result

    def from_leader(self, value: Result) -> Result:
        """Return the leader's value in every process."""
        shared = [value]
        if self.size > 1:
            broadcast_object_list(shared)
        return shared[0]

    def add_up(self, tensors: list[Tensor]) -> None:
        """Replace each tensor by its sum over all processes."""
        if self.size > 1:
            total = reduce(torch.cat([tensor.flatten() for tensor in tensors]), "sum")
            for tensor, part in zip(tensors, total.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(part.view_as(tensor))


def join(device: str | torch.device | None) -> Processes:
    """A lone process leaves accelerate alone, whose state is global and may be the caller's."""
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return Processes(resolve_device(device))
    on_cpu = not torch.cuda.is_available() if device is None else resolve_device(device).type == "cpu"
    ours = not torch.distributed.is_initialized()
    try:
        state = PartialState(cpu=on_cpu, timeout=_PATIENCE)
    except (RuntimeError, ValueError) as error:
        raise LogprobeError(
            f"WORLD_SIZE says that several processes share this run, but they can't meet ({first_line(error)}). "
            "Start them with accelerate launch or torchrun, or unset WORLD_SIZE."
        ) from error
    if ours:
        atexit.register(state.destroy_process_group)
    return Processes(state.device, state.process_index, state.num_processes)
