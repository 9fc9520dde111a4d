"""How far a context lowers the surprisal of a text."""

import math
from typing import Any

import numpy as np

from logprobe.core.errors import LogprobeError
from logprobe.results.display.terminal import progress_bar
from logprobe.scoring.job import Job, Measure, Summary, Tables


class ContextGain(Measure):
    option = "context_gain"

    def check(self, job: Job) -> None:
        super().check(job)
        if job.passages.leads is None:
            raise LogprobeError("context_gain needs a context that is a string. Give one.")

    def add(self, job: Job, tables: Tables, summary: Summary, progress: bool | None) -> None:
        with progress_bar("Scoring without context", progress) as report:
            alone, _ = job.without_context().run(report)
        summary |= _add_gain(tables, alone)


class Ifd(Measure):
    """Instruction-following difficulty, as Superfiltering defines it (Li et al. 2024)."""

    option = "ifd"

    def check(self, job: Job) -> None:
        super().check(job)
        passages = job.passages
        if (passages.leads, passages.context_ids, passages.conversations) == (None, None, None):
            raise LogprobeError("The measure 'ifd' needs a context or a conversation. Name one with context_column=.")

    def add(self, job: Job, tables: Tables, summary: Summary, progress: bool | None) -> None:
        with progress_bar("Scoring without context", progress) as report:
            alone, _ = job.without_context().run(report)
        tables["texts"]["ifd"] = tables["texts"].perplexity / alone["texts"].perplexity


def _add_gain(tables: Tables, alone: Tables) -> dict[str, Any]:
    """Add `logprob_alone` and `gain_bits` to the tables, given those of the same texts without their contexts.

    Tokens get none, because a text is tokenized differently after a context. Returns the pooled figures.
    """
    for name in alone.keys() - {"tokens"}:
        tables[name]["logprob_alone"] = alone[name].logprob
        tables[name]["gain_bits"] = (tables[name].logprob - alone[name].logprob) / math.log(2)
    texts = tables["texts"]
    by_text = tables["words"].groupby("text_id").gain_bits
    # Without a start token the first word has no score alone, so the words that have both are compared.
    partial = (alone["texts"].n_scored < alone["texts"].n_tokens) | (texts.n_scored < texts.n_tokens)
    texts["gain_bits"] = texts.gain_bits.mask(partial, by_text.sum(min_count=1).reindex(texts.index))
    n_words = texts.n_words.mask(partial, by_text.count().reindex(texts.index))
    n_words = n_words.where(texts.gain_bits.notna())
    texts["gain_bits_per_word"] = texts.gain_bits / n_words
    total = float(texts.gain_bits.sum(min_count=1))
    if np.isnan(total):
        return {"gain_bits": None, "gain_bits_per_word": None}
    return {"gain_bits": total, "gain_bits_per_word": total / float(n_words.sum())}
