"""Whether two models can be fed the same tokens, so that their predictions can be set side by side."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from logprobe.engine.protocol import Backend
from logprobe.inputs.tokens.vocabulary import Vocabulary
from logprobe.scoring.job import Job
from logprobe.scoring.objectives.kinds import sees_ahead


def are_kin(first: Backend, other: Backend) -> bool:
    """Whether they are of one kind and have the same tokens, and if they are masked, the same markers."""
    if first.kind != other.kind or not first.vocabulary.agrees_with(other.vocabulary):
        return False
    markers = {(each.prefix, each.suffix, each.mask_id) for each in (first.vocabulary, other.vocabulary)}
    return len(markers) == 1 or not sees_ahead(first)


def started_like(first: Vocabulary, other: Backend) -> Backend:
    """Return the model with the first one's start and end tokens, if it has those tokens and is causal.

    A start token alone can change a perplexity by half, which is no difference between two models.
    """
    own = other.vocabulary
    is_alike = (first.start_ids, first.eos_id) == (own.start_ids, own.eos_id)
    if other.kind != "causal" or is_alike or not first.agrees_with(own):
        return other
    size = min(own.size, other.n_embeddings or other.n_logits, other.n_logits)
    start = first.start_ids if max(first.start_ids, default=0) < size else own.start_ids
    return other.starting_with(start, first.eos_id if (first.eos_id or 0) < size else None)


def started_alike(backends: Iterable[Backend]) -> Iterator[Backend]:
    """Yield each model as `started_like` the earliest that shares its vocabulary. None is held past its turn."""
    earlier: list[Vocabulary] = []

    def started(backend: Backend) -> Backend:
        for vocabulary in reversed(earlier):
            backend = started_like(vocabulary, backend)
        if backend.kind == "causal":
            earlier.append(backend.vocabulary)
        return backend

    return map(started, backends)


def started_as_in(runs: list[dict[str, Any]], backend: Backend) -> Backend:
    """Return the model with the start tokens of the first of those runs' settings that has its vocabulary."""
    vocabulary = backend.vocabulary
    for settings in runs:
        is_kin = settings["fingerprint"]["vocabulary"] == vocabulary.fingerprint
        if is_kin and settings["kind"] == backend.kind == "causal" and not settings["chat"]:
            names = vocabulary.typed_marker.findall(settings.get("start_token") or "")
            if names and "".join(names) == settings["start_token"]:
                return backend.starting_with(tuple(vocabulary.tokenizer.convert_tokens_to_ids(names)))
    return backend


def why_not_in_step(first: Job, other: Job) -> str:
    """Why two models of one vocabulary can't be fed the same, and the fix; or "" if they can."""
    if not first.backend.runs_in_step_with(other.backend):
        return "their engines don't both show the whole distribution."
    arrays = ["sequences", "ids", "own"]
    is_framed_alike = first.objective.frame == other.objective.frame
    if first.objective.sees_ahead:
        arrays.append("word")  # which decides what is masked
    elif not is_framed_alike:
        return "it has another start token. Leave both out with bos=False."
    if first.objective.options.eos and first.backend.vocabulary.eos_id != other.backend.vocabulary.eos_id:
        return "it has another end token. Leave eos off, or give both the same tokenizer."
    narrow, wide = sorted((first, other), key=lambda job: job.objective.window)
    if narrow.objective.window < wide.objective.window and narrow.objective.overflows(narrow.encoded).any():
        return f"the two take different lengths at once. To cut both alike, use window={narrow.objective.window}."
    is_cut_alike = all(np.array_equal(getattr(first.encoded, name), getattr(other.encoded, name)) for name in arrays)
    if (own := first.encoded.sources) and (theirs := other.encoded.sources):
        is_cut_alike &= np.array_equal(own.ids, theirs.ids)
    if not (is_framed_alike and is_cut_alike):
        return "its tokenizer or template cuts the text otherwise. Give both the first's, with tokenizer=."
    return ""
