"""Choose the length of a trial for leaks that need a long row, such as those within whole blocks of 64 tokens."""

import torch
from torch import nn

_LEAST = 256  # positions are tried whatever they cost
_MOST = 4096  # is the length of scoring's windows in a model without a limit
_GUESS = 512
_MOST_NUMBERS = 2**26  # in the input or the output of one pass


def n_weights(*modules: nn.Module) -> int:
    return max(1, sum(weight.numel() for module in modules for weight in module.parameters()))


def leak_trial_lengths(limit: int | None, affordable: int, width: int, device: torch.device) -> list[int]:
    """Return the lengths to try, longest first, until the model takes one.

    `limit` is the model's own, `affordable` is the most positions that there is time for, and `width` is how many
    numbers a position has.
    """
    if limit is None and device.type == "cuda":  # an index past a table of positions would end the process's use of it
        return []
    most = min(max(_LEAST, min(affordable, _MOST_NUMBERS // width)), _MOST, 4 * _MOST_NUMBERS // width)
    first = min(limit or _GUESS, most)
    powers = [2**power for power in reversed(range(first.bit_length()))]
    if first == limit and first not in powers:
        return [first, *powers]
    return powers


def leak_trial_cuts(length: int) -> list[int]:
    """Return positions from which to change a row, with the most telling first.

    A leak shows when the cut falls between the position that reads and the one that is read. So the first cuts lie
    inside the first and the last block, whatever a block's size, and the next ones on the borders of blocks.
    """
    borders = [2**power for power in (6, 7, 8, 9, 10, 11, 5)]
    cuts = [11, length - 3, length // 2 + 5, *borders, length - 1]
    return [cut for cut in dict.fromkeys(cuts) if 0 < cut < length]
