"""The measure that gives a local model's scores the columns of a saved reply."""

import numpy as np

from logprobe.inputs.tokens.vocabulary import Vocabulary
from logprobe.results.confidence import CONFIDENCE, N_ALTERNATIVES, add_confidence
from logprobe.scoring.job import Job, Measure, Tables


class Confidence(Measure):
    """A text's probability, weakest word and smallest margin, and the entropy of the likeliest few tokens."""

    option = CONFIDENCE
    needs = "top"

    def prepare(self, job: Job) -> Job:
        job = super().prepare(job)
        most = job.backend.abilities.max_top_k or job.backend.n_logits
        return job.with_output(top_k=max(2, job.objective.options.top_k or min(N_ALTERNATIVES, most)))

    def add(self, job: Job, tables: Tables) -> None:
        add_confidence_of_ids(tables, job.backend.vocabulary)


def add_confidence_of_ids(tables: Tables, vocabulary: Vocabulary) -> None:
    """Do what `add_confidence` does, for tokens that have their ids."""
    distinct, index = np.unique(tables["tokens"].token_id, return_inverse=True)
    labels = vocabulary.labels(distinct)
    add_confidence(tables, [labels[i] for i in index])
