"""The table of texts alone, from a back end that gives a text's total faster than its tokens' scores."""

import numpy as np
import pandas as pd

from logprobe.inputs.words import word_spans
from logprobe.results.summary import TokenCosts
from logprobe.results.tables import as_frame, text_table
from logprobe.scoring.job import Job


def takes_totals(job: Job) -> bool:
    """Every token is then scored, on all that comes before it."""
    asked = job.asked
    has_own_windows = asked.window is not None or asked.stride is not None
    is_whole = bool(job.objective.options.bos and job.encoded.own.all()) and job.passages.conversations is None
    return job.backend.abilities.has_totals and is_whole and not has_own_windows


def text_totals(job: Job) -> pd.DataFrame:
    """As `job.score().texts`."""
    ids = job.encoded.ids
    bounds = job.encoded.bounds
    filled = np.flatnonzero(np.diff(bounds))
    if job.objective.options.eos:
        ids = np.insert(ids, bounds[filled + 1], job.backend.vocabulary.eos_id or 0)
        bounds = bounds + np.searchsorted(filled, np.arange(len(bounds)))
    nats = 0.0 - job.backend.totals(ids, bounds)

    characters = job.characters
    stops = characters.base + characters.lengths
    word_starts, _ = word_spans(characters)
    texts = {
        "text": characters.slices(characters.base, stops),
        "n_words": np.searchsorted(word_starts, stops) - np.searchsorted(word_starts, characters.base),
        "n_bytes": characters.count_bytes(characters.base, stops),
    }
    n_tokens = np.diff(bounds)
    units = {"words": texts["n_words"], "bytes": texts["n_bytes"], "characters": characters.lengths, "tokens": n_tokens}
    costs = TokenCosts(n_tokens, filled, nats[filled], **{name: counts[filled] for name, counts in units.items()})
    return as_frame(text_table(texts, costs, job.n_unknown, job.settings["method"], "none"))
