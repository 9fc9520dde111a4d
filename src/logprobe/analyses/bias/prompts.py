"""Prompts as rows of tokens, and the options of generation, checked against the model."""

import math
from dataclasses import replace
from numbers import Real

import numpy as np

from logprobe.core.arrays import Ints
from logprobe.core.errors import LogprobeError, warn
from logprobe.core.options import share, whole_number
from logprobe.engine.torch.backend import TorchBackend
from logprobe.engine.torch.generation import Decoding
from logprobe.inputs.blanks import before_blank
from logprobe.inputs.characters import Characters
from logprobe.inputs.passages import Passages
from logprobe.inputs.tokens.encoding import encode
from logprobe.inputs.tokens.given import spelled
from logprobe.inputs.tokens.passages import as_prompts, check_markers, start_of, typed_markers, without_last_space
from logprobe.inputs.tokens.vocabulary import Pieces
from logprobe.scoring.job import checked_tokens
from logprobe.scoring.objectives.kinds import sees_ahead
from logprobe.scoring.objectives.objective import checked_frame

MOST_TOKENS = 1_000_000


def checked_decoding(
    backend: TorchBackend, max_new_tokens: int, temperature: float, top_k: int, top_p: float, seed: int
) -> Decoding:
    if sees_ahead(backend):
        raise LogprobeError(
            f"{backend.name} is masked, and can't continue a text. Use a causal model such as openai-community/gpt2, "
            "or fill a blank with logprobe predict."
        )
    if not (isinstance(temperature, Real) and (temperature == 0 or 1e-6 <= temperature < math.inf)):
        raise LogprobeError(f"temperature must be 0, for greedy decoding, or 1e-6 or more, not {temperature!r}.")
    return Decoding(
        max_new_tokens=whole_number("max_new_tokens", max_new_tokens, 1, MOST_TOKENS),
        temperature=float(temperature),
        top_k=whole_number("top_k", top_k, 0, 2**31),
        top_p=share("top_p", top_p),
        seed=whole_number("seed", seed, 0, 2**63 - 1),
    )


def tokenized(backend: TorchBackend, passages: Passages, markers: bool = False) -> Pieces:
    """Each text after its context. Scoring gives a blank text no tokens, but here its spaces are the prompt."""
    if passages.conversations is not None or passages.ids is not None:
        raise LogprobeError("A sweep cuts plain texts in two, and goes on from the first part. Give strings.")
    encoded = encode(backend.vocabulary, passages.texts, passages.leads, markers)
    checked_tokens(backend, encoded, Characters(passages.texts))
    leads = passages.leads or [""] * len(passages.texts)
    return backend.vocabulary.tokenize([lead + text for lead, text in zip(leads, passages.texts, strict=True)], markers)


def prompted(backend: TorchBackend, passages: Passages, markers: bool | None) -> tuple[list[str], list[Ints]]:
    """Each prompt as a string, and as it would be scored: after the start tokens, or as its template writes it."""
    vocabulary = backend.vocabulary
    is_chat = passages.conversations is not None
    notes: list[str] = []
    if is_chat:
        passages, notes = as_prompts(vocabulary, passages, backend.name, markers)
        passages = replace(passages, texts=[text.rstrip(" ") for text in passages.texts])
    else:
        check_markers(vocabulary, passages, backend.name, markers)
        notes = [] if markers else typed_markers(vocabulary, passages)
        if not passages.as_typed:
            texts = [without_last_space(vocabulary, before_blank(text) or text) for text in passages.texts]
            passages = replace(passages, texts=texts)
    for note in notes:
        warn(note)
    if passages.ids is not None:
        _, texts, encoded = spelled(vocabulary, passages)
        rows = np.split(encoded.ids, encoded.bounds[1:])[:-1]
    else:
        texts = passages.texts
        pieces = tokenized(backend, replace(passages, conversations=None), bool(markers) or is_chat)
        rows = np.split(pieces.ids, np.cumsum(pieces.counts))[:-1]
    if not is_chat:
        start = start_of(vocabulary, passages, markers)
        rows = [row[len(start) :] if tuple(row[: len(start)]) == start else row for row in rows]
        rows = after_start(backend.starting_with(start), rows)
    for number, row in enumerate(rows):
        if not len(row):
            raise LogprobeError(f"Prompt {number} is empty, and {backend.name} has no start token. Give it a word.")
        check_room(backend, len(row), f"Prompt {number}")
    return texts, rows


def after_start(backend: TorchBackend, rows: list[Ints]) -> list[Ints]:
    start = np.array(checked_frame(backend, backend.vocabulary.start_ids), np.int64)
    return [np.concatenate([start, row]) for row in rows]


def check_room(backend: TorchBackend, n_tokens: int, what: str) -> None:
    if backend.context_length is not None and n_tokens >= backend.context_length:
        raise LogprobeError(
            f"{what} has {n_tokens:,} tokens, and the context of {backend.name} holds {backend.context_length:,}, "
            "which leaves no room to continue it. Shorten it."
        )
