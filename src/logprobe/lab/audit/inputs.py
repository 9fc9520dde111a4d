"""Choose the inputs to change: all that run along the output's time.

A source, such as the text to translate, is set aside. A sound model sees the whole of it, so that is never a leak.
"""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from logprobe.core.errors import LogprobeError
from logprobe.lab.audit.arguments import (
    A_CACHE,
    A_MASK,
    A_SOURCE,
    DECODER_INPUTS,
    ENCODER_INPUTS,
    ENCODER_WORDS,
    MARKS_DOCUMENTS,
    SOURCE_WORDS,
    is_cache,
    is_mask,
    leaf_name,
    name_words,
    reason_to_keep,
)
from logprobe.lab.audit.boundaries import find_unpadded, marks_documents
from logprobe.lab.audit.example import Example, can_change, read_example
from logprobe.lab.audit.model import AuditedModel
from logprobe.lab.audit.modes import AttentionRecorder
from logprobe.lab.audit.options import AuditOptions
from logprobe.nn.masking import IGNORED

UNCLEAR_TIME = "unclear which axis is time, since the model takes one length only"
NO_TIME_AXIS = "no time axis of {} positions"
_MOST_ATTEMPTS = 16
_TARGET_WORDS = {"decoder", "dec", "tgt", "trg", "target"}
_CONTEXT_WORDS = {"context", "ctx", "cond", "condition", "conditioning", "prompt", "prefix", "mem", "image", "encoded"}


@dataclass(frozen=True)
class Inputs:
    main: Example  # the first that runs along the output's time
    sources: list[str]
    doubtful: list[str]  # those that may be sources too


@dataclass(frozen=True)
class ShorterPass:
    """A pass with one position less. It shows which axes are time, where a size could equal the length by chance."""

    shapes: dict[str, torch.Size]  # of the outputs
    fixed: tuple[str, ...]  # inputs that had to keep their size


def sort_inputs(model: AuditedModel, first: Example, shape: torch.Size, options: AuditOptions) -> Inputs:
    """Find the main input and the sources of a model whose main output has this shape."""
    names = first.arguments.candidates
    sources = [name for name in names if _is_declared_source(name, first)]
    readable = [example for name in names if name not in sources and (example := _try_read(first, name, options))]
    fitting = [example for example in readable if example.length in shape]
    target = None  # if all else is a source, the decoder reads the labels
    labels = _try_read(first, "labels", options) if "labels" in first.arguments.tensors else None
    if labels and labels.length in shape and first.name not in DECODER_INPUTS:
        target = labels.with_tensors({"labels": labels.tensor.masked_fill(labels.tensor == IGNORED, 0)})
    doubtful = []
    if len(readable) > 1 or target is not None:
        evidence = {example.name: _test_source(model, example, shape) for example in fitting}
        doubtful = [name for name, found in evidence.items() if found.may_be_source]
        sources += [name for name, found in evidence.items() if found.is_source]
    main = next((example for example in fitting if example.name not in sources), target or first)
    sources = [name for name in dict.fromkeys([*sources, first.name]) if name != main.name]
    main = replace(main, unpadded=find_unpadded(main, sources), may_be_source=main.name in doubtful)
    return Inputs(main, sources, doubtful)


def other_inputs(inputs: Inputs, shorter: ShorterPass | None) -> tuple[list[Example], dict[str, str]]:
    """Return an example for each further input that is to be changed, and for each of the rest the reason why not."""
    found = {
        f"input {name}": _example_or_reason(inputs, name, leaf, shorter)
        for name, leaf in inputs.main.arguments.leaves.items()
        if name != inputs.main.name and (hasattr(leaf, "shape") or is_cache(leaf))
    }
    untried = {name: each for name, each in found.items() if isinstance(each, str)}
    return [each for each in found.values() if isinstance(each, Example)], untried


def run_shorter(model: AuditedModel, example: Example) -> ShorterPass | None:
    """Run the model on one position less. Return None if it takes one length only."""
    cut = {example.name: _drop_last(example.tensor, example.axes.time)}
    others = {}
    for name, tensor in example.arguments.tensors.items():
        if name != example.name and (axes := example.axes_of(tensor)):
            others[name] = tensor[..., :-1, :-1] if example.is_square_mask(tensor) else _drop_last(tensor, axes.time)
    choices = [fixed for count in range(3) for fixed in combinations(others, count)]
    for fixed in choices[:_MOST_ATTEMPTS]:
        changed = {name: tensor for name, tensor in others.items() if name not in fixed}
        if (returned := model.try_run(example.with_tensors(cut | changed))) is not None:
            return ShorterPass(returned.shapes, fixed)
    return None


def _drop_last(tensor: Tensor, dim: int) -> Tensor:
    return tensor.narrow(dim, 0, tensor.shape[dim] - 1)


def _try_read(first: Example, name: str, options: AuditOptions) -> Example | None:
    try:
        return read_example(first.arguments, name, options.time_dim, options.batch_dim)
    except LogprobeError:
        return None


def _example_or_reason(inputs: Inputs, name: str, leaf: Any, shorter: ShorterPass | None) -> Example | str:
    main = inputs.main
    if name in inputs.sources:
        return A_SOURCE
    if is_cache(leaf):
        return A_CACHE
    if reason := reason_to_keep(name):
        return reason
    if not isinstance(leaf, Tensor):
        return "not a tensor"
    axes = main.axes_of(leaf)
    if axes is None or (shorter is not None and name in shorter.fixed):
        return NO_TIME_AXIS.format(main.length)
    if main.is_square_mask(leaf):
        return A_MASK
    if shorter is None and not main.is_usual_time_axis(axes.time, leaf):
        return UNCLEAR_TIME
    if not can_change(leaf):
        return "holds NaN, infinite or complex values"
    example = replace(main, name=name, axes=axes, separator=None, may_be_source=name in inputs.doubtful)
    if example.n_rows != main.n_rows:
        if main.unpadded is not None:
            return "shared by rows that are padded differently"
        return replace(example, documents=None)
    if main.documents is not None and marks_documents(example.values, main.documents):
        return MARKS_DOCUMENTS
    return example


def _is_declared_source(name: str, first: Example) -> bool:
    """Say whether transformers' names, whose meaning is fixed, make this input a source."""
    if name.startswith(("encoder_outputs", "encoder_hidden_states")):
        return name != first.name
    return leaf_name(first.name) in DECODER_INPUTS and leaf_name(name) in ENCODER_INPUTS


class _Evidence(NamedTuple):
    is_source: bool
    may_be_source: bool = False


def _test_source(model: AuditedModel, example: Example, shape: torch.Size) -> _Evidence:
    """Find out whether an input is a source, by shortening it alone, in a model whose main output has this shape.

    A source can have a length of its own. So can an input that is wrongly averaged over time, so there must be a
    second sign: a name, an encoder beside a decoder, or attention from the output's positions to its own.
    """
    words = name_words(example.name)
    masks = {name: mask for name, mask in example.arguments.tensors.items() if is_mask(name)}
    cut = {example.name: _drop_last(example.tensor, example.axes.time)}
    cut_masks = [{name: mask[..., :-1]} for name, mask in masks.items() if mask.shape[-1:] == (example.length,)]
    for cut_mask in [{}, *cut_masks]:
        with AttentionRecorder() as attention:
            returned = model.try_run(example.with_tensors(cut | cut_mask))
        if returned is None:
            continue
        if returned.main.shape != shape:
            return _Evidence(is_source=False)
        is_named = words & (ENCODER_WORDS | SOURCE_WORDS | _CONTEXT_WORDS)
        is_attended = any((size, example.length - 1) in attention.sizes for size in shape if size != example.length - 1)
        has_halves = any(map(_has_encoder_and_decoder, model.roots))
        return _Evidence(bool(is_named or is_attended or has_halves), may_be_source=True)
    if not masks and run_shorter(model, example) is not None:
        return _Evidence(is_source=False)  # its length can change, but only with that of the others
    has_target = any(name_words(name) & _TARGET_WORDS for name in example.arguments.candidates if name != example.name)
    return _Evidence(bool(words & ENCODER_WORDS or (has_target and words & SOURCE_WORDS)), may_be_source=not masks)


def _has_encoder_and_decoder(root: nn.Module) -> bool:
    names = [name for name, child in root.named_children() if not isinstance(child, nn.Linear | nn.Embedding)]
    words = name_words(" ".join(names))
    return bool(words & {"encoder", "enc"} and words & {"decoder", "dec"})
