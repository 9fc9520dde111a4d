"""The last step of scoring: the model's output becomes tables and totals."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from logprobe.core.arrays import Bools, Floats, Ints, bounds_of, owners
from logprobe.core.errors import LogprobeError, LogprobeWarning
from logprobe.core.statistics import exp
from logprobe.engine.protocol import ModelOutput
from logprobe.inputs.characters import Characters
from logprobe.inputs.documents import Documents
from logprobe.inputs.tokens.encoding import Encoded, Turns
from logprobe.inputs.tokens.vocabulary import Vocabulary
from logprobe.results.media import media_table
from logprobe.results.rows import our_column, user_tables
from logprobe.results.scores import Scores
from logprobe.results.summary import Sampling, Totals
from logprobe.results.tables import ScoredTokens, build_tables, strings
from logprobe.scoring.boundary import boundary_factors
from logprobe.scoring.job import Job, Tables, kept_tokens
from logprobe.scoring.objectives import Objective


@dataclass(frozen=True)
class ScoredBatch:
    """The scores of one batch. In `tables` a `text_id` counts from 0, and in `scores()` through the whole input."""

    job: Job
    tables: Tables
    totals: Totals
    notes: list[LogprobeWarning] = field(default_factory=list)
    refused: dict[int, LogprobeError] = field(default_factory=dict)  # by the document's index in its batch

    def scores(self) -> Scores:
        """Return the scores beside the user's own columns, with the batch's summary and settings."""
        job = self.job
        documents = job.documents
        vocabulary = job.backend.vocabulary
        tables = {name: table.copy(deep=False) for name, table in self.tables.items()}
        if (turns := job.tokenized.turns) is not None:
            tables["turns"] = turn_table(turns, job.tokenized.characters, tables["tokens"])
        if (contexts := context_table(vocabulary, documents, turns)) is not None:
            tables["contexts"] = contexts
        if any(documents.media or ()):
            tables["media"] = media_table(documents.media or [])
        columns = []
        if (source := documents.source) is not None:
            if len(columns := source.roles.column) > 1:
                tables["texts"].insert(1, "column", [str(columns[i]) for i in source.column])
            parts = tables.pop("parts", None)
            tables |= user_tables(source, tables["texts"], tables["words"], parts)
        if documents.first_id:
            for name, table in tables.items():
                is_wide = name == "rows" and len(columns) > 1
                for each in [f"{column}_text_id" for column in columns] if is_wide else ["text_id"]:
                    table[our_column(table, each)] += documents.first_id
        settings = job.settings.replace(share_lost=vocabulary.share_lost(job.texts))
        if "language" in self.tables["texts"]:
            settings = settings.replace(language=", ".join(self.tables["texts"].language.dropna().unique()) or None)
        return Scores(tables, self.totals.summary(), settings.as_dict())


def tabulate(
    job: Job, token: Ints, output: ModelOutput, order: Ints | None = None, sampling: Sampling | None = None
) -> ScoredBatch:
    """Build the tables of tokens, words and texts, and their totals, from the `output` for the tokens in `token`.

    Args:
        order: Each token's place in its text's sampling order, if only a sample was read.
        sampling: How that sample was drawn, if not by the job's objective.
    """
    tokens = scored_tokens(job.objective, job.encoded, token, output, job.is_end, order)
    sampling = sampling or job.objective.sampling
    tables, totals = build_tables(job.outline, tokens, job.n_unknown, str(job.settings.method), sampling)
    if job.backend.processor is not None and job.backend.processor.languages:
        languages = [own[0].language if own else None for own in job.documents.media or []]
        tables["texts"].insert(2, "language", pd.array(languages, "str"))
    return ScoredBatch(job, tables, totals)


def scored_tokens(
    objective: Objective, encoded: Encoded, token: Ints, output: ModelOutput, is_end: Bools, order: Ints | None = None
) -> ScoredTokens:
    """Return the texts' own tokens, with the `output` for those listed in `token`, and nulls for the others."""
    options = objective.options
    kept = kept_tokens(objective, encoded, is_end)
    source = np.full(len(encoded.ids), -1)  # each token's row of the output, if it has one
    source[token] = np.arange(len(token))

    def floats(name: str) -> Floats:
        """Return an output for every token, with NaN where there is none."""
        values = output[name]
        return np.concatenate([values, np.full((1, *values.shape[1:]), np.nan)])[source]

    def column(values: Any) -> pa.Array:
        return pa.array(values).take(pa.array(source[kept], mask=source[kept] < 0))

    optional = {}
    if order is not None:
        optional["selection_order"] = pa.array(order[kept])
    if options.entropy:
        optional["entropy_bits"] = floats("entropy")[kept] / math.log(2)
    if options.rank:
        optional["rank"] = column(output["rank"])
    if options.top_k:
        distinct, index = np.unique(output["top_ids"], return_inverse=True)
        labels = strings(objective.backend.vocabulary.labels(distinct)).take(index.ravel())
        offsets = bounds_of(np.full(len(token), options.top_k))
        optional["top_tokens"] = column(pa.LargeListArray.from_arrays(offsets, labels))
        optional["top_logprobs"] = column(pa.LargeListArray.from_arrays(offsets, output["top_logprobs"].ravel()))
    if objective.variance:
        optional["logprob_mean"] = -floats("entropy")[kept]
        optional["logprob_variance"] = floats("variance")[kept]
    if objective.reference is not None:
        optional["logprob_reference"] = floats("reference_logprob")[kept]
        optional["cross_entropy_reference"] = floats("cross_entropy")[kept]
    context_length = column(output["visible"])
    if not objective.sees_ahead:  # then only a first token is not read, and nothing comes before that
        context_length = context_length.fill_null(0)
    boundary = None
    if (classes := objective.request.classes) is not None:
        boundary = boundary_factors(encoded, is_end, kept, classes, floats("class_logprobs"))
    return ScoredTokens(
        text=encoded.text[kept],
        ids=encoded.ids[kept],
        start=encoded.start[kept],
        end=encoded.end[kept],
        shared=encoded.shared[kept],
        logprob=floats("logprob")[kept],
        context_length=context_length,
        optional=optional,
        boundary=boundary,
    )


def turn_table(turns: Turns, characters: Characters, tokens: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each of the assistant's turns that was scored."""
    n = len(turns.text)
    is_scored = tokens.logprob.notna().to_numpy()
    turn = owners(turns.n_tokens)[is_scored]
    n_scored = np.bincount(turn, minlength=n)
    logprob = np.where(n_scored > 0, np.bincount(turn, tokens.logprob[is_scored], n), np.nan)
    start = characters.base[turns.text] + turns.start
    end = characters.base[turns.text] + turns.end
    n_bytes = characters.count_bytes(start, end)
    return pd.DataFrame(
        {
            "text_id": turns.text,
            "turn_index": np.arange(n) - np.searchsorted(turns.text, turns.text),
            "message_index": turns.message,
            "text": characters.slices(start, end).to_pandas(),
            "start": turns.start,
            "end": turns.end,
            "n_tokens": turns.n_tokens,
            "n_scored": n_scored,
            "n_bytes": n_bytes,
            "logprob": logprob,
            "perplexity": exp(-logprob / np.maximum(n_scored, 1)),
            "bits_per_byte": -logprob / np.where(n_bytes > 0, n_bytes, np.nan) / math.log(2),
        }
    )


def context_table(vocabulary: Vocabulary, documents: Documents, turns: Turns | None) -> pd.DataFrame | None:
    """Return a row for each `context`, which stands before the offset `start` of its text."""
    if turns is not None:
        return pd.DataFrame({"text_id": turns.text, "start": turns.start, "context": pd.array(turns.context, "str")})
    contexts = documents.leads
    if documents.context_ids is not None:
        contexts = vocabulary.decode(documents.context_ids)
    if not contexts or not any(contexts):
        return None
    table = pd.DataFrame({"text_id": np.arange(len(contexts)), "start": 0, "context": contexts})
    return table[table.context != ""].reset_index(drop=True)
