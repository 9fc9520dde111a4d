"""A model with its optimisers, which takes one step at a time."""

import math
import os
from typing import Any

import torch
from torch import Tensor, nn

from logprobe.core.errors import LogprobeError
from logprobe.core.options import one_of
from logprobe.engine.protocol import Backend
from logprobe.engine.torch.modules import forward, is_out_of_memory
from logprobe.lab.training.batches import Batch, chance
from logprobe.lab.training.optimizers import optimizers_for, set_rates
from logprobe.lab.training.processes import Processes
from logprobe.lab.training.settings import Settings
from logprobe.nn.masking import IGNORED

PRECISIONS = ("float32", "bfloat16", "float16")
_LAUNCHED = {"no": "float32", "bf16": "bfloat16", "fp16": "float16"}  # by accelerate launch --mixed_precision
_LARGEST_GRADIENT = 1.0
_LOGITS_ON_CPU, _LOGITS_ELSEWHERE = 2**26, 2**29  # in one pass


class Learner:
    def __init__(
        self,
        backend: Backend,
        settings: Settings,
        processes: Processes,
        precision: str | None,
        micro_batch_size: int | None,
    ) -> None:
        self.module: Any = backend.module.train()
        for weight in self.module.parameters():
            # Loaded weights lie in the mapped file, at any alignment, and a CPU's rounding depends on that.
            weight.data = weight.data.clone()
        self.optimizers = optimizers_for(self.module, settings.learning_rate, settings.from_model is not None)
        self._dtype = getattr(torch, precision or _usual_precision(processes.device))
        self.scaler = torch.amp.GradScaler(processes.device.type, enabled=self._dtype == torch.float16)
        self._processes = processes
        self._seed = settings.seed
        self._micro_batch_size = micro_batch_size
        self._n_logits = backend.n_logits

    @property
    def rate(self) -> float:
        return self.optimizers[0].param_groups[0]["lr"]

    def step(self, batch: Batch, step: int, steps: int) -> float:
        """Learn from the batch, and return its loss. That is NaN, and nothing changes, if the gradient is no number."""
        torch.manual_seed(chance(self._seed, "dropout", step, self._processes.rank))
        set_rates(self.optimizers, step, steps)
        self.module.zero_grad()
        loss = self._backward(batch)
        if self._processes.size > 1:
            for weight in self.module.parameters():
                if weight.grad is None:  # a process may have had no rows, or no use for a weight
                    weight.grad = torch.zeros_like(weight)
            self._processes.add_up([loss, *(weight.grad for weight in self.module.parameters())])
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        finite = bool(nn.utils.clip_grad_norm_(self.module.parameters(), _LARGEST_GRADIENT).isfinite())
        if finite:
            for optimizer in self.optimizers:
                optimizer.step()
        self.scaler.update()
        # In float16 a gradient overflows now and then. The step is skipped, and the scaler backs off.
        return loss.item() if finite or self.scaler.get_scale() > 1 else math.nan

    def _backward(self, batch: Batch) -> Tensor:
        """This process's part of the batch's mean loss and of its gradient."""
        processes = self._processes
        n_labels = max(1, int((batch.labels != IGNORED).sum()))
        budget = _LOGITS_ON_CPU if processes.device.type == "cpu" else _LOGITS_ELSEWHERE
        at_once = self._micro_batch_size or max(1, budget // (batch.ids.shape[1] * self._n_logits))
        own = [
            tensor[processes.rank :: processes.size].to(processes.device)
            for tensor in (batch.ids, batch.present, batch.labels)
        ]
        total = torch.zeros((), dtype=torch.float32, device=processes.device)
        self.scaler.scale(total)  # a scaler starts on first use, which a process without rows would not reach
        for start in range(0, len(own[0]), at_once):
            ids, present, labels = (tensor[start : start + at_once] for tensor in own)
            try:
                with torch.autocast(processes.device.type, self._dtype, enabled=self._dtype != torch.float32):
                    logits = forward(self.module, ids, attention_mask=present)
                assert logits is not None
                summed = nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
                self.scaler.scale(summed / n_labels).backward()
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                fix = "with a smaller micro_batch_size" if len(ids) > 1 else "on a larger device"
                raise LogprobeError(
                    f"A pass over {len(ids)} rows doesn't fit in the memory of {processes.device}. Run again {fix}."
                ) from error
            total += summed.detach() / n_labels
        return total


def _usual_precision(device: torch.device) -> str:
    if (launched := os.environ.get("ACCELERATE_MIXED_PRECISION")) is not None:
        return _LAUNCHED[one_of("mixed_precision", launched.lower(), _LAUNCHED)]
    if device.type != "cuda":
        return "float32"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
