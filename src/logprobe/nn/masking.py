"""BERT's rule for hiding tokens from a masked language model in training."""

from typing import Any

import torch
from torch import Tensor

from logprobe.core.errors import LogprobeError
from logprobe.core.options import share

IGNORED = -100  # the label that torch's and transformers' losses skip


def mask_tokens(
    ids: Tensor, tokenizer: Any, *, probability: float = 0.15, generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor]:
    """Choose tokens to predict, and return (inputs, labels), both of the shape of `ids`, which is left as it is.

    Of the chosen tokens 80% become the mask token, 10% a random token, and 10% stay. `labels` holds their ids, and
    -100 elsewhere. The tokenizer's special tokens are never chosen, and never drawn as the random token. If chance
    chooses nothing in the whole batch, one token is chosen, because a mean loss over no tokens is NaN.

    Args:
        ids: Token ids, of any shape.
        tokenizer: A tokenizer of transformers that has a mask token.
        probability: The chance of each token to be chosen.
        generator: The source of chance, on any device. By default torch's global one.
    """
    if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.dtype == torch.bool:
        given = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
        raise LogprobeError(f"ids must be a tensor of integers, not {given}. Tokenize with return_tensors='pt'.")
    share("probability", probability)
    if getattr(tokenizer, "mask_token_id", None) is None:
        raise LogprobeError(
            "The tokenizer has no mask token. Use a masked model's, "
            "or add one: tokenizer.add_special_tokens({'mask_token': '[MASK]'}).",
            kind="wrong tokenizer",
        )
    device = ids.device if generator is None else generator.device
    added = [number for number, token in getattr(tokenizer, "added_tokens_decoder", {}).items() if token.special]
    special = torch.tensor([*tokenizer.all_special_ids, *added, tokenizer.mask_token_id], device=device)
    vocabulary = torch.arange(len(tokenizer), device=device)
    ordinary = vocabulary[~torch.isin(vocabulary, special)]
    if not len(ordinary):
        raise LogprobeError(
            "The tokenizer has only special tokens, so its files are probably missing. Load it again.",
            kind="wrong tokenizer",
        )

    original = ids.to(device, torch.long)
    eligible = ~torch.isin(original, special)
    choice, fate = torch.rand((2, *ids.shape), generator=generator, dtype=torch.float32, device=device)
    chosen = eligible & (choice < probability)
    if eligible.any() and not chosen.any():
        chosen = eligible & (choice == choice[eligible].min())
    random = ordinary[torch.randint(len(ordinary), ids.shape, generator=generator, device=device)]
    inputs = torch.where(chosen & (fate >= 0.9), random, original)
    inputs = inputs.masked_fill(chosen & (fate < 0.8), tokenizer.mask_token_id)
    return inputs.to(ids.device), original.masked_fill(~chosen, IGNORED).to(ids.device)
