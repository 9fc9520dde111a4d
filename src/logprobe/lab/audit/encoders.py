"""Tell a source, such as the text to translate, from inputs that run along the output's own time.

A sound model sees the whole of its source, so a change to that must never count as a leak.
"""

from dataclasses import dataclass

import torch
from torch import nn

from logprobe.lab.audit import roles
from logprobe.lab.audit.attention import AttentionWatch
from logprobe.lab.audit.example import Example
from logprobe.lab.audit.lengths import shorter_pass, without_last
from logprobe.lab.audit.parts import own_name, words
from logprobe.lab.audit.sources import is_encoder_decoder
from logprobe.lab.audit.subject import Subject


@dataclass(frozen=True)
class Evidence:
    is_source: bool
    may_be_source: bool = False


def source_evidence(subject: Subject, example: Example, shape: torch.Size) -> Evidence:
    """For the input that `example` changes, in a model whose main output has this shape.

    A source can have a length of its own. So can an input that is wrongly averaged over time, so there must be a
    second sign: a name, an encoder beside a decoder, or attention from the output's positions to its own.
    """
    masks = {name: mask for name, mask in example.arguments.tensors.items() if roles.is_mask(name)}
    cut = {example.name: without_last(example.tensor, example.axes.time)}
    with_a_mask = [
        {name: without_last(mask, -1)} for name, mask in masks.items() if mask.shape[-1:] == (example.length,)
    ]
    for also in [{}, *with_a_mask]:
        with AttentionWatch() as watch:
            returned = subject.attempt(example.with_tensors(cut | also))
        if returned is None:
            continue
        if returned.main.shape != shape:
            return Evidence(is_source=False)
        is_named = bool(words(example.name) & (roles.ENCODER | roles.SOURCE | roles.CONDITION))
        is_attended = any((size, example.length - 1) in watch.sizes for size in shape if size != example.length - 1)
        return Evidence(is_named or is_attended or _has_both_halves(subject), may_be_source=True)
    if not masks and shorter_pass(subject, example) is not None:
        return Evidence(is_source=False)  # its length can change, but only with that of the others
    return Evidence(_is_named_as_source(example), may_be_source=not masks)


def is_declared_source(name: str, example: Example) -> bool:
    """By transformers' names, whose meaning is fixed."""
    if name.startswith(("encoder_outputs", "encoder_hidden_states")):
        return name != example.name
    return own_name(example.name) in roles.DECODER_INPUTS and own_name(name) in roles.ENCODER_INPUTS


def is_in_encoder(layer: nn.Module | None, roots: list[nn.Module]) -> bool:
    """Whether the layer belongs to the encoder of an encoder-decoder."""
    for module in (module for root in roots for module in root.modules()):
        halves = dict(module.named_children())
        if not {"encoder", "decoder"} <= set(halves):
            continue
        attends = any(isinstance(part, nn.TransformerDecoderLayer) for part in halves["decoder"].modules())
        if (is_encoder_decoder(module) or attends) and layer in set(halves["encoder"].modules()):
            return True
    return False


def _is_named_as_source(example: Example) -> bool:
    others = [name for name in roles.in_order(example.arguments) if name != example.name]
    has_target = any(words(name) & roles.DECODER for name in others)
    return bool(words(example.name) & roles.ENCODER or (has_target and words(example.name) & roles.SOURCE))


def _has_both_halves(subject: Subject) -> bool:
    for root in subject.roots:
        halves = [name for name, child in root.named_children() if not isinstance(child, nn.Linear | nn.Embedding)]
        found = words(" ".join(halves))
        if found & {"encoder", "enc"} and found & {"decoder", "dec"}:
            return True
    return False
