"""The arguments of one call of the model, by the names that its code gives them."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from logprobe.core.errors import LogprobeError, first_line
from logprobe.lab.audit.parts import is_cache, parts, rebuilt


@dataclass(frozen=True)
class Arguments:
    by_name: dict[str, Any]
    n_positional: int  # the first of them are passed without their names
    arrays: tuple[str, ...] = ()  # tensors here, which the model takes as NumPy arrays

    @cached_property
    def parts(self) -> dict[str, Any]:
        return {name: part for key, value in self.by_name.items() for name, part in parts(value, key).items()}

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {name: part for name, part in self.parts.items() if isinstance(part, Tensor)}

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Arguments":
        return self._changed(tensors.get)

    def with_keyword(self, name: str, value: Any) -> "Arguments":
        return replace(self, by_name=self.by_name | {name: value})

    def given_to(self, model: Callable[..., Any]) -> Callable[[], Any]:
        """The call. It gets copies, because a model may write to its input."""
        arrays = {name: self.tensors[name].cpu().numpy().copy() for name in self.arrays}
        items = list(self._changed(_copied)._changed(arrays.get).by_name.items())
        positional = [value for _, value in items[: self.n_positional]]
        named = dict(items[self.n_positional :])
        return lambda: model(*positional, **named)

    def _changed(self, change: Callable[[str, Any], Any]) -> "Arguments":
        return replace(self, by_name={name: rebuilt(value, name, change) for name, value in self.by_name.items()})


def read_arguments(model: Callable[..., Any], example: Any, device: torch.device | None) -> Arguments:
    """A tuple is positional arguments, a dict keyword arguments, and anything else one argument."""
    if isinstance(example, Mapping):
        arguments = Arguments({str(key): value for key, value in example.items()}, 0)
    elif isinstance(example, tuple):
        arguments = _positional(model, example)
    else:
        arguments = _positional(model, (example,))
    if not arguments.by_name:
        raise LogprobeError("The example is empty. Give a tensor that the model takes.")
    first = next(name for name in ("input_ids", "inputs_embeds", *arguments.by_name) if name in arguments.by_name)
    value = arguments.by_name[first]
    is_array = isinstance(value, list) or hasattr(value, "__array__")
    holds_tensors = any(isinstance(part, Tensor) for part in parts(value, first).values())
    if not arguments.tensors or (is_array and not holds_tensors):
        arguments = arguments.with_keyword(first, as_tensor(value, "example"))
    arrays = {name: as_tensor(part.copy(), name) for name, part in arguments.parts.items() if _is_numeric_array(part)}
    arguments = replace(arguments.with_tensors(arrays), arrays=tuple(arrays))
    return arguments.with_tensors({name: _placed(tensor, device) for name, tensor in arguments.tensors.items()})


def as_tensor(value: Any, name: str) -> Tensor:
    try:
        return torch.as_tensor(value, device=getattr(value, "device", "cpu")).detach()
    except (RuntimeError, TypeError, ValueError) as error:
        raise LogprobeError(
            f"The {name} must be a tensor, not {type(value).__name__} ({first_line(error)}). "
            "For a text, use what tokenizer(text, return_tensors='pt') returns."
        ) from error


def parameter_names(model: Callable[..., Any]) -> list[str]:
    """Those that can be given by position."""
    if isinstance(model, nn.Module):
        model = model.forward
    try:
        parameters = inspect.signature(model).parameters.values()
    except (TypeError, ValueError):  # built in, or scripted
        return []
    return [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]


def _positional(model: Callable[..., Any], values: tuple[Any, ...]) -> Arguments:
    names = parameter_names(model)
    names += [f"example[{place}]" for place in range(len(names), len(values))]
    return Arguments(dict(zip(names, values, strict=False)), len(values))


def _is_numeric_array(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.dtype.kind in "bif"


def _placed(tensor: Tensor, device: torch.device | None) -> Tensor:
    tensor = tensor.detach()
    if device is None:
        return tensor
    if device.type == "mps" and tensor.dtype == torch.float64:
        tensor = tensor.float()
    return tensor.to(device)


def _copied(name: str, part: Any) -> Any:
    if isinstance(part, Tensor):
        return part.clone(memory_format=torch.contiguous_format)
    if is_cache(part):
        with torch.no_grad():
            layers = [vars(layer) for layer in getattr(part, "layers", ())]
            held = [value for value in parts([vars(part), layers], name).values() if isinstance(value, Tensor)]
            return copy.deepcopy(part, {id(tensor): tensor.clone() for tensor in held})  # also those in a graph
    return part
