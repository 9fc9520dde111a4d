"""The likely fix for each kind of leak, by the kind of layer that it arises in."""

import re

from torch import nn

from logprobe.lab.audit.sources import is_encoder_decoder, sees_both_ways

_BATCH_NORM = (
    "BatchNorm pools its statistics over the batch and over time. Use nn.LayerNorm or nn.RMSNorm over the features."
)
FOR_PADDING = (
    "Pass the mask to every layer that mixes positions, or pad on the right, where a causal model can't see it."
)
FOR_FLOAT_MASK = (
    "Attention is given a float mask of ones and zeros. That is added to the scores, and hides nothing. Only torch's "
    "fast path, in evaluation mode without gradients, reads it as boolean. Use -inf where a position is hidden and 0 "
    "elsewhere, as nn.Transformer.generate_square_subsequent_mask(T) does for the future."
)
FOR_GRADIENTS = (
    "The model takes another path here. Look for code that asks torch.is_grad_enabled() or requires_grad, and for a "
    "float mask of ones and zeros, which only torch's fast path reads as boolean: use -inf and 0."
)
FOR_ENCODER = (
    "The changed input reaches the encoder, which sees all of its source by design: leave the encoder as it is. Give "
    "the source and the target as separate arguments, so that only the decoder's is changed. If training really "
    "feeds the target to the encoder, that is the leak."
)
FOR_MASKED_MODEL = (
    "An encoder such as BERT sees both ways by design, so to encode or fill in masks nothing needs to change. "
    "To predict the next token, use a causal model, or train this one as a decoder, with is_decoder=True."
)
_ATTENTION = "Att(entio)?n|Transformer"
_FOR_FUTURE = {
    "BatchNorm": _BATCH_NORM,
    "Norm": "This norm takes its statistics over time. Normalise each position's features alone: nn.LayerNorm(width).",
    "Conv": "Pad on the left only: padding=0, and F.pad(x, (dilation * (kernel_size - 1), 0)) before the convolution.",
    "Pool": "The pool spans later positions. Pad on the left only, or use a running mean or maximum.",
    "RNN|LSTM|GRU": "Set bidirectional=False, and check that batch_first matches the input.",
    _ATTENTION: (
        "Give attention a causal mask: is_causal=True, or -inf wherever torch.ones(T, T).triu(diagonal=1) is set, "
        "before the softmax. If it has a mask, check that diagonal, and that heads are split and merged with a "
        "transpose: a reshape alone mixes positions. An encoder such as BERT sees both ways by design."
    ),
    "Softmax": "The softmax takes in later positions. Check its dim, and set those to -inf before it, not to 0 after.",
    "Linear": (
        "This layer mixes all positions, as after flattening. Use lp.nn.CausalLinear or lp.nn.CausalMLP. "
        "Masking the logits can't help: the future is already in them."
    ),
}


def for_future(layer: nn.Module | None, reach: int) -> str:
    if kind := _kind(layer):
        return _FOR_FUTURE[kind]
    if reach == 1:
        suspects = "a shift, slice or mask that is off by one"
    else:
        suspects = "a mean, norm, flip or reshape over time, or attention without a causal mask"
    return f"Look in the forward code for {suspects}. lp.nn.mask_future makes any model causal, at a pass a position."


def for_batch(layer: nn.Module | None, mixes_time: bool) -> str:
    if "BatchNorm" in type(layer).__name__:
        return _BATCH_NORM
    fix = "Look for a statistic over the batch, a view that should be a transpose, or a wrong batch_first."
    if not mixes_time:
        fix += " No output depends on another position: are time_dim and batch_dim swapped?"
    return fix


def for_documents(layer: nn.Module | None, roots: list[nn.Module]) -> str:
    if "BatchNorm" in type(layer).__name__:
        return _BATCH_NORM
    if not may_attend(layer):
        return "This layer carries one document into the next. Start it afresh at each, or give each a row of its own."
    block_mask = "a mask that lets a position see only its own document"
    if any(hasattr(module, "name_or_path") for module in _modules(roots)):
        return (
            "transformers keeps documents apart only if position_ids restart at each, with use_cache=False and no "
            "attention_mask, and only in some architectures. An end token alone does nothing. "
            f"Otherwise give {block_mask}, in four dimensions, or give each document a row of its own."
        )
    return f"Give every attention layer {block_mask}, and start any recurrence or convolution afresh at each."


def for_labels(offset: int, is_shifted: bool, roots: list[nn.Module]) -> str:
    """`is_shifted` says that the model's own loss was seen to shift them."""
    if offset > 0:
        return "The labels are in the future, as they should be. Stop the model from seeing it."
    if is_shifted:
        return "The model's loss shifts the labels itself. Give it the input's own ids: labels = input_ids."
    if any(map(is_encoder_decoder, _modules(roots))):
        return "Leave the labels as they are, and leave out decoder_input_ids: the model makes them from the labels."
    if any(map(sees_both_ways, _modules(roots))):
        return "A masked model's labels are not shifted. Hide the tokens that it is to predict: lp.nn.mask_tokens."
    return (
        "If your loss shifts the labels itself, as those of most transformers models do, change nothing in training, "
        "and give the audit the shifted labels. If not, shift them, so that each is the next input: "
        "inputs = ids[:-1], labels = ids[1:] along time."
    )


def unless_a_source(name: str, fix: str) -> str:
    return (
        f"If {name} is a source that the model may see whole, nothing is wrong: give it another length than the "
        f"output's, or audit a function that holds it fixed. If it runs along the output's time: {fix}"
    )


def may_attend(layer: nn.Module | None) -> bool:
    return _kind(layer) in (_ATTENTION, None)


def is_in_masked_model(layer: nn.Module | None, roots: list[nn.Module]) -> bool:
    modules = _modules(roots)
    if any(map(is_encoder_decoder, modules)):
        return False
    return layer in _modules([module for module in modules if sees_both_ways(module)])


def _kind(layer: nn.Module | None) -> str | None:
    names = [kind.__name__ for kind in type(layer).__mro__]
    return next((pattern for name in names for pattern in _FOR_FUTURE if re.search(pattern, name)), None)


def _modules(roots: list[nn.Module]) -> list[nn.Module]:
    return [module for root in roots for module in root.modules()]
