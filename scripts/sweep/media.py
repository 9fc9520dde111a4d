"""Judge logprobe on texts after images or recordings, in the families for which the tests build a processor."""

import numpy as np
import tiny
import tiny_media
import torch
from trials import Values

import logprobe as lp

# A medium's seed, a question and a text. Some share a medium, and the longest outgrows a sliding window.
_ROWS = [
    (0, "", tiny.STORY[:150]),
    (1, "the sea", "She drank tea"),
    (0, "the dog", "The keys are here"),
    (0, "", "tea"),
]


def own_and_found(family: str, dtype: torch.dtype) -> tuple[Values, Values, str]:
    """Return the scores of the model's own forward pass, those of logprobe, and its engine."""
    module, processor = tiny_media.build(family, dtype=dtype)
    seeds, questions, texts = zip(*_ROWS, strict=True)
    media = [tiny_media.medium(family, seed) for seed in seeds]
    own = [tiny_media.expected(family, module, processor, *row) for row in zip(media, questions, texts, strict=True)]
    given = {tiny_media.keyword(family): media} | ({"language": "en"} if family == "whisper" else {})
    scores = lp.score(lp.load(module, tokenizer=processor), texts, context=questions, progress=False, **given)
    return np.concatenate(own), scores.tokens.logprob.to_numpy(float), scores.settings["engine"]
