"""Models by name, `file.py:factory` or a hub name or folder, and an example for those that say what they take."""

import importlib.util
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.models.auto import modeling_auto

from logprobe.core.errors import LogprobeError, first_line
from logprobe.engine.protocol import Model, backend_of
from logprobe.engine.torch.adapters import find_adapter, load_adapted_module
from logprobe.engine.torch.architecture import context_length, text_config
from logprobe.engine.torch.loading import move_module, parse_dtype, resolve_device
from logprobe.engine.torch.modules import forward_arguments as named_by
from logprobe.engine.torch.pretrained import load_pretrained_module
from logprobe.nn.layers import check_axis

_ARGUMENTS = ("model", "example", "time_dim", "batch_dim", "labels", "documents", "separator", "training")
_LENGTH = 32
_LENGTH_KEYS = ("context_length", "max_length", "max_seq_len")  # not block_size, which may be that of a chunk


def is_factory(name: str) -> bool:
    return name.endswith(".py") or name.rpartition(":")[0].endswith(".py")


def from_hub(
    name: str,
    *,
    device: str | None = None,
    dtype: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> torch.nn.Module:
    """Not through `load`, which refuses the very models that an audit is for."""
    target = resolve_device(device)
    name = os.path.expanduser(name)
    if (adapter := find_adapter(name, revision)) is not None:
        return move_module(load_adapted_module(adapter, parse_dtype(dtype), trust_remote_code)[0], target)
    module = load_pretrained_module(name, parse_dtype(dtype), revision, trust_remote_code)[0]
    return move_module(module, target)


def is_encoder_decoder(model: Any) -> bool:
    """Of transformers, and whole: either half has the same config."""
    is_declared = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    return is_declared and isinstance(model, torch.nn.Module) and "decoder_input_ids" in named_by(model)


def sees_both_ways(module: torch.nn.Module) -> bool:
    """Whether it is an encoder of transformers', such as BERT or the first half of T5."""
    config = getattr(module, "config", None)
    if not hasattr(module, "name_or_path") or getattr(config, "is_decoder", False):
        return False
    kinds = {*modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, "t5", "mt5", "umt5", "longt5"}
    return getattr(config, "model_type", None) in kinds


def from_factory(name: str) -> dict[str, Any]:
    """Run the file and call the factory. The result is arguments of `audit`."""
    file, _, function = (name, "", "") if name.endswith(".py") else name.rpartition(":")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise LogprobeError(f"There is no file {file}. Check the path.")
    if not function:
        raise LogprobeError(f"Name the function in {file} that builds the model, as in {file}:build.")
    spec = importlib.util.spec_from_file_location(f"_audited_{path.stem}", path)
    assert spec is not None and spec.loader is not None  # noqa: PT018
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # as for a script, so that it can import the files beside it
    try:
        spec.loader.exec_module(module)
        found = hasattr(module, function)
        made = getattr(module, function)() if found else None
    except (Exception, SystemExit) as error:  # the user's code raises what it likes
        raise LogprobeError(
            f"{name} failed: {type(error).__name__}: {first_line(error)}. The factory must take no arguments, and "
            "code that is only for running the file belongs under if __name__ == '__main__'."
        ) from error
    finally:
        sys.path.remove(str(path.parent))
    if not found:
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == spec.name]
        raise LogprobeError(f"{file} has no {function}. Name one of its functions: {', '.join(own) or 'it has none'}.")
    if isinstance(made, tuple) and len(made) in (2, 3):
        made = dict(zip(("model", "example", "labels"), made, strict=False))
    arguments = dict(made) if isinstance(made, Mapping) else {"model": made}
    model = arguments.get("model")
    is_model = callable(model) or isinstance(model, Model)
    if not is_model or not set(arguments) <= set(_ARGUMENTS):
        raise LogprobeError(
            f"{name} must return a model, or (model, example), or (model, example, labels), "
            f"or a dict with some of the keys {', '.join(_ARGUMENTS)}."
        )
    return arguments


def trial_ids(model: Any, length: int | None, seed: int, n_rows: int = 2, separator: int | None = None) -> Tensor:
    """Random ids of shape [n_rows, length], for a model that knows its vocabulary."""
    if isinstance(model, Model):
        size = backend_of(model).vocabulary.size
        limit = model.context_length
    elif (size := _n_ids(model)) > 1:
        limit = stated_length(model, [model])
    else:
        raise LogprobeError(
            "The audit needs an example of this model's input, such as torch.randint(100, (2, 16)). On the command "
            "line, have the factory return (model, example), or give --shape and, for ids, --vocabulary."
        )
    if length is not None and limit is not None and length > limit:
        raise LogprobeError(f"The model takes at most {limit:,} positions. Choose a shorter length.")
    if separator is not None and not 0 <= separator < size:
        raise LogprobeError(f"separator={separator} is not among the model's {size:,} ids. Give its end token's.")
    shape = n_rows, length or min(_LENGTH, limit or _LENGTH)
    # Special tokens are at the ends of a vocabulary.
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(size // 8, size - size // 8, shape, generator=generator, device="cpu")
    return separated(ids, separator, time_dim=1)


def _n_ids(model: Any) -> int:
    """By the config, or else by the module's first table of embeddings. It is 0 for a model that has neither."""
    if isinstance(size := getattr(text_config(model), "vocab_size", None), int):
        return size
    layers = model.modules() if isinstance(model, torch.nn.Module) else ()
    return next((layer.num_embeddings for layer in layers if isinstance(layer, torch.nn.Embedding)), 0)


def stated_length(model: Any, roots: list[torch.nn.Module]) -> int | None:
    """Return the most positions that the model, or the modules that a function calls, say that they take."""
    if isinstance(model, Model):
        return model.context_length
    own = [getattr(root, key, None) for root in roots for key in _LENGTH_KEYS]
    stated = [*map(context_length, roots), *own]
    return min((length for length in stated if type(length) is int and length > 1), default=None)


def separated(ids: Tensor, separator: int | None, time_dim: int) -> Tensor:
    """Random ids as three documents, if there is a token to end them."""
    if separator is None:
        return ids
    ids = ids.clone()
    by_position = ids.movedim(check_axis("time_dim", time_dim, ids), 0)
    by_position[_starts(len(by_position)) - 1] = separator
    return ids


def packed(ids: Tensor) -> dict[str, Any]:
    """Ids of [row, position] as three documents, in the one way that makes transformers keep them apart."""
    positions = torch.arange(ids.shape[1], device="cpu")
    for start in _starts(ids.shape[1]):
        positions[start:] -= int(positions[start])
    return {"input_ids": ids, "position_ids": positions.expand_as(ids), "use_cache": False}


def _starts(length: int) -> Tensor:
    if length < 6:
        raise LogprobeError(f"{length} positions are too few for three documents. Give 6 or more.")
    return torch.tensor([length // 3, 2 * length // 3], device="cpu")
