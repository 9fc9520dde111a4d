"""The likely fix for each kind of leak, by the kind of layer that it arises in."""

import re

from torch import nn

_BATCH_NORM = (
    "BatchNorm pools its statistics over the batch and over time. Use nn.LayerNorm or nn.RMSNorm over the features."
)
FOR_PADDING = (
    "Pass the mask to every layer that mixes positions, or pad on the right, where a causal model can't see it."
)
_FOR_FUTURE = {
    "BatchNorm": _BATCH_NORM,
    "Norm": "This norm takes its statistics over time. Normalise each position's features alone: nn.LayerNorm(width).",
    "Conv": "Pad on the left only: padding=0, and F.pad(x, (dilation * (kernel_size - 1), 0)) before the convolution.",
    "Pool": "The pool spans later positions. Pad on the left only, or use a running mean or maximum.",
    "RNN|LSTM|GRU": "Set bidirectional=False, and check that batch_first matches the input.",
    "Att(entio)?n|Transformer": (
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
    for kind in type(layer).__mro__:
        for pattern, fix in _FOR_FUTURE.items():
            if re.search(pattern, kind.__name__):
                return fix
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


def for_labels(offset: int) -> str:
    if offset > 0:
        return "The labels are in the future, as they should be. Stop the model from seeing it."
    return "Shift the labels, so that each is the next input: inputs = ids[:-1], labels = ids[1:] along time."
