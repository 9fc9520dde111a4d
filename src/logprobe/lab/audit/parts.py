"""The parts of what a model takes or returns, each with a name such as `output[1]` or `batch.features`."""

import copy
import re
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn


def parts(value: Any, name: str) -> dict[str, Any]:
    """Whatever is in tuples, lists, dicts and dataclasses, at any depth."""
    children = _children(value)
    if children is None:
        return {name: value}
    found: dict[str, Any] = {}
    for key, child in children.items():
        found |= parts(child, _name_of(name, key))
    return found


def rebuilt(value: Any, name: str, change: Callable[[str, Any], Any]) -> Any:
    """A copy in which each part has gone through `change`. A container in which nothing changes is not copied."""
    children = _children(value)
    if children is None:
        return change(name, value)
    changed = {key: rebuilt(child, _name_of(name, key), change) for key, child in children.items()}
    if all(changed[key] is child for key, child in children.items()):
        return value
    if hasattr(value, "_fields"):
        return type(value)(**changed)
    if isinstance(value, tuple | list):
        return type(value)(changed.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return changed
    new = copy.copy(value)
    for key, child in changed.items():
        if isinstance(new, MutableMapping):
            new[key] = child
        else:
            object.__setattr__(new, key, child)  # a dataclass may be frozen
    return new


def words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.lower()))


def own_name(name: str) -> str:
    """Without the containers that the part is in."""
    return name.rpartition(".")[2]


def is_cache(value: Any) -> bool:
    """Such as transformers' DynamicCache, which a forward pass adds to."""
    return any(kind.__name__.endswith("Cache") for kind in type(value).__mro__)


def _children(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Tensor | nn.Module | type) or is_cache(value):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    if isinstance(value, SimpleNamespace) or "logits" in getattr(value, "__dict__", ()):
        return dict(vars(value))
    return None


def _name_of(container: str, key: Any) -> str:
    if isinstance(key, str):
        return f"{container}.{key}"
    return f"{container}[{key}]"
