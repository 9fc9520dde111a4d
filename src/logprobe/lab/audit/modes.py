"""The ways to run a model. It may take another path in each, and leak in one alone."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import BaseTorchFunctionMode

from logprobe.lab.audit.dropout import WithoutDropout


@dataclass(frozen=True)
class Mode:
    name: str
    training: bool
    gradients: bool
    fast_path: bool  # whether torch's transformer layers may use their fused kernel

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.gradients))
            if self.gradients:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_dropped, _dropped))
            if not self.fast_path:
                stack.enter_context(without_fast_path())  # gradients alone leave frozen layers on it
            if self.training:
                stack.enter_context(WithoutDropout())
            yield


EVALUATION = Mode("evaluation", training=False, gradients=False, fast_path=True)
GRADIENTS = Mode("gradients", training=False, gradients=True, fast_path=False)
TRAINING = Mode("training", training=True, gradients=True, fast_path=False)


def without_fast_path() -> BaseTorchFunctionMode:
    """Any function mode takes layers off the fast path. Unlike torch.backends.mha, it holds for this thread only."""
    return BaseTorchFunctionMode()


def _dropped(tensor: Any) -> Any:
    """No backward pass follows, so no activation is kept for one."""
    return None
