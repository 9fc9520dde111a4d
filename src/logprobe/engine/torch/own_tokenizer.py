"""A tokenizer that the user gives, checked against the one that the model came with."""

import math
import os
from contextlib import suppress

import torch
from torch import nn

from logprobe.core.errors import LogprobeError
from logprobe.engine.protocol import Kind
from logprobe.engine.tokenizers import check_same_tokens
from logprobe.engine.torch.backend import TorchBackend
from logprobe.engine.torch.forward import device_and_dtype, exact_inference, forward
from logprobe.engine.torch.hub import commit_of, load_pretrained_tokenizer
from logprobe.engine.torch.twin import shared_copy
from logprobe.inputs.tokens.vocabulary import Vocabulary

_TRIAL = "It was one of the first times that they had been able to go to the city, and they did not want to leave."
_TRAINED = 0.75  # of the cost of a guess, which a model that knows a tokenizer stays below
_CLEARLY = 1.25  # times the cost


def check_tokenizer(
    backend: TorchBackend, kind: Kind | None, own_at: tuple[str | None, str | None], trusted: bool
) -> None:
    """Refuse the back end's tokenizer if its ids mean other tokens than those of the tokenizer at `own_at`.

    A module may have been trained anew and kept only a name, so its weights must also prefer that name's tokenizer.
    """
    name, revision = own_at
    given = backend.vocabulary
    if name is None or not (backend.is_as_stored or _is_worth_comparing(name, given)):
        return
    try:
        own = Vocabulary(load_pretrained_tokenizer(name, revision, trusted))
    except LogprobeError:  # it has none, which is a reason to give one
        return
    try:
        check_same_tokens(given, own, backend.name)
    except LogprobeError:
        if backend.is_as_stored or _prefers(backend.module, kind, own, given):
            raise


def _is_worth_comparing(name: str, given: Vocabulary) -> bool:
    """The hub is not asked about a name that the module never came from, such as that of a deleted folder."""
    with suppress(ValueError):  # which a path raises, as no name on the hub
        return name != given.tokenizer.name_or_path and (os.path.isdir(name) or commit_of(name, None) is not None)
    return False


def _prefers(module: nn.Module, kind: Kind | None, own: Vocabulary, given: Vocabulary) -> bool:
    """Say whether the module reads plain English well in its own tokens, and clearly worse in the given ones."""
    costs = _costs(module, kind, own)
    if costs is None or not costs.mean() < _TRAINED * math.log(own.size):
        return False
    other = _costs(module, kind, given)
    return other is not None and bool(other.sum() > _CLEARLY * costs.sum())


def _costs(module: nn.Module, kind: Kind | None, vocabulary: Vocabulary) -> torch.Tensor | None:
    """Return the nats of the trial's tokens after the first, or None if the module can't be tried."""
    device, _ = device_and_dtype(module)
    with suppress(Exception), exact_inference(device):  # a tokenizer or a module of any make may refuse the trial
        text = vocabulary.tokenize([_TRIAL]).ids.tolist()
        ids = torch.tensor([*vocabulary.prefix, *text, *vocabulary.suffix], device=device)
        highest = max(int(ids.max()), (vocabulary.mask_id or 0) * (kind == "masked"))
        if highest >= module.get_input_embeddings().weight.shape[0]:  # type: ignore[operator]
            return torch.tensor([math.inf])
        places = torch.arange(1, len(text), device=device) + len(vocabulary.prefix)
        if kind == "masked":
            rows = torch.arange(len(places), device=device)
            inputs = ids.repeat(len(rows), 1).index_put((rows, places), torch.tensor(vocabulary.mask_id, device=device))
            read = (rows, places)
        else:
            inputs, read = ids[None], (torch.zeros_like(places), places - 1)
        if kind != "encoder-decoder" and (logits := forward(shared_copy(module), inputs)) is not None:
            return nn.functional.cross_entropy(logits[read].float().cpu(), ids[places].cpu(), reduction="none")
    return None
