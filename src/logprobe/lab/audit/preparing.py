"""From what the user gives to a function, and the arguments to call it with."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from logprobe.core.errors import LogprobeError
from logprobe.engine.protocol import Model, backend_of
from logprobe.engine.torch.modules import device_and_dtype, forward, shared_copy, unwrap_module
from logprobe.engine.torch.modules import forward_arguments as named_by
from logprobe.lab.audit import roles, sources
from logprobe.lab.audit.arguments import Arguments, as_tensor, parameter_names, read_arguments
from logprobe.lab.audit.example import Axes, Example
from logprobe.lab.audit.subject import Returned, Subject


def checked_model(model: Any) -> Any:
    if not callable(model) and not isinstance(model, Model):
        raise LogprobeError(
            f"A model is a torch module, a function, a hub name or 'file.py:factory', not {type(model).__name__}."
        )
    if isinstance(model, Model):
        backend_of(model).require("audit", "states")
    if isinstance(model, type):
        raise LogprobeError(f"{model.__name__} is a class. Build the model first: {model.__name__}(…).")
    if isinstance(model, nn.Module):
        return unwrap_module(model)
    return model


def prepared(model: Any, example: Any, labels: Any, seed: int) -> tuple[Any, Arguments]:
    if isinstance(model, Model):
        function = shared_copy(model.module)  # another thread may be scoring with the original
    elif isinstance(model, nn.Module) and hasattr(model, "config"):
        function = model
    else:
        return model, read_arguments(model, example, None)
    device = device_and_dtype(function)[0]
    named = named_by(function)
    if "input_ids" in named and not isinstance(example, tuple | Mapping):
        example = as_tensor(example, "example")
        is_embedded = example.is_floating_point() and "inputs_embeds" in named
        example = {"inputs_embeds": example} if is_embedded else {"input_ids": example}
    arguments = read_arguments(function, example, device)
    if "decoder_input_ids" in named and not set(roles.DECODER_INPUTS) & set(arguments.tensors):
        ids = _decoder_ids(function, arguments, labels, seed)
        arguments = arguments.with_keyword("decoder_input_ids", ids.to(device))
    return function, arguments


def as_load_calls(subject: Subject, example: Example) -> Returned | None:
    """Make the first pass of a module that takes ids. If it needs more to predict at every position, as nanoGPT needs
    targets, the subject calls it from now on as `load` does. Return None if neither way gives such predictions."""
    module = subject.model
    ids = example.tensor
    is_ids = ids.ndim == 2 and not ids.is_floating_point() and example.axes == Axes(1, 0)
    if not isinstance(module, nn.Module) or not is_ids or len(example.arguments.by_name) > 1:
        return None
    for function in (module, lambda *args, **kwargs: forward(module, *args, *kwargs.values())):
        subject.model = function
        returned = subject.attempt(example)
        if returned is not None and returned.main.shape[:2] == ids.shape:
            return returned
    subject.model = module
    return None


def labels_keyword(function: Any) -> str | None:
    """The argument through which the model's own loss takes its labels."""
    named = set(parameter_names(function))
    if isinstance(function, nn.Module) and hasattr(function, "config"):
        named = named_by(function)
    return next((name for name in ("labels", "targets") if name in named), None)


def _decoder_ids(module: Any, arguments: Arguments, labels: Any, seed: int) -> Tensor:
    """What an encoder-decoder's decoder reads: the labels shifted right, as in training, or else random ids."""
    labels = arguments.tensors.get("labels", labels)
    if labels is not None and (labels := as_tensor(labels, "labels")).ndim == 2:
        start = getattr(module.config, "decoder_start_token_id", None) or 0
        return torch.nn.functional.pad(labels.long().clamp(min=0), (1, -1), value=start)
    source = arguments.tensors[roles.in_order(arguments)[0]]
    length = None
    if "decoder_attention_mask" in arguments.tensors:
        length = arguments.tensors["decoder_attention_mask"].shape[-1]
    elif source.ndim == 2 and not source.is_floating_point() and source.shape[1] > 1:
        length = source.shape[1]
    return sources.trial_ids(module, length, seed + 1, n_rows=len(source))
