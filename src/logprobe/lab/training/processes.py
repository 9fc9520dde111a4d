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
from logprobe.engine.torch.placement import resolve_device

Value = TypeVar("Value")

_TIMEOUT = timedelta(hours=24)  # the others wait while the main process tokenizes


@dataclass(frozen=True)
class Processes:
    """Only the main process, of rank 0, reads the texts, makes the batches, validates and writes."""

    device: torch.device
    rank: int = 0
    size: int = 1

    def on_main(self, work: Callable[[], Value]) -> Value | None:
        """Do the work in the main process while the others wait, and get None. An error there stops them all."""
        result = refusal = None
        try:
            if self.rank == 0:
                result = work()
        except LogprobeError as error:
            refusal = error
        if (refusal := self.broadcast(refusal)) is not None:
            raise refusal
        return result

    def broadcast(self, value: Value) -> Value:
        """Return the main process's value in every process."""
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


def join_processes(device: str | torch.device | None) -> Processes:
    """Meet the other processes. A lone one leaves accelerate alone, whose state is global and may be the caller's."""
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return Processes(resolve_device(device))
    on_cpu = not torch.cuda.is_available() if device is None else resolve_device(device).type == "cpu"
    ours = not torch.distributed.is_initialized()
    try:
        state = PartialState(cpu=on_cpu, timeout=_TIMEOUT)
    except (RuntimeError, ValueError) as error:
        raise LogprobeError(
            "WORLD_SIZE says that several processes share this run, but they can't meet ({cause}). "
            "Start them with accelerate launch or torchrun, or unset WORLD_SIZE.",
            kind="no process group",
            cause=first_line(error),
        ) from error
    if ours:
        atexit.register(state.destroy_process_group)
    return Processes(state.device, state.process_index, state.num_processes)
