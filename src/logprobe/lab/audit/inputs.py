"""Choose the inputs to change: all that run along the output's time."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from logprobe.core.errors import LogprobeError
from logprobe.lab.audit import roles
from logprobe.lab.audit.documents import marks_documents
from logprobe.lab.audit.encoders import is_declared_source, source_evidence
from logprobe.lab.audit.example import Example, can_change, read_example
from logprobe.lab.audit.lengths import UNCLEAR, Shorter, axes_like, is_square_mask, is_usual_for_time, no_time_axis
from logprobe.lab.audit.padding import real_positions
from logprobe.lab.audit.parts import is_cache
from logprobe.lab.audit.subject import Subject
from logprobe.nn.masking import IGNORED


@dataclass(frozen=True)
class Inputs:
    lead: Example  # the first that runs along the output's time
    sources: list[str]
    doubtful: list[str]  # those that may be sources too


def find_lead(subject: Subject, first: Example, shape: torch.Size, time_dim: int, batch_dim: int | None) -> Inputs:
    """Set the sources aside, in a model whose main output has this shape."""
    names = roles.in_order(first.arguments)
    sources = [name for name in names if is_declared_source(name, first)]
    candidates = []
    for name in names:
        if name not in sources and (example := _readable(first, name, time_dim, batch_dim)):
            candidates.append(example)
    target = _labels_as_target(first, shape, time_dim, batch_dim)
    fitting = [example for example in candidates if example.length in shape]
    doubtful = []
    if len(candidates) > 1 or target is not None:
        evidence = {example.name: source_evidence(subject, example, shape) for example in fitting}
        doubtful = [name for name, found in evidence.items() if found.may_be_source]
        sources += [name for name, found in evidence.items() if found.is_source]
    aligned = [example for example in fitting if example.name not in sources]
    lead = next(iter(aligned), target or first)
    sources = [name for name in sources if name != lead.name]
    if lead.name != first.name and first.name not in sources:
        sources.append(first.name)
    lead = replace(lead, real=real_positions(lead, sources), may_be_source=lead.name in doubtful)
    return Inputs(lead, sources, doubtful)


def other_inputs(inputs: Inputs, shorter: Shorter | None) -> tuple[list[Example], dict[str, str]]:
    """An example for each further input that is to be changed, and for each of the rest the reason why not."""
    lead = inputs.lead
    examples = []
    untried = {}
    for name, part in lead.arguments.parts.items():
        if name == lead.name or not (hasattr(part, "shape") or is_cache(part)):
            continue
        found = _example_or_reason(inputs, name, part, shorter)
        if isinstance(found, str):
            untried[f"input {name}"] = found
        else:
            examples.append(found)
    return examples, untried


def _readable(first: Example, name: str, time_dim: int, batch_dim: int | None) -> Example | None:
    try:
        return read_example(first.arguments, name, time_dim, batch_dim)
    except LogprobeError:
        return None


def _labels_as_target(first: Example, shape: torch.Size, time_dim: int, batch_dim: int | None) -> Example | None:
    """If all else is a source, the decoder reads the labels. Those that the loss skips become ids."""
    if first.name in roles.DECODER_INPUTS or "labels" not in first.arguments.tensors:
        return None
    example = _readable(first, "labels", time_dim, batch_dim)
    if example is None or example.length not in shape:
        return None
    return example.with_tensors({"labels": example.tensor.masked_fill(example.tensor == IGNORED, 0)})


def _example_or_reason(inputs: Inputs, name: str, part: Any, shorter: Shorter | None) -> Example | str:
    lead = inputs.lead
    if name in inputs.sources:
        return roles.A_SOURCE
    if is_cache(part):
        return roles.A_CACHE
    if reason := roles.why_kept(name):
        return reason
    if not isinstance(part, torch.Tensor):
        return "not a tensor"
    axes = axes_like(lead, part)
    if axes is None or (shorter is not None and name in shorter.fixed):
        return no_time_axis(lead)
    if is_square_mask(part, lead):
        return roles.A_MASK
    if shorter is None and not is_usual_for_time(axes.time, part, lead):
        return UNCLEAR
    if not can_change(part):
        return "holds NaN, infinite or complex values"
    example = replace(lead, name=name, axes=axes, separator=None, may_be_source=name in inputs.doubtful)
    if len(example.values) != len(lead.values):
        if lead.real is not None:
            return "shared by rows that are padded differently"
        return replace(example, documents=None)
    if lead.documents is not None and marks_documents(example.values, lead.documents):
        return "marks the documents"
    return example
