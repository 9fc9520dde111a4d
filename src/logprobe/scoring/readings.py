"""Plan and read encoded texts, and give each token its numbers."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from logprobe.core.arrays import Bools, Floats, Ints, bounds_of, selecting
from logprobe.core.errors import LogprobeError, warn
from logprobe.core.wording import plural
from logprobe.engine.protocol import Backend, ModelOutput, ProgressCallback
from logprobe.inputs.tokens.encoding import Encoded, append_end_token
from logprobe.results.tables import ScoredTokens, strings
from logprobe.scoring.boundary import boundary_factors
from logprobe.scoring.objectives.objective import Objective


def score_tokens(objective: Objective, encoded: Encoded, texts: list[str], report: ProgressCallback) -> ScoredTokens:
    is_end = None
    if objective.options.eos or objective.options.word_boundary:  # which needs the prediction after the last token
        encoded, is_end = with_ends(objective.backend, encoded, texts)
    check_ids(objective.backend, encoded)

    chosen, order = objective.choose(encoded, texts, report)
    plan = objective.plan(encoded, texts, chosen)
    readings = objective.backend.read(plan, objective.wanted, report)
    if n_floored := np.isnan(readings["logprob"]).sum():
        warn(
            f"{objective.backend.name} gave no value for {plural(n_floored, 'token')} that it found very unlikely. "
            "They are null, and the figures of their texts count the other tokens alone, which makes those too good."
        )
    token, readings = one_for_each_token(plan.reads.token, readings | {"visible": plan.reads.visible})
    return scored_tokens(objective, encoded, token, readings, is_end, order)


def with_ends(backend: Backend, encoded: Encoded, texts: list[str]) -> tuple[Encoded, Bools]:
    vocabulary = backend.vocabulary
    end_id = vocabulary.anchor_id if vocabulary.eos_id is None else vocabulary.eos_id
    return append_end_token(encoded, end_id, np.fromiter(map(len, texts), np.int64, len(texts)))


def scored_tokens(
    objective: Objective,
    encoded: Encoded,
    token: Ints,
    readings: ModelOutput,
    is_end: Bools | None = None,
    order: Ints | None = None,
) -> ScoredTokens:
    """The texts' own tokens, with the `readings` of those listed in `token`, and nulls for the others."""
    options = objective.options
    if is_end is None:
        is_end = np.zeros(len(encoded.ids), bool)
    kept = selecting(encoded.own & (bool(options.eos) | ~is_end))
    source = np.full(len(encoded.ids), -1)
    source[token] = np.arange(len(token))

    def floats(name: str) -> Floats:
        """A reading for every token, NaN where there is none."""
        values = readings[name]
        return np.concatenate([values, np.full((1, *values.shape[1:]), np.nan)])[source]

    def column(values: Any) -> pa.Array:
        return pa.array(values).take(pa.array(source[kept], mask=source[kept] < 0))

    optional = {}
    if order is not None:
        optional["selection_order"] = pa.array(order[kept])
    if options.entropy:
        optional["entropy_bits"] = floats("entropy")[kept] / math.log(2)
    if options.rank:
        optional["rank"] = column(readings["rank"])
    if options.top_k:
        distinct, index = np.unique(readings["top_ids"], return_inverse=True)
        labels = strings(objective.backend.vocabulary.labels(distinct)).take(index.ravel())
        offsets = bounds_of(np.full(len(token), options.top_k))
        optional["top_tokens"] = column(pa.LargeListArray.from_arrays(offsets, labels))
        optional["top_logprobs"] = column(pa.LargeListArray.from_arrays(offsets, readings["top_logprobs"].ravel()))
    if objective.variance:
        optional["logprob_mean"] = -floats("entropy")[kept]
        optional["logprob_variance"] = floats("variance")[kept]
    if objective.reference is not None:
        optional["logprob_reference"] = floats("reference_logprob")[kept]
        optional["cross_entropy_reference"] = floats("cross_entropy")[kept]
    context_length = column(readings["visible"])
    if not objective.sees_ahead:  # then only a first token is not read, and nothing comes before that
        context_length = context_length.fill_null(0)
    boundary = None
    if (classes := objective.wanted.classes) is not None:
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


def check_ids(backend: Backend, encoded: Encoded) -> None:
    if (highest := int(encoded.ids.max(initial=0))) >= backend.n_logits:
        token = backend.vocabulary.tokenizer.convert_ids_to_tokens(highest)
        raise LogprobeError(
            f"The tokenizer gives the id {highest:,} ({token!r}), but {backend.name} has only {backend.n_logits:,} "
            "tokens. Use the tokenizer that the model was trained with."
        )


def one_for_each_token(token: Ints, readings: ModelOutput) -> tuple[Ints, ModelOutput]:
    """Random masking reads a token in several draws. Logprob and entropy are means, the rest its first draw's."""
    if np.all(token[1:] > token[:-1]):
        return token, readings
    distinct, first, index, counts = np.unique(token, return_index=True, return_inverse=True, return_counts=True)
    merged = {name: values[first] for name, values in readings.items()}
    for name in readings.keys() & {"logprob", "entropy"}:
        merged[name] = np.bincount(index, readings[name]) / counts
    return distinct, merged
