"""Whether two models can be fed the same tokens, so that their predictions can be set side by side."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from logprobe.engine.protocol import Backend
from logprobe.inputs.tokens.vocabulary import Vocabulary
from logprobe.results.settings import Settings
from logprobe.scoring.job import Job
from logprobe.scoring.objectives import sees_ahead


def share_vocabulary(first: Backend, other: Backend) -> bool:
    """Return whether two models are of one kind and have the same tokens, and if masked, the same special tokens."""
    if first.kind != other.kind or not first.vocabulary.agrees_with(other.vocabulary):
        return False
    markers = {(each.prefix, each.suffix, each.mask_id) for each in (first.vocabulary, other.vocabulary)}
    return len(markers) == 1 or not sees_ahead(first)


def start_alike(backends: Iterable[Backend], saved: Sequence[Settings] = ()) -> Iterator[Backend]:
    """Yield the models as `start_aligner` gives them. None is held past its turn, as the next needs the memory."""
    return map(start_aligner(saved), backends)


def start_aligner(saved: Sequence[Settings] = ()) -> Callable[[Backend], Backend]:
    """Return a function that gives a causal model the start and end tokens of the earliest that shares its vocabulary.

    A start token alone can change a perplexity by half, which is no difference between two models. Runs that were
    `saved` count as earlier than the models.
    """
    earlier: list[Vocabulary] = []

    def align(backend: Backend) -> Backend:
        if backend.kind != "causal":
            return backend
        own = backend.vocabulary
        if first := next((each for each in earlier if each.agrees_with(own)), None):
            size = min(own.size, backend.n_embeddings or backend.n_logits, backend.n_logits)
            start = first.start_ids if max(first.start_ids, default=0) < size else own.start_ids
            return backend.starting_with(start, first.eos_id if (first.eos_id or 0) < size else None)
        if start := _saved_start(own, saved):
            backend = backend.starting_with(start)
        earlier.append(backend.vocabulary)
        return backend

    return align


def _saved_start(vocabulary: Vocabulary, saved: Sequence[Settings]) -> tuple[int, ...]:
    """Return the start tokens of the first causal run on plain texts that had this vocabulary, if there is one."""
    for run in saved:
        if run.fingerprint.get("vocabulary") == vocabulary.fingerprint and run.kind == "causal" and not run.chat:
            names = vocabulary.typed_marker.findall(run.start_token or "")
            if names and "".join(names) == run.start_token:
                return tuple(vocabulary.tokenizer.convert_tokens_to_ids(names))
    return ()


def why_not_in_step(first: Job, other: Job) -> str:
    """Return why two models of one vocabulary can't be fed the same, and the fix; or "" if they can."""
    if not first.backend.runs_in_step_with(other.backend):
        return "their engines don't both show the whole distribution."
    is_masked = first.objective.sees_ahead
    if not is_masked and first.objective.added != other.objective.added:
        return "it has another start token. Leave both out with bos=False."
    if first.is_end.any() and other.is_end.any() and first.backend.vocabulary.eos_id != other.backend.vocabulary.eos_id:
        return "it has another end token. Leave eos off, or give both the same tokenizer."
    narrow, wide = sorted((first, other), key=lambda job: job.objective.window)
    is_cut = is_masked or narrow.objective.overflows(narrow.encoded).any()
    if narrow.objective.window < wide.objective.window and is_cut:
        return f"the two take different lengths at once. To cut both alike, use window={narrow.objective.window}."
    if not all(map(np.array_equal, _model_input(first), _model_input(other))):
        return "its tokenizer or template cuts the text otherwise. Give both the first's, with tokenizer=."
    return ""


def _model_input(job: Job) -> Iterator[np.ndarray]:
    """Yield the arrays that decide what the model is fed, apart from the end tokens."""
    encoded = job.encoded
    typed = ~job.is_end
    yield from (encoded.ids[typed], encoded.own[typed], np.append(0, typed.cumsum())[encoded.sequences])
    if job.objective.sees_ahead:
        yield encoded.word  # which decides what is masked
    if encoded.sources is not None:
        yield encoded.sources.ids
    if encoded.prompts is not None:
        yield np.array([f"{prompt.text}{prompt.ids}{prompt.n_tokens}" for prompt in encoded.prompts], object)
