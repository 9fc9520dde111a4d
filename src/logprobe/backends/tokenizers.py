"""The tokenizer that a user names for an engine other than torch."""

import os

from logprobe.backends.stored import Stored
from logprobe.tokens.vocabulary import Vocabulary


def named_vocabulary(stored: Stored) -> Vocabulary:
    """From a tokenizer, a hub name, a folder or a GGUF file."""
    from logprobe.backends.gguf.loading import is_gguf, vocabulary_in  # which imports this module

    if not isinstance(stored.tokenizer, str | os.PathLike):
        return Vocabulary(stored.tokenizer)
    name = os.path.expanduser(stored.tokenizer)
    if is_gguf(name):
        return vocabulary_in(name)
    from logprobe.backends.torch.hub import fetch_tokenizer

    return Vocabulary(fetch_tokenizer(name, None, stored.trust_remote_code))
