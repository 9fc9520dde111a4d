"""A folder that holds both a whole model and an adapter, which may or may not have been merged into it."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from logprobe.core.errors import LogprobeError
from logprobe.engine.torch.forward import device_and_dtype, exact_inference, forward
from logprobe.engine.torch.hub import load_pretrained_module

Fetched = tuple[nn.Module, torch.dtype | None]

_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_NEAR = 0.25  # of the adapter's effect, which leaves room for the rounding of merged weights


def has_whole_model(name: str) -> bool:
    return Path(name).is_dir() and any(any(Path(name).glob(pattern)) for pattern in _WEIGHTS)


def fetch_once_adapted(
    folder: str, base: str, dtype: torch.dtype | str, trust_remote_code: bool, adapted: Callable[[], Fetched]
) -> Fetched:
    """Return the folder's whole model if the adapter is in it, or else `adapted()`, the adapter on its base.

    Their predictions tell which it is. Only one model is in memory at a time.
    """
    if Path(base).is_dir() and Path(base).samefile(folder):
        raise _undecided(folder, "The adapter names this very folder as its base.")
    of_whole = _predictions(_fetch_whole(folder, dtype, trust_remote_code)[0])
    try:
        tuned: Any
        tuned, stored = adapted()
    except LogprobeError as error:
        raise _undecided(folder, str(error)) from error
    of_tuned = _predictions(tuned)
    with tuned.disable_adapter():
        of_base = _predictions(tuned)
    if of_whole.shape == of_tuned.shape:
        near = _NEAR * torch.dist(of_tuned, of_base) + 1e-5 * of_tuned.norm()
        if torch.dist(of_whole, of_tuned) <= near:
            del tuned
            return _fetch_whole(folder, dtype, trust_remote_code)
        if torch.dist(of_whole, of_base) <= near:
            return tuned, stored
    raise _undecided(folder, f"The model is neither {base} nor that with the adapter.")


def _undecided(folder: str, why: str) -> LogprobeError:
    return LogprobeError(
        f"{folder} holds both a whole model and an adapter, which may or may not be merged into it. {why} "
        "To score the whole model, move adapter_config.json away. To put the adapter on it, move the adapter's files "
        f"to a folder of their own, with {folder} as base_model_name_or_path."
    )


def _fetch_whole(folder: str, dtype: torch.dtype | str, trust_remote_code: bool) -> Fetched:
    """transformers applies any adapter that it finds, so it is shown the folder without one."""
    with TemporaryDirectory(prefix="logprobe-") as view:
        for file in Path(folder).absolute().iterdir():
            if not file.name.startswith("adapter_"):
                Path(view, file.name).symlink_to(file)
        try:
            module, stored = load_pretrained_module(view, dtype, None, trust_remote_code)
        except LogprobeError as error:
            raise LogprobeError(str(error).replace(view, folder)) from error
    named: Any = module
    named.name_or_path = named.config.name_or_path = folder
    return module, stored


def _predictions(module: Any) -> torch.Tensor:
    device, _ = device_and_dtype(module)
    n_ids = min(len(module.get_input_embeddings().weight), 2000)
    ids = torch.randint(n_ids, (4, 8), generator=torch.Generator().manual_seed(0), device="cpu")
    with exact_inference(device):
        logits = forward(module, ids.to(device))
    assert logits is not None
    logits = logits.float().cpu().clamp(-1e4, 1e4)
    return logits - logits.mean(-1, keepdim=True)
