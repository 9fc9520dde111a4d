"""Which document each position belongs to, in rows that pack several."""

from typing import Any

import torch
from torch import Tensor

from logprobe.core.errors import LogprobeError
from logprobe.lab.audit import roles
from logprobe.lab.audit.arguments import as_tensor
from logprobe.lab.audit.example import Example
from logprobe.lab.audit.parts import own_name

_WANTED = "Give each position the number of its document, such as [[0, 0, 0, 1, 1]]. For an end token, use separator."


def read_documents(example: Example, documents: Any, separator: int | None) -> Tensor | None:
    """[row, position], numbered from 0 in each row, and -1 for none. None if nothing marks any."""
    if documents is not None and separator is not None:
        raise LogprobeError("documents and separator both say where documents end. Give one.")
    if documents is not None:
        found = _numbered(example, _given(example, documents))
        problem = f"documents puts no two documents in one row. {_WANTED}"
    elif separator is not None:
        found = _numbered(example, _by_separator(example, separator))
        problem = f"No row of the example has text on both sides of separator={separator}. Put it between two texts."
    else:
        return _from_arguments(example)
    if found is None:
        raise LogprobeError(problem)
    return found


def marks_documents(values: Tensor, documents: Tensor) -> bool:
    """Whether an input follows from the documents' bounds, as their ids, positions and flags at their ends do."""
    values = values.cpu().flatten(0, 1).reshape(documents.numel(), -1).double()
    if values.shape[1] > 1 or len(values.unique()) == 1:
        return False
    starts = documents.diff(prepend=documents[:, :1]) != 0
    ends = documents.diff(append=documents[:, -1:]) != 0
    places = torch.ones_like(documents).cumsum(1) - 1
    offsets = places - (places * starts).cummax(1).values
    numbers = (offsets == 0).flatten().cumsum(0)
    for key in (numbers, offsets, starts, ends, (offsets == 0).roll(-1, 1)):
        pairs = torch.cat([key.reshape(-1, 1).double(), values], 1)
        if len(pairs.unique(dim=0)) == len(key.unique()):
            return True
    return False


def _given(example: Example, documents: Any) -> Tensor:
    ids = as_tensor(documents, "documents").cpu()
    if ids.shape in ((example.length,), (1, example.length)):  # the same in every row
        return ids.expand(example.values.shape[:2])
    ids = example.by_position(ids, "documents", _WANTED)
    if ids.ndim != 2:
        raise LogprobeError(f"documents has {ids.ndim} axes, as a mask has. {_WANTED}")
    return ids


def _by_separator(example: Example, separator: int) -> Tensor:
    if example.values.ndim != 2:
        raise LogprobeError(
            f"separator is a token id, but the input of shape {example.shape} isn't ids. Use documents."
        )
    ends = (example.values.cpu() == separator).long()
    ids = ends.cumsum(1) - ends
    after_another = torch.nn.functional.pad(ends, (1, -1), value=1)
    return ids.masked_fill((ends & after_another).bool(), -1)  # no text, as when the end token also pads


def _from_arguments(example: Example) -> Tensor | None:
    for name, tensor in example.arguments.tensors.items():
        if own_name(name) not in roles.POSITIONS | roles.DOCUMENTS:
            continue
        try:
            ids = _given(example, tensor)
        except LogprobeError:  # they are of another length, or have more axes, as for images
            continue
        if own_name(name) in roles.POSITIONS:
            ids = _restarts(ids).cumsum(1)
        if (found := _numbered(example, ids)) is not None:
            return found
    return None


def _restarts(positions: Tensor) -> Tensor:
    """Where position ids fall to their least and count on from there. Those of padding don't count on."""
    counts_on = positions.diff(append=positions[:, -1:] + 1) == 1
    return (positions == positions.min()) & counts_on & (positions.cummax(1).values > positions)


def _numbered(example: Example, ids: Tensor) -> Tensor | None:
    """None if no row has two."""
    counted = ids >= 0
    if example.real is not None:
        counted = counted & example.real
    numbers = torch.full_like(counted, -1, dtype=torch.long)
    for row, kept in enumerate(counted):
        numbers[row, kept] = ids[row, kept].unique(return_inverse=True)[1]
    if numbers.max() < 1:
        return None
    return numbers
