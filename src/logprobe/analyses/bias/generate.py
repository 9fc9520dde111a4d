"""`logprobe.generate` and `logprobe.logits_processor`."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
from transformers import LogitsProcessor

from logprobe.analyses.bias.diversity import diversity
from logprobe.analyses.bias.prompts import checked_decoding, prompted
from logprobe.analyses.bias.steering import BiasLike, choose_bias, steer
from logprobe.core.errors import LogprobeError
from logprobe.core.wording import number, plural
from logprobe.engine.loading import ModelLike, as_backend
from logprobe.engine.model import Model
from logprobe.engine.torch.backend import as_torch
from logprobe.engine.torch.generation import ShiftProcessor, continue_rows, exact_strategy
from logprobe.inputs.passages import about_input, passages_of
from logprobe.results.display.progress import progress_bar
from logprobe.results.lines import first_prompt, input_lines, model_line
from logprobe.results.rows import beside_rows
from logprobe.scoring.settings import model_settings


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
    passages = passages_of(prompts, None, None, as_typed, "prompts")
    backend = as_torch(as_backend(model), "generate")
    decoding = checked_decoding(backend, max_new_tokens, temperature, top_k, top_p, seed)
    texts, rows = prompted(backend, passages, markers)
    steered = steer(backend, bias, bias_scale)
    with progress_bar("Generating", progress) as report:
        new = continue_rows(steered.backend, exact_strategy(backend), rows, decoding, report)

    continuations = backend.vocabulary.decode(new)
    counts = [len(row) for row in new]
    columns = {"text_id": np.arange(len(rows)), "prompt": texts, "continuation": continuations}
    table = pd.DataFrame(columns | {"n_tokens": counts})
    if passages.source is not None and passages.source.has_own_rows:
        table = beside_rows(passages.source, table.drop(columns="prompt"))
    figures = {name: None if math.isnan(value) else value for name, value in diversity(new).items()}
    settings = model_settings(backend) | steered.settings
    settings |= about_input(passages.source) | {"first_text": first_prompt(passages)}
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
