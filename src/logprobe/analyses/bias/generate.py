"""`logprobe.generate` and `logprobe.logits_processor`."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from transformers import LogitsProcessor

from logprobe.analyses.bias.steering import BiasLike, choose_bias, steer
from logprobe.core.arrays import Ints
from logprobe.core.errors import LogprobeError, warn
from logprobe.core.options import share, whole_number
from logprobe.core.wording import number, plural
from logprobe.engine.loading import ModelLike, as_backend
from logprobe.engine.protocol import Model
from logprobe.engine.torch.backend import TorchBackend, as_torch
from logprobe.engine.torch.generation import Decoding, ShiftProcessor, exact_strategy, generate_rows
from logprobe.inputs.characters import Characters
from logprobe.inputs.documents import Documents, input_settings, make_documents
from logprobe.inputs.joining import before_blank
from logprobe.inputs.tokens.encoding import encode
from logprobe.inputs.tokens.tokenizing import (
    check_markers,
    choose_start_ids,
    decode_ids,
    render_prompts,
    strip_last_space,
    typed_marker_notes,
)
from logprobe.inputs.tokens.vocabulary import Pieces
from logprobe.results.display.terminal import progress_bar
from logprobe.results.lines import first_prompt, input_lines, model_line
from logprobe.results.rows import beside_rows
from logprobe.scoring.objectives import checked_frame, sees_ahead
from logprobe.scoring.steps import checked_tokens, model_settings


@dataclass(frozen=True, eq=False, repr=False)
class Generation:
    """What `logprobe.generate` returns.

    Attributes:
        continuations: The new text for each prompt, with its leading space if it has one.
        table: `text_id`, `prompt`, `continuation` and `n_tokens`, after the columns of the table that was read.
        summary: `n_prompts`, `n_tokens`, `distinct_1` to `distinct_4`, `repetition` and `zipf_slope`.
        settings: All that is needed to repeat the run.
    """

    continuations: list[str]
    table: pd.DataFrame
    summary: dict[str, Any]
    settings: dict[str, Any]

    def __repr__(self) -> str:
        more = " …" if len(self.continuations) > 3 else ""
        return f"Generation({self.continuations[:3]!r}{more})"


def generate(
    model: ModelLike,
    prompts: str | Iterable[str | None],
    *,
    bias: BiasLike = None,
    bias_scale: float = 1.0,
    max_new_tokens: int = 60,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 0.9,
    seed: int = 0,
    markers: bool | None = None,
    as_typed: bool = False,
    progress: bool | None = None,
) -> Generation:
    """Continue each prompt, with a bias of the head turned down or up. The model's weights are never edited.

    Args:
        prompts: A string, strings, or what `logprobe.read` returns. An empty one starts a text. A conversation goes
            on in its last message if that is the assistant's, and else in a new turn.
        bias: "norm", "output" or "mean_hidden", by default the first that the head has. Or a `logprobe.head_bias`
            result, or one of its entries; or `logprobe.unigrams`, for plain logit adjustment.
        bias_scale: 1 is the untouched model, and 0 removes the bias.
        max_new_tokens: A text that outgrows the model's context goes on from its last half.
        temperature: Divides the logits. 0 always takes the likeliest token.
        top_k: Sample from this many of the likeliest tokens. 0 sets no limit.
        top_p: Sample from the fewest tokens that hold this much probability.
        seed: The same prompts, options and seed give the same text on one machine.
        markers: Read a typed special token as that token, as in a prompt that a chat template has rendered.
        as_typed: Keep a space or a blank at a prompt's end, and check for no slips.
    """
    passages = make_documents(prompts, None, None, as_typed, "prompts")
    backend = as_torch(as_backend(model), "generate")
    decoding = checked_decoding(backend, max_new_tokens, temperature, top_k, top_p, seed)
    texts, rows = prompted(backend, passages, markers)
    steered = steer(backend, bias, bias_scale)
    with progress_bar("Generating", progress) as report:
        new = generate_rows(steered.backend, exact_strategy(backend), rows, decoding, report)

    continuations = backend.vocabulary.decode(new)
    counts = [len(row) for row in new]
    columns = {"text_id": np.arange(len(rows)), "prompt": texts, "continuation": continuations}
    table = pd.DataFrame(columns | {"n_tokens": counts})
    if passages.source is not None and passages.source.has_own_rows:
        table = beside_rows(passages.source, table.drop(columns="prompt"))
    figures = {name: None if math.isnan(value) else value for name, value in diversity(new).items()}
    settings = model_settings(backend) | steered.settings
    settings |= input_settings(passages.source) | {"first_text": first_prompt(passages)}
    settings |= {key: value for key, value in asdict(decoding).items() if key != "may_end"}
    summary = {"n_prompts": len(rows), "n_tokens": sum(counts)} | figures
    return Generation(continuations, table, summary, settings)


def logits_processor(model: Model, *, bias: BiasLike = None, bias_scale: float) -> LogitsProcessor:
    """The steering of `logprobe.generate`, for your own call: `module.generate(…, logits_processor=[processor])`.

    It expects the model's own logits. transformers runs it before temperature, top-k and top-p, but after a
    repetition penalty, so pass such a penalty as a later processor.
    """
    backend = as_torch(as_backend(model), "logits_processor")
    chosen = choose_bias(backend, bias)
    if chosen.effect is None:
        raise LogprobeError(
            f"What the {chosen.name} bias adds depends on the text, so logits can't undo it. Use another."
        )
    return ShiftProcessor(steer(backend, chosen, bias_scale).backend.shift or chosen.shift(1))


def generation_lines(summary: dict[str, Any], settings: dict[str, Any]) -> list[tuple[str, str]]:
    return [
        model_line(settings),
        ("generated", f"{plural(summary['n_tokens'], 'token')} after {plural(summary['n_prompts'], 'prompt')}"),
        ("distinct-1 to -4", ", ".join(number(summary[f"distinct_{n}"]) for n in range(1, 5))),
        ("repetition", number(summary["repetition"])),
        *input_lines(settings),
    ]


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


def tokenized(backend: TorchBackend, passages: Documents, markers: bool = False) -> Pieces:
    """Each text after its context. Scoring gives a blank text no tokens, but here its spaces are the prompt."""
    if passages.conversations is not None or passages.ids is not None:
        raise LogprobeError("A sweep cuts plain texts in two, and goes on from the first part. Give strings.")
    encoded = encode(backend.vocabulary, passages.texts, passages.leads, markers)
    checked_tokens(backend, encoded, Characters(passages.texts))
    leads = passages.leads or [""] * len(passages.texts)
    return backend.vocabulary.tokenize([lead + text for lead, text in zip(leads, passages.texts, strict=True)], markers)


def prompted(backend: TorchBackend, passages: Documents, markers: bool | None) -> tuple[list[str], list[Ints]]:
    """Each prompt as a string, and as it would be scored: after the start tokens, or as its template writes it."""
    vocabulary = backend.vocabulary
    is_chat = passages.conversations is not None
    notes: list[str] = []
    if is_chat:
        passages, notes = render_prompts(vocabulary, passages, backend.name, markers)
        passages = replace(passages, texts=[text.rstrip(" ") for text in passages.texts])
    else:
        check_markers(vocabulary, passages, backend.name, markers)
        notes = [] if markers else typed_marker_notes(vocabulary, passages)
        if not passages.as_typed:
            texts = [strip_last_space(vocabulary, before_blank(text) or text) for text in passages.texts]
            passages = replace(passages, texts=texts)
    for note in notes:
        warn(note)
    if passages.ids is not None:
        _, texts, encoded = decode_ids(vocabulary, passages)
        rows = np.split(encoded.ids, encoded.bounds[1:])[:-1]
    else:
        texts = passages.texts
        pieces = tokenized(backend, replace(passages, conversations=None), bool(markers) or is_chat)
        rows = np.split(pieces.ids, np.cumsum(pieces.counts))[:-1]
    if not is_chat:
        start = choose_start_ids(vocabulary, passages, markers)
        rows = [row[len(start) :] if tuple(row[: len(start)]) == start else row for row in rows]
        rows = after_start(backend.starting_with(start), rows)
    for i, row in enumerate(rows):
        if not len(row):
            raise LogprobeError(f"Prompt {i} is empty, and {backend.name} has no start token. Give it a word.")
        check_room(backend, len(row), f"Prompt {i}")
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


FREQUENT = 100  # a corpus's commonest tokens


def diversity(rows: list[Ints], frequent: Ints | None = None) -> dict[str, float]:
    """`distinct_n` is the share of different n-grams among all, `repetition` the share of 4-grams that occurred earlier
    in their own row, and `zipf_slope` that of log count on log rank. A figure that can't be had is NaN."""
    grams = {n: [sliding_window_view(row, n) for row in rows if len(row) >= n] for n in range(1, 5)}
    figures = {}
    for n, own in grams.items():
        figures[f"distinct_{n}"] = _distinct([np.concatenate(own)]) if own else math.nan
    tokens = np.concatenate([np.empty(0, np.int64), *rows])
    figures["repetition"] = 1 - _distinct(grams[4])
    figures["zipf_slope"] = _zipf_slope(tokens)
    if frequent is not None:
        figures["frequent_share"] = float(np.isin(tokens, frequent).mean())
    return figures


def _zipf_slope(tokens: Ints) -> float:
    _, counts = np.unique(tokens, return_counts=True)
    if len(counts) < 2:
        return math.nan
    ranks = np.arange(len(counts)) + 1
    return float(np.polyfit(np.log(ranks), np.log(np.sort(counts)[::-1]), 1)[0])


def _distinct(groups: list[Ints]) -> float:
    total = sum(map(len, groups))
    return sum(len(np.unique(grams, axis=0)) for grams in groups) / total if total else math.nan
