"""All that a run needs to go on, in one safetensors file. docs/training.md describes it."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from logprobe.core.errors import LogprobeError, first_line
from logprobe.engine.training_runs import MANIFEST, model_folder
from logprobe.io.writing.atomic import replacing_file
from logprobe.lab.training.learner import Learner
from logprobe.lab.training.monitor import Row


def save_checkpoint(path: Path, learner: Learner, history: list[Row]) -> None:
    """The last row of `history` says which step this is."""
    tensors = {f"model/{name}": tensor for name, tensor in _weights(learner.module)}
    names = {weight: name for name, weight in learner.module.named_parameters()}
    for optimizer in learner.optimizers:
        for weight, state in optimizer.state.items():
            tensors |= {f"optimizer/{names[weight]}/{key}": value for key, value in state.items()}
    notes = {"history": json.dumps(history), "scaler": json.dumps(learner.scaler.state_dict())}
    with replacing_file(path) as temporary:
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, temporary, notes)
        shutil.copymode(path.with_name(MANIFEST), temporary)  # safetensors lets only the owner read


@torch.no_grad()
def load_checkpoint(path: Path, learner: Learner) -> list[Row]:
    """Put the learner back as it was, and return the history."""
    names = {weight: name for name, weight in learner.module.named_parameters()}
    try:
        with safe_open(path, "pt") as file:
            for name, tensor in _weights(learner.module):
                tensor.copy_(file.get_tensor(f"model/{name}"))
            states: dict[str, dict[str, Tensor]] = {}
            for stored in file.keys():  # noqa: SIM118
                if stored.startswith("optimizer/"):
                    _, name, key = stored.split("/")
                    states.setdefault(name, {})[key] = file.get_tensor(stored).clone()
            notes = file.metadata()
        for optimizer in learner.optimizers:
            own = [names[weight] for weight in optimizer.param_groups[0]["params"]]
            state = {index: states[name] for index, name in enumerate(own) if name in states}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        if scaler := json.loads(notes["scaler"]):
            learner.scaler.load_state_dict(scaler)
        return json.loads(notes["history"])
    except (OSError, SafetensorError, RuntimeError, ValueError, KeyError, TypeError) as error:
        raise LogprobeError(
            f"The checkpoint {path} is damaged ({first_line(error)}). Copy it again, or go on from the best model "
            f"in a new folder, with from_model={model_folder(path.parent)}."
        ) from error


def _weights(module: Any) -> Iterator[tuple[str, Tensor]]:
    """A weight that two layers share comes once."""
    stored = module.state_dict().keys()
    return (pair for pair in (*module.named_parameters(), *module.named_buffers()) if pair[0] in stored)
