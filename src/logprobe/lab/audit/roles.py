"""What the name of an input or output says about it."""

from logprobe.lab.audit.arguments import Arguments
from logprobe.lab.audit.parts import own_name, words

ENCODER = {"memory", "encoder", "enc"}
SOURCE = {"src", "source"}
DECODER = {"decoder", "dec", "tgt", "trg", "target"}
CONDITION = {"context", "ctx", "cond", "condition", "conditioning", "prompt", "prefix", "mem", "image", "encoded"}
POSITIONS = {"position_ids", "positions", "pos_ids", "cache_position", "decoder_position_ids"}
DOCUMENTS = {"document_ids", "doc_ids", "seq_idx"}
DECODER_INPUTS = ("decoder_input_ids", "decoder_inputs_embeds")
ENCODER_INPUTS = ("input_ids", "inputs_embeds", "input_features", "input_values", "pixel_values")

A_SOURCE = "a source, which may be seen whole"
A_MASK = "a mask"
A_CACHE = "a cache"
_CACHES = {"cache", "caches", "presents", "mems"}


def is_mask(name: str) -> bool:
    return bool(words(name) & {"mask", "masks"})


def why_kept(name: str) -> str | None:
    """Why an input of this name is not to be changed."""
    if is_mask(name):
        return A_MASK
    if own_name(name) in POSITIONS:
        return "position ids"
    if own_name(name) in DOCUMENTS:
        return "marks the documents"
    if own_name(name) in ("labels", "shift_labels"):
        return "for the loss"
    return _as_cache(name)


def why_unread(name: str) -> str | None:
    """Why an output of this name is free to move."""
    if words(name) & {"loss", "losses"} or own_name(name) in ("labels", "targets"):
        return "for the loss"
    return _as_cache(name)


def in_order(arguments: Arguments) -> list[str]:
    """The tensors that might be changed, with the likeliest first. There is at least one."""
    names = [name for name in arguments.tensors if why_kept(name) is None]
    first = [name for known in (*DECODER_INPUTS, *ENCODER_INPUTS[:2]) for name in names if own_name(name) == known]
    return list(dict.fromkeys([*first, *names])) or [next(iter(arguments.tensors))]


def _as_cache(name: str) -> str | None:
    if words(name) & _CACHES or "past_key_value" in name:
        return A_CACHE
    return None
