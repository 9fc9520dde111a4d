"""`logprobe.unigrams`."""

import os
from collections.abc import Iterable
from typing import Any

from logprobe.errors import LogprobeError
from logprobe.models.model import Model
from logprobe.models.unigrams import Unigrams, counted
from logprobe.scoring.score import as_model
from logprobe.text.passages import passages_of


def unigrams(model: Model | str | os.PathLike[str], texts: str | Iterable[Any]) -> Unigrams:
    """Count the model's tokens in a corpus, for `unigrams=` of `score` and `pairs` or `bias=` of `generate`."""
    passages = passages_of(texts, None, None)
    if passages.conversations is not None:
        raise LogprobeError("Unigrams are counted in plain texts. Give the messages' content.")
    model = as_model(model)
    return counted(model, model._vocabulary.tokenize(passages.texts).ids)
