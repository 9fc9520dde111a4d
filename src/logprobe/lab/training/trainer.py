"""What a callback needs of transformers' `Trainer`, and isn't handed."""

import copy
import inspect
import os
from typing import Any

from torch import nn
from transformers.trainer_callback import CallbackHandler

from logprobe.core.errors import LogprobeError

_LAUNCHED_SHARDED = ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED")


def refuse_sharded(args: Any, module: nn.Module) -> None:
    is_asked = args.fsdp or args.deepspeed
    is_launched = any(os.environ.get(name, "").lower() == "true" for name in _LAUNCHED_SHARDED)
    # The marks of a DTensor, and of a weight under DeepSpeed's ZeRO 3.
    is_spread = any(hasattr(weight, "placements") or hasattr(weight, "ds_id") for weight in module.parameters())
    if is_asked or is_launched or is_spread:
        raise LogprobeError(
            "ReviewCallback needs the whole model in one process, which FSDP, DeepSpeed and tensor parallelism don't "
            "leave it. Remove the callback, and run logprobe compare on the checkpoints."
        )


def log(figures: dict[str, float], args: Any, state: Any, control: Any) -> None:
    """Add a row to the history, and show it to every callback.

    `Trainer.log` would clear `control.should_log`, and in its subclasses the running means of their own metrics.
    """
    logs = figures | {"epoch": state.epoch or 0}
    history = state.log_history
    place = len(history)
    if history and history[-1].get("step") == state.global_step:
        place -= 1  # callbacks and scripts look for the Trainer's latest row at the end
    history.insert(place, logs | {"step": state.global_step})
    _calling_handler().on_log(args, state, copy.copy(control), logs)


def _calling_handler() -> CallbackHandler:
    """It has the list of reporters. A callback is called by it, but is given no way back to it."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "call_event" and isinstance(handler := frame.f_locals.get("self"), CallbackHandler):
            return handler
        frame = frame.f_back
    raise LogprobeError("ReviewCallback was not called by a Trainer. In a loop of your own, use logprobe.compare.")
