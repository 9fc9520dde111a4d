"""The tokenizer that a user names, and whether it is the model's."""

import os
import re

from logprobe.core.errors import LogprobeError
from logprobe.engine.options import LoadOptions
from logprobe.inputs.tokens.vocabulary import Vocabulary

_PLACEHOLDER = re.compile(r"<.+>|\[.+\]")  # such as [unused7], which a fine-tune may have given a meaning


def named_vocabulary(stored: LoadOptions) -> Vocabulary:
    """From a tokenizer, a hub name, a folder or a GGUF file."""
    from logprobe.engine.gguf.loading import is_gguf, vocabulary_in  # which imports this module

    if not isinstance(stored.tokenizer, str | os.PathLike):
        return Vocabulary(stored.tokenizer)
    name = os.path.expanduser(stored.tokenizer)
    if is_gguf(name):
        return vocabulary_in(name)
    from logprobe.engine.torch.hub import load_pretrained_tokenizer

    return Vocabulary(load_pretrained_tokenizer(name, None, stored.trust_remote_code))


def check_same_tokens(given: Vocabulary, own: Vocabulary, model: str) -> None:
    """Refuse a tokenizer that gives an ordinary token's id to another. Added and special tokens may differ."""
    theirs = _ordinary_tokens(given)
    ours = _ordinary_tokens(own)
    shared = sorted(theirs.keys() & ours.keys())
    differing = [number for number in shared if theirs[number] != ours[number]]
    if shared and not differing:
        return
    example = "".join(f": id {i} is {theirs[i]!r}, and for the model {ours[i]!r}" for i in differing[:1])
    raise LogprobeError(
        f"That tokenizer has other tokens than {model}{example}. Leave out tokenizer=. If the model was trained with "
        "this one, save the two in one folder."
    )


def _ordinary_tokens(vocabulary: Vocabulary) -> dict[int, str]:
    tokenizer = vocabulary.tokenizer
    added = vocabulary.special_ids | tokenizer.added_tokens_decoder.keys()
    return {
        number: token.replace("▁", " ")
        for token, number in tokenizer.get_vocab().items()
        if number not in added and not _PLACEHOLDER.fullmatch(token)
    }
