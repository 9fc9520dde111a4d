"""Plan and run the scoring of encoded texts, and give each token its numbers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from logprobe.backends.model import Model
from logprobe.backends.torch.causal import plan_causal
from logprobe.backends.torch.head import Shift
from logprobe.backends.torch.reduce import Statistics
from logprobe.backends.torch.runner import Readings, run
from logprobe.backends.torch.shortcuts import Shortcuts
from logprobe.errors import LogprobeError
from logprobe.plans import sampling
from logprobe.plans.masks import plan_draws, plan_words
from logprobe.plans.plan import Plan
from logprobe.ragged import Bools, Floats, Ints, bounds_of, changes, selecting
from logprobe.scores.tables import ScoredTokens, strings
from logprobe.scoring.options import Options, framing_of, start_token
from logprobe.scoring.selection import first_pass, selection_order
from logprobe.tokens.encoding import Encoded, with_end_token

_INSIDE_WORD, _OPENS_WORD, _END_OF_TEXT = range(3)


def score_tokens(
    model: Model,
    paths: Shortcuts,
    encoded: Encoded,
    texts: list[str],
    options: Options,
    progress: Callable[[int, int], None],
    shift: Shift | None = None,
) -> ScoredTokens:
    is_end = np.zeros(len(encoded.ids), bool)
    if options.eos or options.word_boundary:  # the correction needs the prediction after the last token too
        encoded, is_end = with_ends(model, encoded, texts)
    check_ids(model, encoded)

    wanted, order = encoded.own, None
    if options.mask_probability is not None and options.method != "random":
        order = selection_order(encoded, texts, options, _rough_scores(model, paths, encoded, texts, options, progress))
        wanted = sampling.front(order, encoded.bounds, options.mask_probability)
    plan = plan_for(model, paths, encoded, texts, options, wanted)
    readings = run(model, paths, plan, statistics_for(model, options, shift), progress=progress)
    token, readings = _one_for_each_token(plan.reads.token, readings | {"visible": plan.reads.visible})
    return scored_tokens(model, encoded, options, token, readings, is_end, order)


def with_ends(model: Model, encoded: Encoded, texts: list[str]) -> tuple[Encoded, Bools]:
    end_id, lengths = model._vocabulary.eos_id, np.fromiter(map(len, texts), np.int64, len(texts))
    return with_end_token(encoded, model._vocabulary.anchor_id if end_id is None else end_id, lengths)


def statistics_for(model: Model, options: Options, shift: Shift | None = None) -> Statistics:
    classes = _boundary_classes(model) if options.word_boundary else None
    return Statistics(options.temperature, options.entropy, options.rank, options.top_k, classes, shift)


def scored_tokens(
    model: Model,
    encoded: Encoded,
    options: Options,
    token: Ints,
    readings: Readings,
    is_end: Bools | None = None,
    order: Ints | None = None,
) -> ScoredTokens:
    """The texts' own tokens, with the `readings` of those listed in `token`, and nulls for the others."""
    is_end = np.zeros(len(encoded.ids), bool) if is_end is None else is_end
    classes = _boundary_classes(model) if options.word_boundary else None
    kept = selecting(encoded.own & (options.eos | ~is_end))
    source = np.full(len(encoded.ids), -1)
    source[token] = np.arange(len(token))

    def floats(name: str) -> Floats:
        """A reading for every token, NaN where there is none."""
        values = readings[name]
        return np.concatenate([values, np.full((1, *values.shape[1:]), np.nan)])[source]

    def column(values: Any) -> pa.Array:
        return pa.array(values).take(pa.array(source[kept], mask=source[kept] < 0))

    optional = {} if order is None else {"selection_order": pa.array(order[kept])}
    if options.entropy:
        optional["entropy_bits"] = floats("entropy")[kept] / math.log(2)
    if options.rank:
        optional["rank"] = column(readings["rank"])
    if options.top_k:
        distinct, index = np.unique(readings["top_ids"], return_inverse=True)
        labels = strings(model._vocabulary.labels(distinct)).take(index.ravel())
        offsets = bounds_of(np.full(len(token), options.top_k))
        optional["top_tokens"] = column(pa.LargeListArray.from_arrays(offsets, labels))
        optional["top_logprobs"] = column(pa.LargeListArray.from_arrays(offsets, readings["top_logprobs"].ravel()))
    context_length = column(readings["visible"])
    return ScoredTokens(
        text=encoded.text[kept],
        ids=encoded.ids[kept],
        start=encoded.start[kept],
        end=encoded.end[kept],
        shared=encoded.shared[kept],
        logprob=floats("logprob")[kept],
        context_length=context_length.fill_null(0) if model.kind == "causal" else context_length,
        optional=optional,
        boundary=None if classes is None else _boundary(encoded, is_end, kept, classes, floats("class_logprobs")),
    )


def plan_for(
    model: Model, paths: Shortcuts, encoded: Encoded, texts: list[str], options: Options, wanted: Bools
) -> Plan:
    ids, bounds = encoded.ids, encoded.bounds
    if model.kind == "causal":
        start_id = start_token(model) if options.bos else None
        return plan_causal(ids, bounds, wanted, paths, window=options.window, stride=options.stride, start_id=start_id)
    framing = framing_of(model, options)
    if options.method == "random":
        assert options.mask_probability is not None
        draws = sampling.draws(texts, bounds, wanted, options.mask_probability, options.seed)
        return plan_draws(ids, bounds, *draws, framing)
    return plan_words(ids, bounds, np.flatnonzero(wanted), encoded.word, options.method, framing)


def _rough_scores(
    model: Model,
    paths: Shortcuts,
    encoded: Encoded,
    texts: list[str],
    options: Options,
    progress: Callable[[int, int], None],
) -> Floats | None:
    if options.select != "adaptive":
        return None
    plan, rough = first_pass(model, encoded, texts, options), np.zeros(len(encoded.ids))
    rough[plan.reads.token] = run(model, paths, plan, Statistics(options.temperature), progress=progress)["logprob"]
    return rough


def check_ids(model: Model, encoded: Encoded) -> None:
    if (highest := int(encoded.ids.max(initial=0))) >= model._n_logits:
        raise LogprobeError(
            f"The tokenizer gives the id {highest:,} ({model.tokenizer.convert_ids_to_tokens(highest)!r}), but "
            f"{model.name} has only {model._n_logits:,} tokens. Use the tokenizer that the model was trained with."
        )


def _one_for_each_token(token: Ints, readings: Readings) -> tuple[Ints, Readings]:
    """Random masking reads a token in several draws. Logprob and entropy are means, the rest its first draw's."""
    if np.all(token[1:] > token[:-1]):
        return token, readings
    distinct, first, index, counts = np.unique(token, return_index=True, return_inverse=True, return_counts=True)

    def merged(name: str, values: NDArray[Any]) -> NDArray[Any]:
        return np.bincount(index, values) / counts if name in ("logprob", "entropy") else values[first]

    return distinct, {name: merged(name, values) for name, values in readings.items()}


def _boundary_classes(model: Model) -> Ints:
    classes = np.where(model._vocabulary.opens_word, _OPENS_WORD, _INSIDE_WORD)
    if not classes.any():
        raise LogprobeError(
            f"No token of {model.name} begins with a space, so its word scores need no correction. "
            "Leave word_boundary off."
        )
    if model._vocabulary.eos_id is not None:
        classes[model._vocabulary.eos_id] = _END_OF_TEXT
    return classes


def _boundary(
    encoded: Encoded, is_end: Bools, kept: Bools | slice, classes: Ints, mass: Floats
) -> tuple[Floats, Floats]:
    """The factors of Pimentel & Meister (2024) for a word that begins or ends at each kept token, as logs."""
    ending = mass[:, _END_OF_TEXT] if mass.shape[1] > _END_OF_TEXT else -np.inf
    with np.errstate(invalid="ignore"):  # NaN for the tokens that weren't read
        opening, continuing = (np.logaddexp(mass[:, label], ending) for label in (_OPENS_WORD, _INSIDE_WORD))
    in_b = (classes[encoded.ids] == _OPENS_WORD) | is_end
    factor = np.where(in_b, opening, 0.0)
    denominator = np.where(changes(encoded.text[kept]) & ~in_b[kept], continuing[kept], factor[kept])
    return denominator, np.where(is_end, 0.0, np.roll(factor, -1))[kept]
