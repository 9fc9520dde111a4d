"""Find the padding in an example's rows, and the documents that are packed in them."""

from typing import Any

import torch
from torch import Tensor

from logprobe.core.errors import LogprobeError
from logprobe.lab.audit.arguments import (
    DOCUMENT_IDS,
    ENCODER_INPUTS,
    ENCODER_WORDS,
    POSITION_IDS,
    SOURCE_WORDS,
    as_tensor,
    leaf_name,
    name_words,
)
from logprobe.lab.audit.example import Example

_ADVICE = "Give each position the number of its document, such as [[0, 0, 0, 1, 1]]. For an end token, use separator."


def find_unpadded(example: Example, sources: list[str]) -> Tensor | None:
    """Return [row, position], false at padding, or None if nothing is padded. The masks of `sources` don't count."""
    size = example.values.shape[:2]
    ndim = 1 if example.axes.batch is None else 2
    for name, mask in example.arguments.tensors.items():
        if mask.ndim != ndim or masks_a_source(name, sources):
            continue
        if leaf_name(name) in ("attention_mask", "decoder_attention_mask"):  # transformers: 0 at padding
            unpadded = example.axes.leading().to_standard(mask != 0)
            if unpadded.shape != size:
                unpadded = unpadded.T
        elif name.endswith("key_padding_mask"):  # torch: set at padding, and batch first in either layout
            unpadded = torch.atleast_2d(mask == 0)
        else:
            continue
        if unpadded.shape == size and not unpadded.all():
            if unpadded.sum(1).max() < 2:
                wording = "{name} leaves no row with two positions that aren't padding. Is it inverted?"
                raise LogprobeError(wording, kind="all padding", name=name)
            return unpadded.cpu()
    return None


def masks_a_source(mask: str, sources: list[str]) -> bool:
    if leaf_name(mask) == "attention_mask":
        return any(leaf_name(name) in ENCODER_INPUTS or "encoder_outputs" in name for name in sources)
    if any(name_words(leaf_name(name)) & name_words(leaf_name(mask)) for name in sources):
        return True
    return bool(sources and name_words(mask) & (ENCODER_WORDS | SOURCE_WORDS))


def find_documents(example: Example, documents: Any, separator: int | None) -> Tensor | None:
    """Return each position's document, numbered from 0 in each row and -1 for none; or None if nothing marks any."""
    if documents is not None and separator is not None:
        raise LogprobeError("documents and separator both say where documents end. Give one.", kind="conflict")
    if documents is not None:
        found = _renumber(example, _align_ids(example, documents))
        option, problem = "documents", f"documents puts no two documents in one row. {_ADVICE}"
    elif separator is not None:
        found = _renumber(example, _split_at(example, separator))
        option = "separator"
        problem = f"No row of the example has text on both sides of separator={separator}. Put it between two texts."
    else:
        return _documents_in_arguments(example)
    if found is None:
        raise LogprobeError(problem, kind="one document", option=option)
    return found


def marks_documents(values: Tensor, documents: Tensor) -> bool:
    """Say whether an input follows from the documents' bounds, as their ids, positions and flags at their ends do."""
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


def _align_ids(example: Example, documents: Any) -> Tensor:
    ids = as_tensor(documents, "documents").cpu()
    if ids.shape in ((example.length,), (1, example.length)):  # the same in every row
        return ids.expand(example.values.shape[:2])
    ids = example.align(ids, "documents", _ADVICE)
    if ids.ndim != 2:
        wording = f"documents has {ids.ndim} axes, as a mask has. {_ADVICE}"
        raise LogprobeError(wording, kind="wrong shape", option="documents")
    return ids


def _split_at(example: Example, separator: int) -> Tensor:
    if example.values.ndim != 2:
        wording = f"separator is a token id, but the input of shape {example.shape} isn't ids. Use documents."
        raise LogprobeError(wording, kind="not ids", option="separator")
    ends = (example.values.cpu() == separator).long()
    ids = ends.cumsum(1) - ends
    after_another = torch.nn.functional.pad(ends, (1, -1), value=1)
    return ids.masked_fill((ends & after_another).bool(), -1)  # no text, as when the end token also pads


def _documents_in_arguments(example: Example) -> Tensor | None:
    for name, tensor in example.arguments.tensors.items():
        if leaf_name(name) not in POSITION_IDS | DOCUMENT_IDS:
            continue
        try:
            ids = _align_ids(example, tensor)
        except LogprobeError:  # they are of another length, or have more axes, as for images
            continue
        if leaf_name(name) in POSITION_IDS:
            # A document begins where the ids fall to their least and count on. Those of padding don't count on.
            counts_on = ids.diff(append=ids[:, -1:] + 1) == 1
            ids = ((ids == ids.min()) & counts_on & (ids.cummax(1).values > ids)).cumsum(1)
        if (found := _renumber(example, ids)) is not None:
            return found
    return None


def _renumber(example: Example, ids: Tensor) -> Tensor | None:
    """Number the documents of each row from 0. Return None if no row has two."""
    counted = ids >= 0 if example.unpadded is None else (ids >= 0) & example.unpadded
    numbers = torch.full_like(counted, -1, dtype=torch.long)
    for row, kept in enumerate(counted):
        numbers[row, kept] = ids[row, kept].unique(return_inverse=True)[1]
    return numbers if numbers.max() > 0 else None
